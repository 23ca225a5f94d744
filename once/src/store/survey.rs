//! What a store tells an operator: its unfinished keys, and its risks.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use super::row::Found;
use crate::format::RecordId;

/// What [`Store::unfinished`](super::Store::unfinished) is asked for. The default is the first page of all keys.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Listing {
    /// Where to start: empty for the beginning, or a [`Page::next`] or a [`Listed::cursor`].
    pub cursor: Bytes,
    /// Whether the store may leave out the keys that are not [due](Found::is_due) yet.
    pub only_due: bool,
    /// If set, the store may leave out the keys that have been due for longer than this, on its own clock.
    /// Recovery sets it so that each search starts near the present, and not among keys that it has seen.
    pub max_overdue: Option<Duration>,
    /// Asks a SQL store for only the jobs that transactions have saved, and that no search has moved yet.
    #[allow(dead_code, reason = "only the SQL stores read it")]
    pub(crate) only_outbox: bool,
}

/// One page of [`Store::unfinished`](super::Store::unfinished).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Page {
    /// It may be empty even if more pages follow.
    pub keys: Vec<Listed>,
    /// The cursor of the next page, if there is one.
    pub next: Option<Bytes>,
}

impl Page {
    /// A page as a store has read it.
    pub fn new(keys: Vec<Listed>, next: Option<Bytes>) -> Self {
        Self { keys, next }
    }
}

/// One key of a [`Page`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Listed {
    /// Its id.
    pub id: RecordId,
    /// `None` if it could not be read. One such key must not hide the others.
    pub found: Option<Found>,
    /// Starts a listing that has every key after this one, whatever has become of those before it. It may have more,
    /// so a store without pages leaves this empty.
    pub cursor: Bytes,
}

impl Listed {
    /// A key as a store has listed it.
    pub fn new(id: RecordId, found: Option<Found>, cursor: Bytes) -> Self {
        Self { id, found, cursor }
    }
}

/// Something about a store that could lose a record, or keep one from being written. It prints as one line.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// A stable name for programs, such as `eviction`.
    pub code: &'static str,
    /// What is wrong, and the fix.
    pub message: String,
}

impl Finding {
    /// A finding of a store's [`check`](super::Store::check).
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}
