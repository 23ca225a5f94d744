//! Fingerprints.

use std::fmt;

use serde::Serialize;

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

/// A call's fingerprint, and what is needed only if a key has another.
#[derive(Debug)]
pub struct Fingerprints {
    pub(crate) current: Fingerprint,
    pub(crate) after_mismatch: AfterMismatch,
}

/// Makes [`MismatchDetails`] on demand, so that other calls do not pay for them.
#[derive(Default)]
pub(crate) struct AfterMismatch(Option<Box<dyn Compared>>);

/// What a fingerprint was made of.
pub(crate) trait Compared: Send + Sync {
    fn mismatch_details(&self) -> MismatchDetails;
}

impl<F: Fn() -> MismatchDetails + Send + Sync> Compared for F {
    fn mismatch_details(&self) -> MismatchDetails {
        self()
    }
}

#[derive(Default)]
pub(crate) struct MismatchDetails {
    /// The call's fingerprints under earlier rules, so that records outlive an upgrade or a change to `compare`.
    pub(crate) older: Vec<Fingerprint>,
    /// The names of the headers that count, if the call is a request.
    pub(crate) headers: Option<String>,
}

impl AfterMismatch {
    pub(crate) fn details(&self) -> MismatchDetails {
        self.0.as_ref().map(|compared| compared.mismatch_details()).unwrap_or_default()
    }
}

impl fmt::Debug for AfterMismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AfterMismatch")
    }
}

impl Fingerprints {
    pub(crate) fn new(current: Fingerprint, older: impl IntoIterator<Item = Fingerprint>) -> Self {
        let older: Vec<_> = older.into_iter().filter(|older| *older != current).collect();
        if older.is_empty() {
            return Self { current, after_mismatch: AfterMismatch::default() };
        }
        Self::with_details(current, Box::new(move || MismatchDetails { older: older.clone(), headers: None }))
    }

    pub(crate) fn with_details(current: Fingerprint, compared: Box<dyn Compared>) -> Self {
        Self { current, after_mismatch: AfterMismatch(Some(compared)) }
    }

    /// The current one comes first.
    pub(crate) fn all(&self) -> impl Iterator<Item = Fingerprint> + use<> {
        std::iter::once(self.current).chain(self.after_mismatch.details().older)
    }
}
