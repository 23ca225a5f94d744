//! Fingerprints.

use serde::Serialize;

use super::digest::digest_type;
use super::value::Inputs;
use crate::Error;

/// SHA-256 of a call's input, which tells a retry from another call under the same key.
/// Prints as 64 lower-case hex digits.
///
/// ```
/// use std::collections::HashMap;
/// use once::Fingerprint;
///
/// let one = HashMap::from([("tea", 2), ("milk", 1)]);
/// let other = HashMap::from([("milk", 1), ("tea", 2)]);
/// assert_eq!(Fingerprint::of_value(&one)?, Fingerprint::of_value(&other)?);
/// # Ok::<_, once::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 32]);
digest_type!(Fingerprint);

impl Fingerprint {
    /// The fingerprint of a function's input.
    ///
    /// The order of a map's entries does not count. A set reaches serde as a sequence, whose
    /// order does count, so use `BTreeSet` rather than `HashSet`.
    ///
    /// # Errors
    /// [`Error::Fingerprint`] if the value's `Serialize` implementation fails.
    pub fn of_value<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        Inputs::default().and(value).finish()
    }
}
