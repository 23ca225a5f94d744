//! The search for keys that are due. Instances do not know of each other: a conditional write decides who has a key.
//!
//! The first pass lists every due key. Later ones start near the present, so their cost does not grow with the keys
//! that this instance leaves alone. A slow review goes through those again, a page at a time.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join, select};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::gauge;
use super::relevance::{Need, Note, Relevance};
use super::takeover::{self, Skip};
use crate::engine::detached_limit;
use crate::error::Error;
use crate::format::RecordId;
use crate::instance::Once;
use crate::store::{Listed, Listing, Owner, Page};

const PAUSE: Duration = Duration::from_secs(1);
/// A write can be seen a little after its due time, so a pass starts this much earlier than it has to.
const LATE_WRITES: Duration = Duration::from_secs(10);
/// How often the review reads a page, for a key whose write was later still, or that time has parked.
const REVIEW_EVERY: Duration = Duration::from_secs(60);
const NOTES_AT_A_TIME: usize = 4;

pub(super) async fn run(once: Once, runs_work: bool) {
    let engine = once.engine();
    let search = OptionFuture::from(Search::new(&once).filter(|_| runs_work).map(Search::repeat));
    let gauge = OptionFuture::from(engine.monitor.observer.is_some().then(|| gauge::report(&once)));
    select(pin!(engine.shutdown.wait()), pin!(join(search, gauge))).await;
    if let Some(search) = Search::new(&once).filter(|_| !engine.is_shared()) {
        search.finish_queue().await;
    }
    once.registry().clear();
}

struct Search<'a> {
    once: &'a Once,
    slots: Arc<Semaphore>,
    suspects: Arc<Semaphore>,
    relevance: Relevance,
    start: PassStart,
    review_cursor: Bytes,
    reviewed_at: Instant,
    /// Set while more keys may need a note than have had one. The review then reads a page after each pass.
    is_behind: Arc<AtomicBool>,
    /// One page's notes are written at a time, and no pass waits for them.
    notes_turn: Arc<Semaphore>,
    /// During a shutdown, the keys that have had their one attempt.
    attempted: Option<Arc<Mutex<HashSet<RecordId>>>>,
}

/// Where a pass starts. The default is the beginning.
#[derive(Default)]
struct PassStart {
    /// No key that was due before this needs an attempt here.
    due_time: Option<DueTime>,
    /// The same as a cursor, for a store that lists by that alone.
    cursor: Bytes,
}

/// A time on the store's clock: `overdue_by` before `seen_at`.
#[derive(Clone, Copy)]
struct DueTime {
    seen_at: Instant,
    overdue_by: Duration,
}

impl DueTime {
    /// `None` if the key could not be read.
    fn of(key: &Listed, seen_at: Instant) -> Option<Self> {
        key.found.as_ref().map(|found| Self { seen_at, overdue_by: found.elapsed.saturating_sub(found.row.due_in) })
    }

    fn elapsed(self) -> Duration {
        self.overdue_by.saturating_add(self.seen_at.elapsed())
    }
}

impl<'a> Search<'a> {
    fn new(once: &'a Once) -> Option<Self> {
        Some(Self {
            once,
            slots: once.registry().started()?,
            suspects: Arc::new(Semaphore::new(1)),
            relevance: Relevance::default(),
            start: PassStart::default(),
            review_cursor: Bytes::new(),
            reviewed_at: Instant::now(),
            is_behind: Arc::default(),
            notes_turn: Arc::new(Semaphore::new(1)),
            attempted: None,
        })
    }

    /// A failure of the store has been logged and observed, and the next pass tries again.
    async fn repeat(mut self) {
        let registry = self.once.registry();
        let mut items = registry.len();
        loop {
            let is_whole = self.pass().await.unwrap_or(true);
            let is_catching_up = self.is_behind.load(Relaxed) && self.notes_turn.available_permits() > 0;
            if is_catching_up || self.reviewed_at.elapsed() >= REVIEW_EVERY {
                let _ = self.review().await;
            }
            if is_whole {
                sleep(PAUSE).await;
            }
            if registry.len() != items {
                items = registry.len();
                self.relevance = Relevance::default();
                self.start = PassStart::default();
            }
        }
    }

    /// Runs the keys that are due, since no other process can. Each gets one attempt, so that this ends.
    async fn finish_queue(mut self) {
        let attempted = self.attempted.insert(Arc::default()).clone();
        self.once.drain().await;
        loop {
            let count = attempted.lock().len();
            let pass = self.pass().await;
            self.once.drain().await;
            if pass.is_err() || attempted.lock().len() == count {
                return;
            }
        }
    }

