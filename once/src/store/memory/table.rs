//! Running claims in a sharded table, finished records in moka.
//!
//! moka is given neither a capacity nor an expiry. At capacity it drops new or live keys, and its
//! clock cannot be replaced. Each shard queues its own deadlines instead, which also keeps the
//! byte count exact. An id changes only under its shard's lock.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::fast::RandomState;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::{Mutex, MutexGuard};

use super::Clock;
use super::budget::{Budget, ENTRY_OVERHEAD};
use super::journal::Journal;
use crate::store::{Claim, ClaimOutcome, Entry, Owner, Page, State, StoreError};
use crate::{Fingerprint, RecordId};

const SHARDS: usize = 64;
/// Each write also deletes this many expired entries. More than one, so that a backlog shrinks.
const EXPIRED_PER_WRITE: usize = 4;
const EXPIRED_PER_SWEEP_STEP: usize = 256;

/// Nanoseconds on the store's clock.
type Timestamp = u64;

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// `None` once the time has come.
fn time_left(until: Timestamp, now: Timestamp) -> Option<Duration> {
    (until > now).then(|| Duration::from_nanos(until - now))
}

struct Running {
    fingerprint: Fingerprint,
    owner: Owner,
    lease_until: Timestamp,
    expires_at: Timestamp,
    journal: Option<Box<Journal>>,
}

impl Running {
    fn entry(&self, now: Timestamp) -> Option<Entry> {
        let entry = Entry::new(self.fingerprint, State::unfinished(self.owner, self.lease_until > now));
        let expires_in = (self.expires_at < Timestamp::MAX).then_some(time_left(self.expires_at, now)?);
        Some(Entry { expires_in, ..entry.written_by(self.owner) })
    }

    fn journal_bytes(&self) -> u64 {
        self.journal.as_ref().map_or(0, |journal| journal.bytes())
    }
}

#[derive(Clone)]
struct Finished {
    fingerprint: Fingerprint,
    owner: Owner,
    expires_at: Timestamp,
    record: Arc<[u8]>,
}

#[derive(Default)]
struct Shard {
    running: HashMap<RecordId, Running, RandomState>,
    /// May name entries that have since gone or changed.
    deadlines: BinaryHeap<Reverse<(Timestamp, RecordId)>>,
    /// The same for held keys. They are apart because eviction must not take them early.
    held_deadlines: BinaryHeap<Reverse<(Timestamp, RecordId)>>,
}

impl Shard {
    fn next_deadline(&self) -> Option<Timestamp> {
        self.deadlines.peek().max(self.held_deadlines.peek()).map(|Reverse((deadline, _))| *deadline)
    }

    fn pop_due(&mut self, now: Timestamp) -> Option<(Timestamp, RecordId)> {
        let mut queues = [&mut self.deadlines, &mut self.held_deadlines].into_iter();
        let due = queues.find(|queue| queue.peek().is_some_and(|Reverse((deadline, _))| *deadline <= now))?;
        due.pop().map(|Reverse(next)| next)
    }
}

pub(super) struct Table {
    shards: Box<[Mutex<Shard>]>,
    finished: Cache<RecordId, Finished, RandomState>,
    budget: Budget,
    pub(super) evict_when_full: bool,
    clock: Box<dyn Clock>,
}

impl Table {
    pub(super) fn new(max_bytes: u64, evict_when_full: bool, clock: Box<dyn Clock>) -> Self {
        Self {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            finished: Cache::builder().eviction_policy(EvictionPolicy::lru()).build_with_hasher(RandomState::default()),
            budget: Budget::new(max_bytes),
            evict_when_full,
            clock,
        }
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.budget.used()
    }

    pub(super) fn fits_a_key(&self) -> bool {
        self.budget.max() >= ENTRY_OVERHEAD
    }

