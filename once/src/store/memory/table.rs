//! Unfinished keys in a sharded table, finished records in moka.
//!
//! moka is given neither a capacity nor an expiry. At capacity it drops new or live keys, and its
//! clock cannot be replaced. Each shard queues its own deadlines instead, which also keeps the
//! byte count exact. An id changes only under its shard's lock.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::fast::RandomState;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::{Mutex, MutexGuard};

use super::Clock;
use super::budget::{Budget, ENTRY_OVERHEAD};
use super::deadlines::{Deadline, Deadlines, Timestamp};
use crate::format::{Fingerprint, RecordId};
use crate::store::{Change, Found, Listed, Owner, Row, StoreError, Stored, Write, Written};

const SHARDS: usize = 64;
/// Each write also deletes this many expired entries. More than one, so that a backlog shrinks.
const EXPIRED_PER_WRITE: usize = 4;
const EXPIRED_PER_SWEEP_STEP: usize = 256;

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// What a journal entry costs beside its bytes.
const JOURNAL_ENTRY_OVERHEAD: u64 = 80;
/// An unfinished key is not in moka, so this much of what it holds fits in what the key itself counts.
/// That covers the input of held work.
const INCLUDED_BYTES: u64 = 250;

/// An unfinished key, the rare finished one that has a status, or a key's latest failure.
struct Open {
    /// `advance_to` brings its `elapsed` and `age` up to date.
    stored: Stored,
    inserted_at: Timestamp,
    written_at: Timestamp,
    payload_bytes: u64,
}

impl Open {
    fn is_finished(&self) -> bool {
        self.stored.found.record.is_some()
    }

    fn expires_at(&self) -> Timestamp {
        self.written_at.saturating_add(nanos(self.stored.found.row.expires_in))
    }

    fn advance_to(&mut self, now: Timestamp) {
        let since = |then| Duration::from_nanos(now.saturating_sub(then));
        (self.stored.found.elapsed, self.stored.found.age) = (since(self.written_at), since(self.inserted_at));
    }

    fn bytes(&self) -> u64 {
        ENTRY_OVERHEAD + self.payload_bytes.saturating_sub(INCLUDED_BYTES)
    }
}

#[derive(Clone)]
struct Finished {
    fingerprint: Fingerprint,
    owner: Owner,
    expires_at: Timestamp,
    record: Arc<[u8]>,
}

impl Finished {
    fn found(self, now: Timestamp) -> Found {
        let Self { fingerprint, owner, expires_at, record } = self;
        let expires_in = Duration::from_nanos(expires_at - now);
        let row = Row { fingerprint, owner, status: Bytes::new(), due_in: Duration::ZERO, expires_in };
        Found { row, elapsed: Duration::ZERO, age: Duration::ZERO, record: Some(Bytes::from_owner(record)) }
    }
}

/// A key that has not expired.
enum Live<'a> {
    Open(&'a mut Open),
    Finished(Found),
}

#[derive(Default)]
struct Shard {
    open: HashMap<RecordId, Open, RandomState>,
    /// May name entries that have since gone or changed.
    deadlines: Deadlines,
    /// The same for open keys that no owner will come back to. They are apart because eviction must not take them early.
    open_deadlines: Deadlines,
}

impl Shard {
    fn next_deadline(&self) -> Option<Timestamp> {
        self.deadlines.earliest().into_iter().chain(self.open_deadlines.earliest()).min()
    }

