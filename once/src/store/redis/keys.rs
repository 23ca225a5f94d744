//! The names of keys.

use smallvec::SmallVec;

use crate::error::ConfigError;
use crate::format::RecordId;

/// The keys that one script names, which Cluster needs in one slot.
pub(super) struct KeyNames {
    pub(super) main: String,
    pub(super) journal: Option<String>,
    /// Only with the journal, and only on one server.
    pub(super) index: Option<String>,
}

impl KeyNames {
    pub(super) fn names(&self) -> SmallVec<[&str; 3]> {
        std::iter::once(&self.main).chain(&self.journal).chain(&self.index).map(String::as_str).collect()
    }

    /// While a slot migrates, Cluster refuses a command that names two keys unless both exist. So a call names
    /// the journal only if it needs it.
    pub(super) fn of(prefix: &str, id: &RecordId, with_journal: bool) -> Self {
        let main = [prefix, id.to_hex(&mut [0; 64])].concat();
        // Both names start with the prefix, so that an ACL for that covers them.
        let journal =
            || if hash_tag(prefix).is_some() { format!("{main}:journal") } else { format!("{prefix}{{{main}}}") };
        Self { journal: with_journal.then(journal), main, index: None }
    }
}

/// The part of a key that alone decides its slot. If a prefix has one, every key with that prefix is in one slot.
pub(super) fn hash_tag(key: &str) -> Option<&str> {
    let (tag, _) = key.split_once('{')?.1.split_once('}')?;
    (!tag.is_empty()).then_some(tag)
}

/// A stray brace would put a key and its journal in different slots.
pub(super) fn prefix_error(prefix: &str) -> Option<ConfigError> {
    let fix = "the Redis `prefix` has a stray brace; remove it, or make a hash tag such as `{shop}:once:`";
    (prefix.contains(['{', '}']) && hash_tag(prefix).is_none()).then(|| ConfigError::new("store", fix))
}
