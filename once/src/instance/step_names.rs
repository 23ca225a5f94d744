//! The steps of one run of some work, by name.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::format::{Fingerprint, RecordId};

#[derive(Default)]
pub(crate) struct StepNames {
    by_name: Mutex<HashMap<String, Use>>,
    stand_in_key: OnceLock<RecordId>,
}

#[derive(Default)]
struct Use {
    is_taken: bool,
    /// The journal number of a commit that was sent, and that may or may not have happened.
    commit_number: Option<u32>,
}

impl StepNames {
    /// Takes a name, unless its step is running or has succeeded.
    pub(crate) fn take(self: &Arc<Self>, name: &str) -> Option<NameInUse> {
        let mut by_name = self.by_name.lock();
        let Use { is_taken, commit_number } = by_name.entry(name.to_owned()).or_default();
        let in_use = || NameInUse {
            names: self.clone(),
            name: name.into(),
            commit_number: *commit_number,
            has_succeeded: false,
        };
        (!std::mem::replace(is_taken, true)).then(in_use)
    }

    pub(crate) fn count(&self) -> usize {
        self.by_name.lock().len()
    }

    /// What step keys come from in work that has no key. It is new for each run.
    pub(crate) fn stand_in_key(&self) -> (RecordId, Fingerprint) {
        let random = || RecordId::new(crate::format::Namespace::Handlers, None, &uuid::Uuid::new_v4().to_string());
        (*self.stand_in_key.get_or_init(random), Fingerprint::from_bytes([0; 32]))
    }
}

/// Frees the name when it is dropped, unless its step has succeeded.
pub(crate) struct NameInUse {
    names: Arc<StepNames>,
    pub(crate) name: Arc<str>,
    pub(crate) commit_number: Option<u32>,
    pub(crate) has_succeeded: bool,
}

impl Drop for NameInUse {
    fn drop(&mut self) {
        if let Some(entry) = self.names.by_name.lock().get_mut(&*self.name) {
            *entry = Use { is_taken: self.has_succeeded, commit_number: self.commit_number };
        }
    }
}
