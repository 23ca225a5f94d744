//! The two digests that name a call. `format` computes them, and errors name them.

/// Gives a newtype over a SHA-256 digest its byte accessors and hex formatting.
macro_rules! digest_type {
    ($name:ident) => {
        impl $name {
            /// Wraps bytes that came from [`as_bytes`](Self::as_bytes).
            pub const fn from_bytes(bytes: [u8; 32]) -> Self {
                Self(bytes)
            }

            /// The digest.
            pub const fn as_bytes(&self) -> &[u8; 32] {
                &self.0
            }

            pub(crate) fn to_hex(self, digits: &mut [u8; 64]) -> &str {
                hex::encode_to_slice(self.0, digits).map_or("", |()| str::from_utf8(digits).unwrap_or_default())
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.to_hex(&mut [0; 64]))
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, concat!(stringify!($name), "({})"), self)
            }
        }
    };
}

/// Names one record: SHA-256 of namespace, scope and key. Prints and parses as 64 hex digits.
///
/// ```
/// use once::{Namespace, RecordId};
///
/// let id = RecordId::new(Namespace::Handlers, Some("user-7"), "8e03978e");
/// assert_eq!(id.to_string().parse(), Ok(id));
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId(pub(crate) [u8; 32]);
digest_type!(RecordId);

/// A part of a digest spreads ids as well as all of it, and one integer is quicker to hash than a slice.
impl std::hash::Hash for RecordId {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(u64::from_ne_bytes(self.0.as_chunks().0[3]));
    }
}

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
pub struct Fingerprint(pub(crate) [u8; 32]);
digest_type!(Fingerprint);