    /// Starts the work that is due, as slots become free. Returns whether it went through all of it.
    async fn pass(&mut self) -> Result<bool, Error> {
        let from = self.start.due_time;
        let began = DueTime { seen_at: Instant::now(), overdue_by: Duration::ZERO };
        let mut cursor = self.start.cursor.clone();
        // The due time of the first key that needs an attempt. If that attempt is not made, the next pass must see it.
        let mut first_needed = None;
        let mut is_whole = true;
        loop {
            let max_overdue = from.map(|from| from.elapsed().saturating_add(LATE_WRITES));
            let seen_at = Instant::now();
            let Page { keys, next } = self.once.engine().page(&Listing { cursor, only_due: true, max_overdue }).await?;
            let mut due = Vec::new();
            let mut notes = Vec::new();
            for key in keys {
                let due_time = DueTime::of(&key, seen_at);
                let need = self.relevance.need_of(self.once, &key);
                if matches!(need, Need::Attempt(_) | Need::Later) {
                    first_needed.get_or_insert(due_time.or(from));
                }
                match need {
                    Need::Attempt(owner) => due.push((key.id, owner)),
                    Need::Note(note) => notes.push((key.id, note)),
                    Need::Later | Need::Nothing => {}
                }
                if first_needed.is_none() && due_time.is_some_and(|time| time.overdue_by > LATE_WRITES) {
                    self.start.cursor = key.cursor;
                }
            }
            self.write_notes(notes);
            is_whole &= self.take_all(due, next.is_some()).await;
            let Some(next) = next else { break };
            cursor = next;
        }
        // A long pass may have gone by a late write, so the next starts no later than this one began.
        let earlier = |time: DueTime| if time.elapsed() > began.elapsed() { time } else { began };
        self.start.due_time = first_needed.map_or(Some(began), |time| time.map(earlier));
        Ok(is_whole)
    }

    /// Reads the next page of all due keys. If one needs an attempt, the next pass starts no later than that.
    async fn review(&mut self) -> Result<(), Error> {
        self.reviewed_at = Instant::now();
        let listing = Listing { cursor: self.review_cursor.clone(), only_due: true, max_overdue: None };
        let Page { keys, next } = self.once.engine().page(&listing).await?;
        let mut notes = Vec::new();
        for key in keys {
            match (self.relevance.need_of(self.once, &key), DueTime::of(&key, self.reviewed_at)) {
                (Need::Attempt(_), Some(time)) if time.overdue_by > LATE_WRITES => {
                    let earlier = |start: DueTime| if start.elapsed() > time.elapsed() { start } else { time };
                    self.start = PassStart { due_time: self.start.due_time.map(earlier), cursor: Bytes::new() };
                }
                (Need::Note(note), _) => notes.push((key.id, note)),
                _ => {}
            }
        }
        if next.is_none() {
            self.is_behind.store(false, Relaxed);
            self.relevance.declined.lock().forget_unseen();
        }
        self.review_cursor = next.unwrap_or_default();
        self.write_notes(notes);
        Ok(())
    }

    fn write_notes(&self, notes: Vec<(RecordId, Box<Note>)>) {
        if notes.is_empty() {
            return;
        }
        let Ok(turn) = self.notes_turn.clone().try_acquire_owned() else {
            return self.is_behind.store(true, Relaxed);
        };
        let once = self.once.clone();
        let is_behind = self.is_behind.clone();
        self.once.engine().tasks.spawn(async move {
            let _turn = turn;
            let write = async |(id, note): (RecordId, Box<Note>)| {
                if !once.engine().shutdown.initialized() && note.write(&once, id).await {
                    is_behind.store(true, Relaxed);
                }
            };
            stream::iter(notes).for_each_concurrent(NOTES_AT_A_TIME, write).await;
        });
    }

    /// In a backlog, instances would race for the same keys. So each starts a page at a random place, and leaves it
    /// when it meets another. Returns whether it tried every key.
    async fn take_all(&self, mut due: Vec<(RecordId, Owner)>, is_backlog: bool) -> bool {
        if let Some(attempted) = &self.attempted {
            due.retain(|(id, _)| !attempted.lock().contains(id));
        }
        if is_backlog && due.len() > 1 {
            let start = uuid::Uuid::new_v4().as_fields().0 as usize % due.len();
            due.rotate_left(start);
        }
        let has_met_another = Arc::new(AtomicBool::new(false));
        for (id, owner) in due {
            let Ok(slot) = self.slots.clone().acquire_owned().await else { break };
            if is_backlog && has_met_another.load(Relaxed) {
                return false;
            }
            let once = self.once.clone();
            let suspects = self.suspects.clone();
            let declined = self.relevance.declined.clone();
            let has_met_another = has_met_another.clone();
            let attempted = self.attempted.clone();
            self.once.engine().tasks.spawn(async move {
                let _slot = slot;
                match takeover::take(&once, id, Duration::ZERO, &suspects).await {
                    Ok((attempt, limit)) => {
                        attempted.inspect(|attempted| _ = attempted.lock().insert(id));
                        detached_limit::enforce(limit, attempt).await;
                    }
                    Err(Skip::Changed) => has_met_another.store(true, Relaxed),
                    Err(Skip::Declined) => declined.lock().add(id, owner),
                    Err(Skip::Later) => {}
                }
            });
        }
        true
    }
}
