//! Which of a function's errors are stored.

use super::codec::{Codec, MessagePack};
use crate::BoxError;

/// Which errors are final: [`ReleaseErrors`] or [`KeepErrors`]. It is not for implementing elsewhere.
pub trait ErrorPolicy<E> {
    /// The bytes to store, if this error is final.
    #[doc(hidden)]
    fn encode(&self, error: &E) -> Option<Result<Vec<u8>, BoxError>>;
    #[doc(hidden)]
    fn decode(&self, bytes: &[u8]) -> Result<E, BoxError>;
}

/// No error is final. This is an [`Operation`](crate::Operation)'s default.
#[derive(Debug, Clone, Copy)]
pub struct ReleaseErrors;

impl<E> ErrorPolicy<E> for ReleaseErrors {
    fn encode(&self, _: &E) -> Option<Result<Vec<u8>, BoxError>> {
        None
    }

    fn decode(&self, _: &[u8]) -> Result<E, BoxError> {
        Err("the first call stored an error, and this one has no `store_err`".into())
    }
}

/// The errors that a predicate accepts are final. Made by [`store_err`](crate::Operation::store_err).
#[derive(Debug, Clone, Copy)]
pub struct KeepErrors<P>(pub(super) P);

impl<E, P: Fn(&E) -> bool> ErrorPolicy<E> for KeepErrors<P>
where
    MessagePack: Codec<E>,
{
    fn encode(&self, error: &E) -> Option<Result<Vec<u8>, BoxError>> {
        self.0(error).then(|| MessagePack.encode(error))
    }

    fn decode(&self, bytes: &[u8]) -> Result<E, BoxError> {
        MessagePack.decode(bytes)
    }
}