    pub(super) fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        loop {
            let mut shard = self.shard(&claim.id);
            let outcome = match self.live_entry(&mut shard, &claim.id).map(|entry| claim.judge(entry)) {
                Some(outcome) if outcome.replaces_an_owner() => outcome,
                // A takeover that is sent again must not look like a first attempt, which reads no journal.
                Some(ClaimOutcome::Acquired)
                    if shard.running.get(&claim.id).is_some_and(|own| own.journal.is_some()) =>
                {
                    return Ok(ClaimOutcome::Resumed);
                }
                Some(outcome) => return Ok(outcome),
                None if self.budget.has_room() => {
                    self.budget.charge(ENTRY_OVERHEAD);
                    ClaimOutcome::Acquired
                }
                None => {
                    drop(shard);
                    self.make_room()?;
                    continue;
                }
            };
            let journal = outcome.replaces_an_owner().then(|| shard.running.remove(&claim.id)?.journal).flatten();
            shard.running.insert(claim.id, Running { journal, ..self.running(claim) });
            return Ok(outcome);
        }
    }

    /// Gives the running entry of `owner` the lease and the owner of `claim`.
    pub(super) fn renew_as(&self, owner: Owner, claim: &Claim) -> bool {
        let mut shard = self.shard(&claim.id);
        let Some(running) = self.owned(&mut shard, &claim.id, owner) else { return false };
        *running = Running { fingerprint: running.fingerprint, journal: running.journal.take(), ..self.running(claim) };
        if claim.lease.is_zero() {
            // No owner will come back to delete a held key.
            let deadline = (running.expires_at, claim.id);
            shard.held_deadlines.push(Reverse(deadline));
        }
        true
    }

    pub(super) fn complete(&self, claim: &Claim, record: &[u8]) -> bool {
        // A copy, because the caller's bytes may be a slice of a far larger buffer.
        let record = Arc::<[u8]>::from(record);
        let now = self.now();
        let mut shard = self.shard(&claim.id);
        let fingerprint = match shard.running.get(&claim.id) {
            Some(running) if running.owner == claim.owner && running.expires_at > now => running.fingerprint,
            Some(_) => return false,
            None => {
                let Some(old) = self.finished.get(&claim.id).filter(|old| old.expires_at > now) else { return false };
                if !(claim.replaces_resolution && old.owner.is_operator() && old.fingerprint == claim.fingerprint) {
                    return old.owner == claim.owner;
                }
                self.budget.refund(old.record.len() as u64);
                old.fingerprint
            }
        };
        let expires_at = now.saturating_add(nanos(claim.ttl));
        self.budget.charge(record.len() as u64);
        self.finished.insert(claim.id, Finished { fingerprint, owner: claim.owner, expires_at, record });
        if let Some(journal) = shard.running.remove(&claim.id).and_then(|running| running.journal) {
            self.budget.refund(journal.bytes());
        }
        self.expire(&mut shard, now, EXPIRED_PER_WRITE);
        shard.deadlines.push(Reverse((expires_at, claim.id)));
        true
    }

    pub(super) fn release(&self, claim: &Claim) {
        let mut shard = self.shard(&claim.id);
        if shard.running.get(&claim.id).is_some_and(|running| running.owner == claim.owner) {
            self.delete(&mut shard, &claim.id);
        }
    }

    pub(super) fn append(&self, claim: &Claim, number: u32, entry: &[u8]) -> bool {
        let mut shard = self.shard(&claim.id);
        let running = self.owned(&mut shard, &claim.id, claim.owner);
        let added = running.and_then(|running| running.journal.get_or_insert_default().insert(number, entry));
        added.map(|bytes| self.budget.charge(bytes)).is_some()
    }

    pub(super) fn journal(&self, id: &RecordId) -> Vec<(u32, Bytes)> {
        let shard = self.shard(id);
        let running = shard.running.get(id).filter(|running| running.expires_at > self.now());
        running.and_then(|running| running.journal.as_deref()).map(Journal::entries).unwrap_or_default()
    }

    pub(super) fn lookup(&self, id: &RecordId) -> Option<Entry> {
        self.live_entry(&mut self.shard(id), id)
    }

    /// A page is one shard.
    pub(super) fn unfinished(&self, shard: u8) -> Page {
        let (now, index) = (self.now(), usize::from(shard) % SHARDS);
        let running = &self.shards[index].lock().running;
        let entries = running.iter().filter_map(|(id, running)| Some((*id, running.entry(now)?))).collect();
        Page::new(entries, (index + 1 < SHARDS).then(|| vec![shard + 1].into()))
    }

    pub(super) fn remove(&self, id: &RecordId) -> bool {
        let mut shard = self.shard(id);
        let existed = self.live_entry(&mut shard, id).is_some();
        self.delete(&mut shard, id);
        existed
    }

    pub(super) async fn sweep(&self) -> u64 {
        let now = self.now();
        let mut swept = 0;
        for shard in &self.shards {
            while shard.lock().next_deadline().is_some_and(|deadline| deadline <= now) {
                swept += self.expire(&mut shard.lock(), now, EXPIRED_PER_SWEEP_STEP);
                tokio::task::yield_now().await;
            }
            let mut shard = shard.lock();
            for (_, abandoned) in shard.running.extract_if(|_, running| running.expires_at <= now) {
                self.budget.refund(ENTRY_OVERHEAD + abandoned.journal_bytes());
                swept += 1;
            }
            let (running, deadlines) = (shard.running.len(), shard.deadlines.len());
            shard.running.shrink_to(running * 2);
            shard.deadlines.shrink_to(deadlines * 2);
        }
        // moka frees what it has removed only when it is called.
        self.finished.run_pending_tasks();
        swept
    }

    fn now(&self) -> Timestamp {
        nanos(self.clock.now())
    }

    fn shard(&self, id: &RecordId) -> MutexGuard<'_, Shard> {
        self.shards[usize::from(id.as_bytes()[0]) % SHARDS].lock()
    }

    fn owned<'a>(&self, shard: &'a mut Shard, id: &RecordId, owner: Owner) -> Option<&'a mut Running> {
        shard.running.get_mut(id).filter(|running| running.owner == owner && running.expires_at > self.now())
    }

    fn running(&self, claim: &Claim) -> Running {
        // An endless lease needs no reading of the clock.
        let now = if claim.lease == Duration::MAX { 0 } else { self.now() };
        Running {
            fingerprint: claim.fingerprint,
            owner: claim.owner,
            lease_until: now.saturating_add(nanos(claim.lease)),
            expires_at: now.saturating_add(nanos(claim.retention())),
            journal: None,
        }
    }

    /// Reads an entry, and deletes it instead if it has expired.
    fn live_entry(&self, shard: &mut Shard, id: &RecordId) -> Option<Entry> {
        let entry = match shard.running.get(id) {
            Some(running) => running.entry(self.now()),
            None => {
                let Finished { fingerprint, owner, expires_at, record } = self.finished.get(id)?;
                let entry = Entry::new(fingerprint, State::Completed(Bytes::from_owner(record))).written_by(owner);
                time_left(expires_at, self.now()).map(|left| entry.expiring_in(left))
            }
        };
        if entry.is_none() {
            self.delete(shard, id);
        }
        entry
    }

    fn delete(&self, shard: &mut Shard, id: &RecordId) {
        if let Some(running) = shard.running.remove(id) {
            self.budget.refund(ENTRY_OVERHEAD + running.journal_bytes());
        } else if let Some(finished) = self.finished.remove(id) {
            self.budget.refund(ENTRY_OVERHEAD + finished.record.len() as u64);
        }
    }

    /// Works through at most `limit` deadlines that have passed, and counts the entries deleted.
    fn expire(&self, shard: &mut Shard, now: Timestamp, limit: usize) -> u64 {
        let mut deleted = 0;
        for _ in 0..limit {
            let Some(next) = shard.pop_due(now) else { break };
            deleted += u64::from(self.delete_if_unchanged(shard, next, now));
        }
        deleted
    }

    /// Deletes the entry that a deadline was queued for, unless it has changed since.
    fn delete_if_unchanged(&self, shard: &mut Shard, (deadline, id): (Timestamp, RecordId), now: Timestamp) -> bool {
        let due = match shard.running.get(&id) {
            Some(running) => running.expires_at <= now,
            None => self.finished.get(&id).is_some_and(|finished| finished.expires_at == deadline),
        };
        if due {
            self.delete(shard, &id);
        }
        due
    }

    /// Drops expired entries, and live results if eviction is on, until a key fits.
    fn make_room(&self) -> Result<(), StoreError> {
        let now = self.now();
        while !self.budget.has_room() {
            let earliest = |deadline: fn(&Shard) -> Option<Timestamp>| {
                let heads = self.shards.iter().filter_map(|shard| Some((deadline(&shard.lock())?, shard)));
                heads.min_by_key(|(deadline, _)| *deadline)
            };
            if let Some((_, shard)) = earliest(Shard::next_deadline).filter(|(deadline, _)| *deadline <= now) {
                self.expire(&mut shard.lock(), now, EXPIRED_PER_WRITE);
            } else if self.evict_when_full
                && let Some((_, shard)) = earliest(|shard| Some(shard.deadlines.peek()?.0.0))
            {
                let mut shard = shard.lock();
                if let Some(Reverse(next)) = shard.deadlines.pop() {
                    self.delete_if_unchanged(&mut shard, next, now);
                }
            } else {
                return Err(StoreError::new("the memory store is full; raise `max_bytes` or shorten `ttl`"));
            }
        }
        Ok(())
    }
}
