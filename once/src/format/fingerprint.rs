//! Fingerprints.

use serde::Serialize;
use smallvec::SmallVec;

use super::value::ValueHasher;
use crate::digests::Fingerprint;
use crate::error::Error;

impl Fingerprint {
    /// The fingerprint of a function's input.
    ///
    /// The order of a map's entries or a `HashSet`'s members does not count. That of a `Vec` does.
    ///
    /// # Errors
    /// [`Error::Fingerprint`] if the value's `Serialize` implementation fails.
    pub fn of_value<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        Ok(ValueHasher::new(Compare::Bytes).and(value).finish()?.current)
    }
}

/// How a retry is compared with the first call.
///
/// ```
/// use once::{Compare, Once};
///
/// let once = Once::builder().compare(Compare::Content).build()?;
/// # Ok::<_, once::ConfigError>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compare {
    /// A request's query and body must be the same bytes, and a struct's fields the same and in order.
    #[default]
    Bytes,
    /// Spelling does not count: the order of JSON members, of form and query names, and of a
    /// struct's fields; white space and escapes; and a `None` field against an absent one.
    Content,
}

/// A call's fingerprint, and those that it had under earlier rules.
#[derive(Debug, Clone)]
pub struct Fingerprints {
    pub(crate) current: Fingerprint,
    /// Tried after a mismatch, so that records outlive an upgrade or a change to `compare`.
    pub(crate) older: OlderFingerprints,
}

/// Every request has one, which should cost no allocation.
pub(crate) type OlderFingerprints = SmallVec<[Fingerprint; 1]>;

impl Fingerprints {
    pub(crate) fn new(current: Fingerprint, older: impl IntoIterator<Item = Fingerprint>) -> Self {
        Self { current, older: older.into_iter().filter(|older| *older != current).collect() }
    }

    /// These fingerprints under a newer rule, which `upgrade` applies. They stay on as older ones.
    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(crate) fn upgraded(&self, upgrade: impl Fn(Fingerprint) -> Fingerprint) -> Self {
        let upgraded = self.older.iter().copied().map(&upgrade);
        Self { current: upgrade(self.current), older: upgraded.chain(self.all()).collect() }
    }

    /// The current one comes first.
    pub(crate) fn all(&self) -> impl Iterator<Item = Fingerprint> {
        std::iter::once(self.current).chain(self.older.iter().copied())
    }
}
