//! What a store holds for a key.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use crate::format::Fingerprint;

/// The token of one attempt at a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner([u8; 16]);

impl Owner {
    /// The owner of every row that holds a key's latest failure. Such a row is no key.
    pub(crate) const OF_FAILURES: Self = Self(*b"a latest failure");

    /// A token that no other attempt has, in any process.
    pub fn random() -> Self {
        Self(uuid::Uuid::new_v4().into_bytes())
    }

    /// What a key's owner becomes when the key is cancelled. The attempt's next write is refused, and it can tell why.
    pub(crate) fn after_cancel(mut self) -> Self {
        // No other token has this bit: a random one has a UUID's version here, and a counter has zeros.
        self.0[6] |= 0x80;
        self
    }

    /// Wraps bytes that came from [`as_bytes`](Self::as_bytes).
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The token.
    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

/// The part of a key that the engine sets. Its times count from the write, on the store's clock.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    /// The input that the key stands for. No write changes it.
    pub fingerprint: Fingerprint,
    /// The attempt that may change the key.
    pub owner: Owner,
    /// The engine's own notes, of at most 255 bytes. They are empty for most completed keys.
    pub status: Bytes,
    /// When the key needs attention, as at the end of its lease. It means nothing once the key has a record.
    pub due_in: Duration,
    /// When the key counts as absent, whether or not it has been swept.
    pub expires_in: Duration,
}

/// A key as a store has found it.
#[derive(Clone, PartialEq, Eq)]
pub struct Found {
    /// Its row.
    pub row: Row,
    /// How long ago the times in `row` began to count.
    pub elapsed: Duration,
    /// How long ago it was inserted. It means nothing once the key has a record.
    pub age: Duration,
    /// Its result. Without one the key is unfinished.
    pub record: Option<Bytes>,
}

impl Found {
    /// Whether its due time has come.
    pub fn is_due(&self) -> bool {
        self.row.due_in <= self.elapsed
    }

    /// How long it is kept from now. At zero it has expired.
    pub fn expires_in(&self) -> Duration {
        self.row.expires_in.saturating_sub(self.elapsed)
    }
}

// A wrapper may log this, so it leaves the result out.
impl fmt::Debug for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Found").field("row", &self.row).field("is_finished", &self.record.is_some()).finish()
    }
}

/// A key with all that it holds. A key that has a record holds nothing else.
#[derive(Clone, PartialEq, Eq)]
pub struct Stored {
    /// The key.
    pub found: Found,
    /// What came with its [`Insert`](super::Change::Insert).
    pub input: Bytes,
    /// Its entries with their numbers, in any order.
    pub journal: Vec<(u32, Bytes)>,
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored").field("found", &self.found).field("entries", &self.journal.len()).finish()
    }
}
