//! The names of a record's keys.

use crate::RecordId;

/// A record's key, and its journal's if the call may touch that.
pub(super) struct Keys {
    pub(super) record: Vec<u8>,
    pub(super) journal: Option<Vec<u8>>,
}

impl Keys {
    pub(super) fn new(prefix: &str, id: &RecordId, with_journal: bool) -> Self {
        let record = [prefix.as_bytes(), hex::encode(id.as_bytes()).as_bytes()].concat();
        Self { journal: with_journal.then(|| journal_key(prefix, &record)).flatten(), record }
    }
}

/// A name in the record's Cluster slot. It starts with the prefix, so that an ACL for that covers it.
/// There is none if the prefix has a brace that is no part of a hash tag.
fn journal_key(prefix: &str, record: &[u8]) -> Option<Vec<u8>> {
    if has_hash_tag(prefix) {
        return Some([record, b":journal"].concat());
    }
    (!prefix.contains(['{', '}'])).then(|| [prefix.as_bytes(), b"{", record, b"}"].concat())
}

/// Whether Cluster puts every key with this prefix in one slot.
pub(super) fn has_hash_tag(prefix: &str) -> bool {
    prefix.split_once('{').and_then(|(_, rest)| rest.split_once('}')).is_some_and(|(tag, _)| !tag.is_empty())
}
