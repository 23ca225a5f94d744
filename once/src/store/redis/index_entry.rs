//! A member of the index of unfinished keys.

use std::fmt;

use super::value::StartTime;
use crate::format::RecordId;

/// Stands for one use of a key, so that removing it can never hide the next.
#[derive(Clone, Copy)]
pub(super) struct IndexEntry {
    pub(super) id: RecordId,
    pub(super) start: StartTime,
}

impl IndexEntry {
    pub(super) fn parse(member: &[u8]) -> Option<Self> {
        let (id, start) = str::from_utf8(member).ok()?.split_once(':')?;
        Some(Self { id: id.parse().ok()?, start: start.parse::<u64>().ok()?.cast_signed() })
    }
}

// The scripts write the same form. Version 3 reads and writes every start as unsigned.
// With members over 64 bytes Redis keeps a skip list. It would search its compact form from end to end.
impl fmt::Display for IndexEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.id, self.start.cast_unsigned())
    }
}
