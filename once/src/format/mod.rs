//! Which record a call belongs to, and whether two calls are the same call.
//!
//! Everything hashed here is part of the stored format: see `docs/internals/format.md`.

pub(crate) mod arguments;
mod depth;
mod digest;
pub(crate) mod explicit_some;
pub(crate) mod failure;
mod fingerprint;
mod id;
pub(crate) mod input;
pub(crate) mod journal;
#[cfg(feature = "encryption")]
mod keyring;
pub(crate) mod record;
#[cfg(feature = "redis")]
pub(crate) mod redis_v1;
pub(crate) mod sealing;
pub(crate) mod status;
mod value;
pub(crate) mod version2;
pub(crate) mod walk;

pub(crate) use digest::FramedHash;
#[cfg(feature = "testing")]
pub use digest::digests_on_this_thread;
#[cfg(feature = "axum")]
pub(crate) use fingerprint::Compared;
pub(crate) use fingerprint::{AfterMismatch, MismatchDetails};
pub use fingerprint::{Compare, Fingerprints};
pub(crate) use id::check_key_length;
pub use id::{Namespace, ParseRecordIdError};
#[cfg(feature = "encryption")]
pub use keyring::Keyring;

pub use crate::digests::{Fingerprint, RecordId};
