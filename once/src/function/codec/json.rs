//! Results as JSON.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::contract::Codec;
use super::message_pack::{EXPLICIT_SOME, MessagePack, verified, with_explicit_some};
use crate::error::BoxError;
use crate::function::round_trip::Original;

/// JSON. Encoding fails for `NaN`, infinity, and maps whose keys are tuples or structs.
///
/// JSON cannot tell `Some(None)` or `Some(())` from `None`, so a value that holds one is stored as [`MessagePack`] stores it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Json;

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        let original = Original::new(value)?;
        verified(self, &original, serde_json::to_vec(value)?)
            .or_else(|error| with_explicit_some(&original, value, error))
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        if bytes.starts_with(&EXPLICIT_SOME) { MessagePack.decode(bytes) } else { Ok(serde_json::from_slice(bytes)?) }
    }
}
