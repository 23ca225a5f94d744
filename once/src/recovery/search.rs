//! The search for keys that are due. Instances do not know of each other: a conditional write decides who has a key.
//!
//! The store lists keys by due time alone, and no name's backlog may hide another's keys. So no listing waits for a
//! slot, and these take turns, a page each:
//!
//! | Scan | Lists |
//! |---|---|
//! | Thorough | At first every due key, and then each second the last ten seconds. After a long pass it rests |
//! | Recent | The last second, while the thorough scan is long or rests |
//! | Refill | One name's backlog, whenever that name has room for more |
//! | Outbox | Each second, the jobs that transactions have committed. It moves them to the present |
//! | Review | All due keys again, a page a minute |

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join, select};
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::gauge;
use super::queue::DueKey;
use super::relevance::{Need, Note, Relevance};
use super::scan::{DueTime, Scan};
use super::starter::Starter;
use crate::error::Error;
use crate::format::RecordId;
use crate::format::status::NameTag;
use crate::instance::Once;
use crate::store::{Listing, Page};

const TICK: Duration = Duration::from_secs(1);
/// How long after its due time a write may be seen, and still be found without the review.
const LATE_WRITES: Duration = Duration::from_secs(10);
/// A thorough pass that lists more keys than this is followed by a rest of `LATE_WRITES`.
const LONG_PASS: usize = 1000;
/// How often the review reads a page, for a key whose write was later still, or that time has parked.
const REVIEW_EVERY: Duration = Duration::from_secs(60);
const NOTES_AT_A_TIME: usize = 4;

pub(super) async fn run(once: Once) {
    let engine = once.engine();
    let starter =
        once.registry().started().filter(|slots| slots.runs_work()).map(|slots| Starter::new(once.clone(), slots));
    let search = OptionFuture::from(starter.as_ref().map(|it| join(Search::new(it).repeat(), it.repeat())));
    let gauge = OptionFuture::from(engine.monitor.observer.is_some().then(|| gauge::report(&once)));
    select(pin!(engine.shutdown.wait()), pin!(join(search, gauge))).await;
    if let Some(starter) = starter.as_ref().filter(|_| !engine.is_shared()) {
        starter.finish_queue().await;
    }
    once.registry().clear();
}

struct Search<'a> {
    starter: &'a Starter,
    relevance: Relevance,
    /// How many names the registry had when the scans began.
    names: usize,
    thorough: Scan,
    rests_until: Instant,
    recent: Scan,
    refills: BTreeMap<NameTag, Scan>,
    /// `None` between passes.
    outbox_cursor: Option<Bytes>,
    review_cursor: Bytes,
    reviewed_at: Instant,
    /// Set while more keys may need a note than have had one. The review then reads a page at each tick.
    is_behind: Arc<AtomicBool>,
    /// One page's notes are written at a time, and no scan waits for them.
    notes_turn: Arc<Semaphore>,
}

/// What the keys of one page need.
#[derive(Default)]
struct Needs {
    /// For each name, the due time of its first key, and its keys.
    attempts: BTreeMap<NameTag, (DueTime, Vec<DueKey>)>,
    notes: Vec<(RecordId, Box<Note>)>,
}

impl<'a> Search<'a> {
    fn new(starter: &'a Starter) -> Self {
        Self {
            starter,
            relevance: Relevance::new(starter.declined.clone()),
            names: starter.once.registry().len(),
            thorough: Scan::new(None, LATE_WRITES),
            rests_until: Instant::now(),
            recent: Scan::new(Some(DueTime::now()), TICK),
            refills: BTreeMap::new(),
            outbox_cursor: None,
            review_cursor: Bytes::new(),
            reviewed_at: Instant::now(),
            is_behind: Arc::default(),
            notes_turn: Arc::new(Semaphore::new(1)),
        }
    }

    /// A failure of the store has been logged and observed, and each scan goes on from its place at the next tick.
    async fn repeat(mut self) {
        loop {
            let next_tick = Instant::now() + TICK;
            self.tick().await;
            let mut has_more = self.read_pages().await;
            while Instant::now() < next_tick {
                match has_more {
                    // The starter runs in this task, and an inline store never waits.
                    Ok(true) => tokio::task::yield_now().await,
                    Ok(false) if timeout_at(next_tick, self.starter.slots.needs_refill.notified()).await.is_ok() => {}
                    _ => break,
                }
                has_more = self.read_pages().await;
            }
            tokio::time::sleep_until(next_tick).await;
        }
    }

    async fn tick(&mut self) {
        self.recent.catch_up_with(&self.thorough);
        let names = self.starter.once.registry().len();
        if std::mem::replace(&mut self.names, names) != names {
            *self.starter.declined.lock() = Default::default();
            self.relevance = Relevance::new(self.starter.declined.clone());
            self.thorough = Scan::new(None, LATE_WRITES);
            self.rests_until = Instant::now();
        }
        self.starter.slots.update(|queue| queue.resume_postponed());
        if self.starter.once.engine().has_outbox() && self.starter.once.registry().has_jobs() {
            self.outbox_cursor.get_or_insert_default();
        }
        if self.thorough.is_under_way() || self.thorough.listed > LONG_PASS {
            self.recent.begin_pass();
        }
        if Instant::now() >= self.rests_until {
            self.thorough.begin_pass();
        }
        let is_catching_up = self.is_behind.load(Relaxed) && self.notes_turn.available_permits() > 0;
        if is_catching_up || self.reviewed_at.elapsed() >= REVIEW_EVERY {
            let _ = self.review().await;
        }
    }

