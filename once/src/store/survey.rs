//! What a store tells an operator: its unfinished keys, and its risks.

use std::fmt;

use bytes::Bytes;

use crate::format::RecordId;

/// One page of [`Store::unfinished`](super::Store::unfinished).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Page {
    /// It may be empty even if more pages follow.
    pub ids: Vec<RecordId>,
    /// The cursor of the next page, if there is one.
    pub next: Option<Bytes>,
}

impl Page {
    /// A page as a store has read it.
    pub fn new(ids: Vec<RecordId>, next: Option<Bytes>) -> Self {
        Self { ids, next }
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
