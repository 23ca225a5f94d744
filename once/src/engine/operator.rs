//! An operator's changes to a key. Each gives the key a new owner, which fences off the last attempt's writes.

use super::core::Engine;
use super::io::answer::Answer;
use super::key::{Claim, StoredKey};
use super::settings::CallSettings;
use crate::error::Error;
use crate::format::RecordId;
use crate::format::journal::{self, Journal, NewEntry, Progress};
use crate::format::sealing::Place;
use crate::store::{Change, Owner, State, Write};

/// A cancel reads its key again if an attempt begins or ends in between.
const MAX_CANCEL_TRIES: usize = 5;

impl Engine {
    /// A key that is neither running nor complete, and its journal.
    ///
    /// The journal must be readable. An instance that cannot open it would store its change plain, or under
    /// a key that the service lacks.
    pub(crate) async fn unsettled(&self, id: RecordId) -> Result<(StoredKey, Journal), Error> {
        let (key, journal) = self.read(id).await?.ok_or(Error::NotFound("key"))?;
        match key.state().ok_or(Error::NotFound("key"))? {
            State::Completed(_) => Err(Error::AlreadyComplete),
            _ if !key.is_abandoned() || self.transport.is_renewing(id) => Err(Error::InProgress),
            _ => Ok((key, journal?)),
        }
    }

    fn operators_claim(&self, key: &StoredKey) -> Claim {
        let lease = self.defaults.lease.max(self.monitor.store_timeout * 5);
        Claim::of_operator(key, Owner::random(), &CallSettings { lease, ..self.defaults })
    }

    /// Makes an operator's change, unless the key has changed since it was read.
    async fn intervene(&self, id: RecordId, claim: &Claim, change: Change) -> Result<(), Error> {
        let answer = self.transport.write(&Write::new(id, change)).await?;
        self.waiters.wake(&id);
        match answer {
            Answer::Applied => Ok(()),
            Answer::Refused(None) => Err(Error::NotFound("key")),
            // It was sent twice.
            Answer::Refused(Some(found)) if found.row.owner == claim.owner => Ok(()),
            Answer::Refused(Some(found)) if found.record.is_some() => Err(Error::AlreadyComplete),
            Answer::Refused(_) => Err(Error::InProgress),
        }
    }

    pub(crate) async fn resolve(&self, id: RecordId, key: &StoredKey, record: Vec<u8>) -> Result<(), Error> {
        let claim = self.operators_claim(key);
        let record = self.sealing.seal(Place::Record(id), record);
        self.intervene(id, &claim, claim.resolve(key, record.into(), self.defaults.ttl)).await?;
        self.delete_failure_of(id, key).await;
        Ok(())
    }

    async fn delete_failure_of(&self, id: RecordId, key: &StoredKey) {
        if key.may_have_failure() {
            self.delete_failure(id).await;
        }
    }

    pub(crate) async fn allow_retry(&self, id: RecordId) -> Result<(), Error> {
        let (key, _) = self.unsettled(id).await?;
        let claim = self.operators_claim(&key);
        self.intervene(id, &claim, claim.allow_retry(&key)).await
    }

    /// Returns false if the key was cancelled already.
    pub(crate) async fn cancel(&self, id: RecordId) -> Result<bool, Error> {
        for _ in 0..MAX_CANCEL_TRIES {
            if let Some(is_changed) = self.transport.run_between_suspensions(|| self.try_to_cancel(id)).await? {
                self.waiters.wake(&id);
                return Ok(is_changed);
            }
        }
        Err(Error::InProgress)
    }

    /// `None` if the key changed hands between the read and the write.
    async fn try_to_cancel(&self, id: RecordId) -> Result<Option<bool>, Error> {
        let (key, _) = self.read(id).await?.ok_or(Error::NotFound("key"))?;
        if let State::Completed(_) = key.state().ok_or(Error::NotFound("key"))? {
            return Err(Error::AlreadyComplete);
        }
        let Some(change) = key.cancel(self.monitor.store_timeout * 5) else { return Ok(Some(false)) };
        Ok(match self.transport.write(&Write::new(id, change)).await? {
            Answer::Applied => Some(true),
            // It was sent twice.
            Answer::Refused(Some(found)) if found.row.owner == key.found.row.owner.after_cancel() => Some(true),
            Answer::Refused(_) => None,
        })
    }

    /// Also takes the step's saved failures back, and lets the next retry resume.
    pub(crate) async fn settle_step(&self, id: RecordId, name: &str, progress: Progress) -> Result<(), Error> {
        let (key, journal) = self.unsettled(id).await?;
        journal.get(name).ok_or(Error::NotFound("step"))?;
        let claim = self.operators_claim(&key);
        self.intervene(id, &claim, claim.acquire(&key)).await?;
        // The last owner may have written in between, so only this second reading is sure to have every entry.
        let own = self.read(id).await?.filter(|(key, _)| key.found.row.owner == claim.owner);
        let (key, journal) = own.ok_or(Error::InProgress)?;
        let mut journal = journal?;
        let header = journal.header.take().ok_or(Error::NotFound("step"))?;
        let path = std::mem::take(&mut journal.path);
        let others: Vec<_> = path.iter().filter(|(step, _)| **step != *name).cloned().collect();
        let new_path = (others.len() < path.len()).then_some(NewEntry::Path { start: 0, items: &others });
        for entry in std::iter::once(NewEntry::Step(name, &progress)).chain(new_path) {
            let number = journal.take_number();
            let entry = self.sealing.seal(Place::JournalEntry(id, number), journal::encode(&header, entry));
            self.intervene(id, &claim, claim.append(number, entry.into())).await?;
        }
        let release = self.operators_claim(&key);
        self.intervene(id, &release, release.allow_retry_of_held(&key)).await
    }

    /// Deletes a key that is not running, even if it cannot be read. Returns whether there was one.
    pub(crate) async fn forget(&self, id: RecordId) -> Result<bool, Error> {
        let key = match self.read(id).await {
            Err(Error::RecordUnreadable) => None,
            Ok(None) => return Ok(false),
            read => read?.map(|(key, _)| key),
        };
        if let Some(key) = key.as_ref().filter(|key| key.found.record.is_none()) {
            if !key.is_abandoned() || self.transport.is_renewing(id) {
                return Err(Error::InProgress);
            }
            // The deletion has no condition, so this keeps an attempt from starting before it.
            let claim = self.operators_claim(key);
            self.intervene(id, &claim, claim.acquire(key)).await?;
            self.delete_failure_of(id, key).await;
        }
        let answer = self.transport.write(&Write::new(id, Change::Remove)).await?;
        self.waiters.wake(&id);
        Ok(answer.is_applied())
    }
}
