//! A running key's journal, with what it counts against the budget.

use std::collections::BTreeMap;

use bytes::Bytes;

/// What an entry costs beside its bytes.
const OVERHEAD: u64 = 80;

#[derive(Default)]
pub(super) struct Journal(BTreeMap<u32, Bytes>);

impl Journal {
    /// Returns the bytes added, or `None` if `number` has another entry.
    pub(super) fn insert(&mut self, number: u32, entry: &[u8]) -> Option<u64> {
        if let Some(existing) = self.0.get(&number) {
            return (existing == entry).then_some(0);
        }
        self.0.insert(number, Bytes::copy_from_slice(entry));
        Some(cost(entry))
    }

    pub(super) fn entries(&self) -> Vec<(u32, Bytes)> {
        self.0.iter().map(|(number, entry)| (*number, entry.clone())).collect()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.0.values().map(|entry| cost(entry)).sum()
    }
}

fn cost(entry: &[u8]) -> u64 {
    OVERHEAD + entry.len() as u64
}
