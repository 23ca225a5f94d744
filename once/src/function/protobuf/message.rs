//! A prost message as bytes, to store or to fingerprint.

use prost::Message;
use serde::{Serialize, Serializer};

use super::canonical;
use crate::error::BoxError;
use crate::function::codec::contract::Codec;

/// Stores a prost message as its protobuf encoding.
///
/// ```
/// use once::codec::Prost;
///
/// # type Order = String;
/// # type Receipt = u64;
/// #[once::idempotent(key = request_id, fingerprint = Prost::fingerprint(&order), codec = Prost)]
/// async fn place(request_id: &str, order: Order) -> Result<Receipt, tonic::Status> {
///     Ok(Receipt::default())
/// }
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct Prost;

impl Prost {
    /// Stands for `message` in a `fingerprint`, or as an [`Operation`](crate::Operation)'s input.
    ///
    /// The order of a map's entries does not count, at any depth. The order of a repeated field does.
    pub fn fingerprint<M: Message + Default>(message: &M) -> impl Serialize + Send + Sync + use<M> {
        Encoded(canonical::encode(message))
    }
}

impl<M: Message + Default> Codec<M> for Prost {
    fn encode(&self, message: &M) -> Result<Vec<u8>, BoxError> {
        Ok(message.encode_to_vec())
    }

    fn decode(&self, bytes: &[u8]) -> Result<M, BoxError> {
        Ok(M::decode(bytes)?)
    }
}

/// Hashed in one piece, where a `Vec` would be hashed a byte at a time.
struct Encoded(Vec<u8>);

impl Serialize for Encoded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}
