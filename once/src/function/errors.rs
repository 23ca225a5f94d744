//! A function's error type: how it carries a refusal, and which of its errors are stored.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::codec::contract::Codec;
use super::codec::message_pack::MessagePack;
use crate::error::{BoxError, Error};

/// The error type of a guarded function.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot carry a `once::Error`",
    label = "a refused call is reported through this error type",
    note = "implement `From<once::Error>` for `{Self}`, for example with a `#[from] once::Error` variant",
    note = "in an axum handler whose key is in its arguments, write `key_from` in place of `key`"
)]
pub trait CarriesRefusal {
    #[doc(hidden)]
    fn from_refusal(error: Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<Error>> CarriesRefusal for E {
    fn from_refusal(error: Error) -> Self {
        error.into()
    }
}

/// Which errors are final: [`ReleaseErrors`] or [`KeepErrors`]. It is not for implementing elsewhere.
pub trait ErrorPolicy<E> {
    #[doc(hidden)]
    fn may_store(&self) -> bool {
        true
    }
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
    fn may_store(&self) -> bool {
        false
    }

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

impl Error {
    /// The serialized form, which `store_err` may store.
    fn name(&self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Mismatch => "mismatch",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::InvalidScope => "invalid_scope",
            Self::Cancelled => "cancelled",
            _ => "other",
        }
    }
}

/// The serialized form of `StepFailed`, before the step's name.
const STEP_FAILED: &str = "step_failed:";

/// The variant's name, or `"other"` if it has a cause. With `Deserialize`, this lets an error enum
/// that wraps this one use `store_err`.
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::StepFailed(step) => serializer.collect_str(&format_args!("{STEP_FAILED}{}", step.name())),
            _ => serializer.serialize_str(self.name()),
        }
    }
}

/// Fails for a variant that has a cause, which is not serialized.
impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        [Self::InProgress, Self::Mismatch, Self::OutcomeUnknown, Self::InvalidScope, Self::Cancelled]
            .into_iter()
            .find(|error| error.name() == name)
            .or_else(|| name.strip_prefix(STEP_FAILED).map(|step| Self::StepFailed(step.into())))
            .ok_or_else(|| serde::de::Error::custom("this `once::Error` cannot be restored without its cause"))
    }
}