    fn pop_due(&mut self, now: Timestamp) -> Option<Deadline> {
        let mut queues = [&mut self.deadlines, &mut self.open_deadlines].into_iter();
        queues.find(|queue| queue.earliest().is_some_and(|deadline| deadline <= now))?.pop()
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

    /// Takes no lock. It does not find the rare finished key that has a status.
    pub(super) fn finished(&self, id: &RecordId) -> Option<(Fingerprint, Bytes)> {
        let finished = self.get_finished(id).filter(|finished| finished.expires_at > self.now())?;
        Some((finished.fingerprint, Bytes::from_owner(finished.record)))
    }

    /// Most keys are new. Unlike `get`, `contains_key` does not log such a miss for moka's housekeeping.
    #[inline]
    fn get_finished(&self, id: &RecordId) -> Option<Finished> {
        self.finished.contains_key(id).then(|| self.finished.get(id))?
    }

    pub(super) fn write(&self, write: &Write) -> Written {
        let (id, now) = (write.id, self.now());
        let mut shard = self.shard(&id);
        let open = match (self.live(&mut shard, &id, now), &write.change) {
            (None, Change::Insert { row, input }) if self.budget.has_room() => {
                let found = Found { row: row.clone(), elapsed: Duration::ZERO, age: Duration::ZERO, record: None };
                let stored = Stored { found, input: input.clone(), journal: Vec::new() };
                let open = Open { stored, inserted_at: now, written_at: now, payload_bytes: input.len() as u64 };
                self.budget.charge(open.bytes());
                shard.open.insert(id, open);
                return Written::Applied;
            }
            (None, Change::Insert { .. }) => {
                drop(shard);
                return self.make_room().map_or_else(Written::Failed, |()| self.write(write));
            }
            (None, _) => return Written::Refused(None),
            (Some(Live::Finished(found)), _) if !write.applies_to(Some(&found), &[]) => {
                return Written::Refused(Some(found));
            }
            (Some(Live::Open(Open { stored, .. })), _) if !write.applies_to(Some(&stored.found), &stored.journal) => {
                return Written::Refused(Some(stored.found.clone()));
            }
            (Some(Live::Open(open)), _) => Some(open),
            (Some(Live::Finished(_)), _) => None,
        };
        match (&write.change, open) {
            (Change::Renew { due_in, expires_in, .. }, Some(Open { stored, written_at, .. })) => {
                (stored.found.row.due_in, stored.found.row.expires_in, *written_at) = (*due_in, *expires_in, now);
            }
            (Change::Append { number, entry, .. }, Some(open)) => self.append(open, *number, entry),
            (Change::Replace { row, record: None, .. }, Some(open)) => {
                (open.stored.found.row, open.stored.found.record, open.written_at) = (row.clone(), None, now);
                let is_parked = row.due_in == row.expires_in && row.due_in != Duration::MAX;
                if row.due_in.is_zero() || is_parked {
                    let deadline = (open.expires_at(), id);
                    shard.open_deadlines.push(deadline);
                }
            }
            (Change::Replace { row, record: Some(record), .. }, _) => self.finish(&mut shard, id, row, record, now),
            _ => self.delete(&mut shard, &id),
        }
        Written::Applied
    }

    fn append(&self, open: &mut Open, number: u32, entry: &Bytes) {
        if open.stored.journal.iter().all(|(taken, _)| *taken != number) {
            let before = open.bytes();
            open.stored.journal.push((number, entry.clone()));
            open.payload_bytes += JOURNAL_ENTRY_OVERHEAD + entry.len() as u64;
            self.budget.charge(open.bytes() - before);
        }
    }

    fn finish(&self, shard: &mut Shard, id: RecordId, row: &Row, record: &Bytes, now: Timestamp) {
        let has_deadline = row.owner == Owner::OF_FAILURES && shard.open.get(&id).is_some_and(Open::is_finished);
        self.delete(shard, &id);
        self.expire(shard, now, EXPIRED_PER_WRITE);
        let deadline = now.saturating_add(nanos(row.expires_in));
        if row.status.is_empty() && row.owner != Owner::OF_FAILURES {
            self.budget.charge(ENTRY_OVERHEAD + record.len() as u64);
            // A copy, because the caller's bytes may be a part of a far larger buffer.
            let (fingerprint, owner, record) = (row.fingerprint, row.owner, Arc::from(&record[..]));
            self.finished.insert(id, Finished { fingerprint, owner, expires_at: deadline, record });
            shard.deadlines.push((deadline, id));
        } else {
            let found =
                Found { row: row.clone(), elapsed: Duration::ZERO, age: Duration::ZERO, record: Some(record.clone()) };
            let stored = Stored { found, input: Bytes::new(), journal: Vec::new() };
            let open = Open { stored, inserted_at: now, written_at: now, payload_bytes: record.len() as u64 };
            self.budget.charge(open.bytes());
            shard.open.insert(id, open);
            // A failure that is replaced again and again keeps one place in the queue.
            if !has_deadline {
                shard.open_deadlines.push((deadline, id));
            }
        }
    }

    pub(super) fn read(&self, id: &RecordId) -> Option<Stored> {
        Some(match self.live(&mut self.shard(id), id, self.now())? {
            Live::Open(open) => open.stored.clone(),
            Live::Finished(found) => Stored { found, input: Bytes::new(), journal: Vec::new() },
        })
    }

    pub(super) fn unfinished(&self, only_due: bool) -> Vec<Listed> {
        let (now, mut by_due_time) = (self.now(), Vec::new());
        for shard in &self.shards {
            for (id, open) in &mut shard.lock().open {
                let due_at = open.written_at.saturating_add(nanos(open.stored.found.row.due_in));
                if open.stored.found.record.is_none() && (due_at <= now || !only_due) {
                    open.advance_to(now);
                    by_due_time.push((due_at, Listed::new(*id, Some(open.stored.found.clone()), Bytes::new())));
                }
            }
        }
        by_due_time.sort_unstable_by_key(|(due_at, key)| (*due_at, key.id));
        by_due_time.into_iter().map(|(_, key)| key).collect()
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
            for (_, abandoned) in shard.open.extract_if(|_, open| open.expires_at() <= now) {
                self.budget.refund(abandoned.bytes());
                swept += 1;
            }
            let open = shard.open.len();
            shard.open.shrink_to(open * 2);
            shard.deadlines.shrink();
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

    /// Finds a key, and deletes it instead if it has expired.
    fn live<'a>(&self, shard: &'a mut Shard, id: &RecordId, now: Timestamp) -> Option<Live<'a>> {
        match shard.open.get(id).map(Open::expires_at) {
            Some(expires_at) if expires_at > now => {
                let open = shard.open.get_mut(id)?;
                open.advance_to(now);
                return Some(Live::Open(open));
            }
            Some(_) => {}
            None => match self.get_finished(id)? {
                finished if finished.expires_at > now => return Some(Live::Finished(finished.found(now))),
                _ => {}
            },
        }
        self.delete(shard, id);
        None
    }

    fn delete(&self, shard: &mut Shard, id: &RecordId) {
        if let Some(open) = shard.open.remove(id) {
            self.budget.refund(open.bytes());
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
    fn delete_if_unchanged(&self, shard: &mut Shard, (deadline, id): Deadline, now: Timestamp) -> bool {
        let due = match shard.open.get(&id) {
            Some(open) if open.stored.found.row.owner == Owner::OF_FAILURES && open.expires_at() > now => {
                shard.open_deadlines.push((open.expires_at(), id));
                false
            }
            Some(open) => open.expires_at() <= now,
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
                && let Some((_, shard)) = earliest(|shard| shard.deadlines.earliest())
            {
                let mut shard = shard.lock();
                if let Some(next) = shard.deadlines.pop() {
                    self.delete_if_unchanged(&mut shard, next, now);
                }
            } else {
                return Err(StoreError::not_applied("the memory store is full; raise `max_bytes` or shorten `ttl`"));
            }
        }
        Ok(())
    }
}