    /// Reads a page for each scan that can go on. Returns whether there was one.
    async fn read_pages(&mut self) -> Result<bool, Error> {
        let Starter { once, slots, .. } = self.starter;
        let mut has_read = self.read_outbox().await;
        if let Some(needs) = read_page(once, &mut self.recent, &mut self.relevance).await? {
            self.offer(&needs);
            has_read = true;
        }
        if let Some(needs) = read_page(once, &mut self.thorough, &mut self.relevance).await? {
            self.offer(&needs);
            self.write_notes(needs.notes);
            if self.thorough.listed > LONG_PASS {
                self.rests_until = Instant::now() + LATE_WRITES;
            }
            has_read = true;
        }
        let refills = slots.update(|queue| queue.refills());
        for (name, from) in refills.iter().filter(|(_, from)| from.is_some()) {
            self.refills.entry(*name).insert_entry(Scan::new(*from, LATE_WRITES)).get_mut().begin_pass();
        }
        for (name, _) in refills {
            let Some(scan) = self.refills.get_mut(&name) else { continue };
            let needs = read_page(once, scan, &mut self.relevance).await?.unwrap_or_default();
            slots.update(|queue| {
                queue.add(name, needs.attempts.get(&name).map_or(&[], |(_, keys)| keys));
                if !scan.is_under_way() {
                    queue.end_refill(name);
                }
            });
            has_read = true;
        }
        Ok(has_read)
    }

    /// Returns whether it read a page. If the store fails, the other scans go on, and the next tick begins a new pass.
    async fn read_outbox(&mut self) -> bool {
        let Some(cursor) = self.outbox_cursor.take() else { return false };
        let once = &self.starter.once;
        let listing = Listing { cursor, only_due: true, only_outbox: true, ..Listing::default() };
        let Ok(page) = once.engine().page(&listing).await else { return false };
        let moved_at = DueTime::now();
        let is_moved = once.engine().move_out_of_outbox(&page.keys).await.is_ok();
        let mut needs = Needs::of(once, &page, Instant::now(), &mut self.relevance);
        needs.attempts.values_mut().for_each(|(from, _)| *from = moved_at);
        self.offer(&needs);
        self.outbox_cursor = page.next.filter(|_| is_moved);
        true
    }

    fn offer(&self, needs: &Needs) {
        for (name, (from, keys)) in &needs.attempts {
            self.starter.slots.update(|queue| queue.offer(*name, keys, *from));
        }
    }

    /// Reads the next page of all due keys. If one needs an attempt, its name is refilled from there.
    async fn review(&mut self) -> Result<(), Error> {
        self.reviewed_at = Instant::now();
        let listing = Listing { cursor: self.review_cursor.clone(), only_due: true, ..Listing::default() };
        let page = self.starter.once.engine().page(&listing).await?;
        let needs = Needs::of(&self.starter.once, &page, self.reviewed_at, &mut self.relevance);
        self.offer(&needs);
        for (name, (from, _)) in needs.attempts.iter().filter(|_| page.next.is_some()) {
            self.starter.slots.update(|queue| queue.note_backlog(*name, *from));
        }
        if page.next.is_none() {
            self.is_behind.store(false, Relaxed);
            self.starter.declined.lock().forget_unseen();
        }
        self.review_cursor = page.next.unwrap_or_default();
        self.write_notes(needs.notes);
        Ok(())
    }

    fn write_notes(&self, notes: Vec<(RecordId, Box<Note>)>) {
        if notes.is_empty() {
            return;
        }
        let Ok(turn) = self.notes_turn.clone().try_acquire_owned() else {
            return self.is_behind.store(true, Relaxed);
        };
        let once = self.starter.once.clone();
        let is_behind = self.is_behind.clone();
        self.starter.once.engine().tasks.spawn(async move {
            let _turn = turn;
            let write = async |(id, note): (RecordId, Box<Note>)| {
                if !once.engine().shutdown.initialized() && note.write(&once, id).await {
                    is_behind.store(true, Relaxed);
                }
            };
            stream::iter(notes).for_each_concurrent(NOTES_AT_A_TIME, write).await;
        });
    }
}

/// `None` if the scan has no pass under way.
async fn read_page(once: &Once, scan: &mut Scan, relevance: &mut Relevance) -> Result<Option<Needs>, Error> {
    let Some(listing) = scan.listing() else { return Ok(None) };
    let seen_at = Instant::now();
    let page = once.engine().page(&listing).await?;
    scan.advance(&page, seen_at);
    Ok(Some(Needs::of(once, &page, seen_at, relevance)))
}

impl Needs {
    fn of(once: &Once, page: &Page, seen_at: Instant, relevance: &mut Relevance) -> Self {
        let mut needs = Self::default();
        for listed in &page.keys {
            match (relevance.need_of(once, listed), DueTime::of(listed, seen_at)) {
                (Need::Attempt(name, key), Some(time)) => {
                    needs.attempts.entry(name).or_insert_with(|| (time, Vec::new())).1.push(key);
                }
                (Need::Note(note), _) => needs.notes.push((listed.id, note)),
                _ => {}
            }
        }
        // In a backlog, instances would race for the same keys. So each starts a page at a random place.
        for (_, keys) in needs.attempts.values_mut().filter(|(_, keys)| page.next.is_some() && keys.len() > 1) {
            let start = uuid::Uuid::new_v4().as_fields().0 as usize % keys.len();
            keys.rotate_left(start);
        }
        needs
    }
}
