//! How a function's result becomes bytes, and comes back.
//!
//! ```
//! use std::net::IpAddr;
//! use once::codec;
//!
//! #[once::idempotent(key = host, codec = codec::from_fns(
//!     |address: &IpAddr| Ok(address.to_string().into_bytes()),
//!     |bytes| Ok(str::from_utf8(bytes)?.parse()?),
//! ))]
//! async fn allocate(host: &str) -> Result<IpAddr, once::Error> {
//!     Ok(IpAddr::from([192, 0, 2, 7]))
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), once::Error> {
//! assert_eq!(allocate("web").await?, allocate("web").await?);
//! # Ok(()) }
//! ```

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use super::errors::{ErrorPolicy, KeepErrors, ReleaseErrors};
#[cfg(feature = "tonic")]
pub use super::protobuf::{Prost, ProstResponse};
use super::round_trip::Original;
use crate::BoxError;

/// Encodes and decodes results of type `T`.
#[diagnostic::on_unimplemented(
    message = "`{T}` cannot be stored for a replay",
    label = "a retry gets this back from the store",
    note = "derive `Serialize` and `Deserialize` for it and let it own its data, or pass `codec = ...`",
    note = "in an axum handler whose key is in its body, move the work to a function with `key`, and call that"
)]
pub trait Codec<T> {
    /// Turns a result into bytes.
    ///
    /// # Errors
    /// The caller still gets its result; a retry gets [`Error::Codec`](crate::Error::Codec).
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError>;

    /// Turns stored bytes back into a result.
    ///
    /// # Errors
    /// The caller gets [`Error::Codec`](crate::Error::Codec), and the work does not run.
    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError>;
}

/// The default: MessagePack with named fields.
///
/// It keeps `NaN`, tuple keys, `flatten` and `untagged`. Encoding fails for a value that would
/// come back as another, except that `Some(None)` and `Some(())` come back as `None`, as in JSON.
#[derive(Debug, Clone, Copy, Default)]
pub struct MessagePack;

/// Opens a value in serde's human-readable form. No MessagePack value starts with this byte.
const HUMAN_READABLE: u8 = 0xc1;

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Codec<T> for MessagePack {
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        let original = Original::new(value)?;
        verified(self, &original, rmp_serde::to_vec_named(value)?).or_else(|_| {
            // Inside `untagged`, `tag` and `flatten`, serde reads only the human-readable form of a
            // type that has two, such as an IP address.
            verified(self, &original, encode_readable(value)?)
        })
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        Ok(match bytes {
            [HUMAN_READABLE, rest @ ..] => {
                T::deserialize(&mut rmp_serde::Deserializer::from_read_ref(rest).with_human_readable())?
            }
            _ => rmp_serde::from_slice(bytes)?,
        })
    }
}

/// MessagePack of serde's human-readable form, in which an id or an address is text, as a person writes it.
pub(crate) fn encode_readable(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>, BoxError> {
    let mut bytes = vec![HUMAN_READABLE];
    value.serialize(&mut rmp_serde::Serializer::new(&mut bytes).with_struct_map().with_human_readable())?;
    Ok(bytes)
}

/// JSON. Encoding fails for `NaN`, infinity, and maps whose keys are tuples or structs.
#[cfg(feature = "json")]
#[derive(Debug, Clone, Copy, Default)]
pub struct Json;

#[cfg(feature = "json")]
#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        verified(self, &Original::new(value)?, serde_json::to_vec(value)?)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

/// Passes `bytes` on only if a retry would decode them to the original.
fn verified<T: Serialize>(
    codec: &(impl Codec<T> + Sync),
    original: &Original<T>,
    bytes: Vec<u8>,
) -> Result<Vec<u8>, BoxError> {
    if original.is_same_as(|| codec.decode(&bytes))? {
        Ok(bytes)
    } else {
        Err("the value would be decoded as another".into())
    }
}

/// A codec made of two closures.
pub fn from_fns<T, E, D>(encode: E, decode: D) -> FromFns<E, D>
where
    E: Fn(&T) -> Result<Vec<u8>, BoxError>,
    D: Fn(&[u8]) -> Result<T, BoxError>,
{
    FromFns { encode, decode }
}

/// The codec that [`from_fns`] makes.
#[derive(Clone, Copy)]
pub struct FromFns<E, D> {
    encode: E,
    decode: D,
}

impl<T, E, D> Codec<T> for FromFns<E, D>
where
    E: Fn(&T) -> Result<Vec<u8>, BoxError>,
    D: Fn(&[u8]) -> Result<T, BoxError>,
{
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        (self.encode)(value)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        (self.decode)(bytes)
    }
}

impl<E, D> fmt::Debug for FromFns<E, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromFns").finish_non_exhaustive()
    }
}
