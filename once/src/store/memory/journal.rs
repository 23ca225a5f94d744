//! A running key's journal, with what it counts against the budget.

use bytes::Bytes;

/// What an entry costs beside its bytes.
const OVERHEAD: u64 = 80;
/// A running key is not in moka, so this much of its journal fits in what the key itself counts.
/// That covers the one entry of held work.
const INCLUDED: u64 = 250;

#[derive(Default)]
pub(super) struct Journal {
    /// In order of number.
    entries: Vec<(u32, Bytes)>,
    size: u64,
}

impl Journal {
    /// Returns what it adds to the count, or `None` if `number` has another entry.
    pub(super) fn insert(&mut self, number: u32, entry: &[u8]) -> Option<u64> {
        let before = self.bytes();
        match self.entries.binary_search_by_key(&number, |(number, _)| *number) {
            Ok(at) => return (self.entries[at].1 == entry).then_some(0),
            Err(at) => self.entries.insert(at, (number, Bytes::copy_from_slice(entry))),
        }
        self.size += OVERHEAD + entry.len() as u64;
        Some(self.bytes() - before)
    }

    pub(super) fn entries(&self) -> Vec<(u32, Bytes)> {
        self.entries.clone()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.size.saturating_sub(INCLUDED)
    }
}
