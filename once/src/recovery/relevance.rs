//! What a listed key needs of this instance.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::queue::DueKey;
use crate::engine::key::StoredKey;
use crate::format::RecordId;
use crate::format::status::{NameTag, Phase};
use crate::instance::Once;
use crate::store::{Listed, Owner};

/// A build that has a key's name takes the key well within this time, unless its slots are full.
const UNCLAIMED_AFTER: Duration = Duration::from_secs(5);

pub(super) enum Need {
    Attempt(NameTag, DueKey),
    /// A write that is no attempt.
    Note(Box<Note>),
    Nothing,
}

pub(super) enum Note {
    /// It is cancelled or parked, or may be parked by its journal, and is still due.
    Park(StoredKey),
    /// This build lacks its name, and no other has taken it.
    Decline(StoredKey),
}

impl Note {
    /// Returns whether it parked the key.
    pub(super) async fn write(self, once: &Once, id: RecordId) -> bool {
        let engine = once.engine();
        let (Self::Park(listed) | Self::Decline(listed)) = &self;
        // A listing has no journal, and does not show an owner whose renewal is waiting for SQLite's one writer.
        let is_known =
            listed.status.phase != Phase::Running && listed.is_kept() && !listed.may_be_parked_by_its_journal();
        let key =
            if is_known { Some(listed.clone()) } else { engine.read(id).await.ok().flatten().map(|(key, _)| key) };
        match (self, key) {
            (Self::Park(_), Some(key)) => return engine.park(id, &key).await,
            (Self::Decline(_), Some(key)) => engine.decline(id, &key).await,
            (_, None) => {}
        }
        false
    }
}

pub(super) struct Relevance {
    declined: Arc<Mutex<Declined>>,
    /// The names that this instance lacks, and has read one key of to log that.
    unknown: HashSet<NameTag>,
}

impl Relevance {
    pub(super) fn new(declined: Arc<Mutex<Declined>>) -> Self {
        Self { declined, unknown: HashSet::new() }
    }

    pub(super) fn need_of(&mut self, once: &Once, Listed { id, found, .. }: &Listed) -> Need {
        let Some(found) = found else { return Need::Nothing };
        let Ok(key) = once.engine().key(found.clone(), None) else { return Need::Nothing };
        let (Some(tag), Some(due_in)) = (key.status.retries.recovers_as, key.recovered_in()) else {
            let has_stopped = key.park_reason().is_some() || key.status.retries.is_cancelled;
            let may_have_stopped = found.is_due() && (has_stopped || key.may_be_parked_by_its_journal());
            return if may_have_stopped { Need::Note(Box::new(Note::Park(key))) } else { Need::Nothing };
        };
        let registry = once.registry();
        if !due_in.is_zero() || self.declined.lock().has((*id, found.row.owner)) {
            Need::Nothing
        } else if registry.knows(tag) || self.unknown.insert(tag) {
            Need::Attempt(tag, DueKey { id: *id, owner: found.row.owner })
        } else if !registry.is_limited() && !key.status.is_declined && key.overdue_by() >= UNCLAIMED_AFTER {
            Need::Note(Box::new(Note::Decline(key)))
        } else {
            Need::Nothing
        }
    }
}

/// The keys that this build cannot run, which need not be read again until their owner changes.
#[derive(Default)]
pub(super) struct Declined {
    seen: HashSet<(RecordId, Owner)>,
    unseen: HashSet<(RecordId, Owner)>,
}

impl Declined {
    pub(super) fn add(&mut self, id: RecordId, owner: Owner) {
        self.seen.insert((id, owner));
    }

    fn has(&mut self, key: (RecordId, Owner)) -> bool {
        self.seen.extend(self.unseen.take(&key));
        self.seen.contains(&key)
    }

    /// Forgets those that no search has listed since the last call.
    pub(super) fn forget_unseen(&mut self) {
        self.unseen = std::mem::take(&mut self.seen);
    }
}
