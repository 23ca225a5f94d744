//! An operator's changes to an unfinished key.
//!
//! The operator takes the key over as a retry would. That is what makes a change atomic: a retry gets
//! "in progress" meanwhile, and the last owner can write nothing more.

use super::Engine;
use crate::format::journal::{self, Entry as JournalEntry, Progress};
use crate::format::sealing::Place;
use crate::store::{Claim, ClaimOutcome, Entry, Owner, State};
use crate::{Error, RecordId};

impl Engine {
    /// The entry of a key that is neither running nor complete.
    pub(crate) async fn unsettled(&self, id: RecordId) -> Result<Entry, Error> {
        let entry = self.lookup(&id).await?.ok_or(Error::NotFound("key"))?;
        match entry.state {
            State::Completed(_) => Err(Error::AlreadyComplete),
            State::Running(_) => Err(Error::InProgress),
            _ if self.remote.as_ref().is_some_and(|remote| remote.renewals.runs_here(&id)) => Err(Error::InProgress),
            State::Interrupted(_) | State::Suspended(_) => Ok(entry),
        }
    }

    fn operators_claim(&self, id: RecordId, entry: &Entry) -> Claim {
        // The key's own TTL is not known here. It must not expire sooner than it would have.
        let ttl = entry.expires_in.unwrap_or_default().max(self.defaults.ttl);
        let lease = self.defaults.lease.max(self.monitor.store_timeout * 3);
        Claim::with_owner(Owner::operator(), id, entry.fingerprint, lease, ttl)
    }

    async fn take_over(&self, id: RecordId, entry: &Entry) -> Result<Claim, Error> {
        let claim = self.operators_claim(id, entry).with_journal();
        match self.monitor.call("claim", self.store.claim(&claim)).await? {
            ClaimOutcome::TakenOver | ClaimOutcome::Resumed => Ok(claim),
            ClaimOutcome::Completed(_) => Err(Error::AlreadyComplete),
            // It expired or was forgotten just now.
            ClaimOutcome::Acquired => {
                self.monitor.call("release", self.store.release(&claim)).await?;
                Err(Error::NotFound("key"))
            }
            ClaimOutcome::InProgress | ClaimOutcome::Mismatch | ClaimOutcome::Interrupted => Err(Error::InProgress),
        }
    }

    pub(crate) async fn settle_key(&self, id: RecordId, entry: &Entry, record: Vec<u8>) -> Result<(), Error> {
        let claim = self.take_over(id, entry).await?;
        let record = self.sealing.seal(Place::Record(id), record);
        let is_stored = self.monitor.call("complete", self.store.complete(&claim, &record)).await?;
        self.waiters.wake(&id);
        is_stored.then_some(()).ok_or(Error::InProgress)
    }

    /// One write, so that the key is never without a record, and no retry can run.
    pub(crate) async fn replace_resolution(&self, id: RecordId, entry: &Entry, record: Vec<u8>) -> Result<(), Error> {
        let claim = Claim { replaces_resolution: true, ..self.operators_claim(id, entry) };
        let record = self.sealing.seal(Place::Record(id), record);
        let is_stored = self.monitor.call("complete", self.store.complete(&claim, &record)).await?;
        is_stored.then_some(()).ok_or(Error::NotFound("resolved key"))
    }

    /// Also takes the step's saved failures back. Leaves the key suspended, so that its next retry resumes even under `"hold"`.
    pub(crate) async fn settle_step(&self, id: RecordId, name: &str, progress: Progress) -> Result<(), Error> {
        let entry = self.unsettled(id).await?;
        self.read_journal(&id).await?.get(name).ok_or(Error::NotFound("step"))?;
        let claim = self.take_over(id, &entry).await?;
        // A retry may have run in between, so only this second reading is sure to have every entry.
        let mut stored = self.read_journal(&id).await?;
        let (header, path) = (stored.header.take().ok_or(Error::NotFound("step"))?, std::mem::take(&mut stored.path));
        let others: Vec<_> = path.iter().filter(|(step, _)| **step != *name).cloned().collect();
        let new_path = (others.len() < path.len()).then_some(JournalEntry::Path { start: 0, items: &others });
        let mut is_added = true;
        for entry in std::iter::once(JournalEntry::Step(name, &progress)).chain(new_path) {
            let number = stored.take_number();
            let entry = self.sealing.seal(Place::JournalEntry(id, number), journal::encode(&header, entry));
            is_added &= self.monitor.call("append", self.store.append(&claim, number, &entry)).await?;
        }
        self.monitor.call("suspend", self.store.suspend(&claim)).await?;
        self.waiters.wake(&id);
        is_added.then_some(()).ok_or(Error::InProgress)
    }
}
