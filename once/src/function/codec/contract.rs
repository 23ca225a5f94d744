//! The trait that every codec implements.

use crate::error::BoxError;

/// Encodes and decodes results of type `T`.
#[diagnostic::on_unimplemented(
    message = "`{T}` cannot be stored for a replay",
    label = "a retry gets this back from the store",
    note = "derive `Serialize` and `Deserialize` for it and let it own its data, or pass `codec = ...`",
    note = "in an axum handler whose key is in its arguments, write `key_from` in place of `key`"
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
