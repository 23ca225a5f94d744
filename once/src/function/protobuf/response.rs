//! A `tonic::Response` as bytes: the number of metadata entries, each name and value, then the message.

use prost::{Message, decode_length_delimiter, encode_length_delimiter};
use tonic::Response;
use tonic::metadata::{KeyAndValueRef, MetadataKey, MetadataMap, MetadataValue};

use crate::error::BoxError;
use crate::function::codec::contract::Codec;

/// Well under the size at which a `MetadataMap` panics.
const MAX_ENTRIES: usize = 4096;
const TOO_MANY_ENTRIES: &str = "the response has too many metadata entries";

/// Stores a `tonic::Response` of a prost message, with its metadata. Its extensions are not kept.
///
/// ```
/// use once::codec::{Codec, ProstResponse};
///
/// let stored = ProstResponse.encode(&tonic::Response::new(7_u64))?;
/// let replay: tonic::Response<u64> = ProstResponse.decode(&stored)?;
/// assert_eq!(replay.into_inner(), 7);
/// # Ok::<_, once::BoxError>(())
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct ProstResponse;

impl<M: Message + Default> Codec<Response<M>> for ProstResponse {
    fn encode(&self, response: &Response<M>) -> Result<Vec<u8>, BoxError> {
        if response.metadata().len() > MAX_ENTRIES {
            return Err(TOO_MANY_ENTRIES.into());
        }
        let mut out = Vec::new();
        encode_length_delimiter(response.metadata().len(), &mut out)?;
        for entry in response.metadata().iter() {
            let (name, value) = match entry {
                KeyAndValueRef::Ascii(name, value) => (name.as_str(), value.to_bytes()?),
                KeyAndValueRef::Binary(name, value) => (name.as_str(), value.to_bytes()?),
            };
            for bytes in [name.as_bytes(), &value] {
                encode_length_delimiter(bytes.len(), &mut out)?;
                out.extend_from_slice(bytes);
            }
        }
        response.get_ref().encode(&mut out)?;
        Ok(out)
    }

    fn decode(&self, mut bytes: &[u8]) -> Result<Response<M>, BoxError> {
        let entries = decode_length_delimiter(&mut bytes)?;
        if entries > MAX_ENTRIES {
            return Err(TOO_MANY_ENTRIES.into());
        }
        let mut metadata = MetadataMap::new();
        for _ in 0..entries {
            let (name, value) = (take(&mut bytes)?, take(&mut bytes)?);
            if name.ends_with(b"-bin") {
                metadata.append_bin(MetadataKey::from_bytes(name)?, MetadataValue::from_bytes(value));
            } else {
                metadata.append(MetadataKey::from_bytes(name)?, MetadataValue::try_from(value)?);
            }
        }
        Ok(Response::from_parts(metadata, M::decode(bytes)?, Default::default()))
    }
}

fn take<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], BoxError> {
    let len = decode_length_delimiter(&mut *bytes)?;
    Ok(bytes.split_off(..len).ok_or("the stored metadata is cut short")?)
}
