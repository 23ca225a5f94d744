//! The search for keys that are due. Instances do not know of each other: a conditional write decides who has a key.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join, select};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::registry::Registry;
use super::takeover::{self, Skip};
use crate::engine::detached_limit;
use crate::error::Error;
use crate::format::RecordId;
use crate::format::status::NameTag;
use crate::instance::Once;
use crate::observe::Event;
use crate::store::{Listed, Listing, Owner, Page};

const PAUSE: Duration = Duration::from_secs(1);
/// A write can be seen a little after its due time, so a search never starts later than this before now.
const LATE_WRITES: Duration = Duration::from_secs(10);
/// How often a search starts from the beginning again, for a key that was later still.
const FULL_SEARCH_EVERY: Duration = Duration::from_secs(60);
const BACKLOG_EVERY: Duration = Duration::from_secs(15);

pub(super) async fn run(once: Once, runs_work: bool) {
    let engine = once.engine();
    let search = OptionFuture::from(runs_work.then(|| search(&once)));
    let report = OptionFuture::from(engine.monitor.observer.is_some().then(|| report_backlog(&once)));
    select(pin!(engine.shutdown.wait()), pin!(join(search, report))).await;
    if !engine.is_shared() {
        finish_queue(&once).await;
    }
    Registry::of(&once).clear();
}

/// Runs keys until none is due, since no other process can. One that fails is due later, so this ends.
async fn finish_queue(once: &Once) {
    let Some(mut search) = Search::new(once) else { return };
    loop {
        once.drain().await;
        let begun = search.begun.load(Relaxed);
        let listed = search.pass().await;
        once.drain().await;
        if listed.is_err() || search.begun.load(Relaxed) == begun {
            return;
        }
    }
}

async fn report_backlog(once: &Once) {
    loop {
        // A failure has been logged and observed.
        if let Ok(backlog) = once.backlog().await {
            once.engine().monitor.emit(|| Event::Backlog { backlog });
        }
        sleep(BACKLOG_EVERY).await;
    }
}

async fn search(once: &Once) {
    let registry = Registry::of(once);
    let Some(mut search) = Search::new(once) else { return };
    loop {
        let (began, items) = (Instant::now(), registry.len());
        while began.elapsed() < FULL_SEARCH_EVERY && registry.len() == items {
            // A failure has been logged and observed.
            if search.pass().await.unwrap_or(true) {
                sleep(PAUSE).await;
            }
        }
        if registry.len() != items {
            search.declined = Arc::default();
        }
        search.start = Bytes::new();
        search.declined.lock().forget_unseen();
    }
}

struct Search<'a> {
    once: &'a Once,
    slots: Arc<Semaphore>,
    suspects: Arc<Semaphore>,
    /// The cursor past the keys that this instance will not run: parked ones, and others' work. They stay due for
    /// weeks, and must not slow each pass. Any write to one moves it past the cursor.
    start: Bytes,
    declined: Arc<Mutex<Declined>>,
    /// The names that this instance lacks, and has read one key of to log that.
    unknown: HashSet<NameTag>,
    /// How many attempts it has begun.
    begun: Arc<AtomicUsize>,
}

/// The keys that need not be read again until their owner changes.
#[derive(Default)]
struct Declined {
    seen: HashSet<(RecordId, Owner)>,
    unseen: HashSet<(RecordId, Owner)>,
}

impl Declined {
    fn has(&mut self, key: (RecordId, Owner)) -> bool {
        self.seen.extend(self.unseen.take(&key));
        self.seen.contains(&key)
    }

    /// Forgets those that no search has listed since the last call.
    fn forget_unseen(&mut self) {
        self.unseen = std::mem::take(&mut self.seen);
    }
}

enum Verdict {
    Take(Owner),
    /// Not now, but it may be later without any write.
    Wait,
    Leave,
}

impl<'a> Search<'a> {
    fn new(once: &'a Once) -> Option<Self> {
        Some(Self {
            once,
            slots: Registry::of(once).started()?,
            suspects: Arc::new(Semaphore::new(1)),
            start: Bytes::new(),
            declined: Arc::default(),
            unknown: HashSet::new(),
            begun: Arc::default(),
        })
    }

    /// Starts the work that is due, as slots become free. Returns whether it went through all of it.
    async fn pass(&mut self) -> Result<bool, Error> {
        let mut listing = Listing { cursor: self.start.clone(), only_due: true, max_overdue: None };
        let (mut is_at_start, mut is_whole) = (true, true);
        loop {
            let Page { keys, next } = self.once.engine().page(&listing).await?;
            let mut due = Vec::new();
            for key in keys {
                let verdict = self.judge(&key);
                let is_old =
                    key.found.is_some_and(|found| found.elapsed.saturating_sub(found.row.due_in) > LATE_WRITES);
                is_at_start &= is_old && matches!(verdict, Verdict::Leave);
                match verdict {
                    Verdict::Take(owner) => due.push((key.id, owner)),
                    _ if is_at_start => self.start = key.cursor,
                    _ => {}
                }
            }
            is_whole &= self.take_all(due, next.is_some()).await;
            let Some(next) = next else { return Ok(is_whole) };
            listing.cursor = next;
        }
    }

    fn judge(&mut self, Listed { id, found, .. }: &Listed) -> Verdict {
        let Some(found) = found else { return Verdict::Wait };
        let Ok(key) = self.once.engine().key(found.clone(), None) else { return Verdict::Leave };
        let (Some(tag), Some(due_in)) = (key.status.retries.recovers_as, key.recovered_in()) else {
            return Verdict::Leave;
        };
        if !due_in.is_zero() {
            return Verdict::Wait;
        }
        let is_wanted = Registry::of(self.once).knows(tag) || self.unknown.insert(tag);
        if is_wanted && !self.declined.lock().has((*id, found.row.owner)) {
            Verdict::Take(found.row.owner)
        } else {
            Verdict::Leave
        }
    }

    /// In a backlog, instances would race for the same keys. So each starts a page at a random place, and leaves it
    /// when it meets another. Returns whether it tried every key.
    async fn take_all(&self, mut due: Vec<(RecordId, Owner)>, is_backlog: bool) -> bool {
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
            let (once, suspects) = (self.once.clone(), self.suspects.clone());
            let (declined, has_met_another) = (self.declined.clone(), has_met_another.clone());
            let begun = self.begun.clone();
            self.once.engine().tasks.spawn(async move {
                let _slot = slot;
                match takeover::take(&once, id, Duration::ZERO, &suspects).await {
                    Ok((attempt, limit)) => {
                        begun.fetch_add(1, Relaxed);
                        detached_limit::enforce(limit, attempt).await;
                    }
                    Err(Skip::Changed) => has_met_another.store(true, Relaxed),
                    Err(Skip::Declined) => _ = declined.lock().seen.insert((id, owner)),
                    Err(Skip::Later) => {}
                }
            });
        }
        true
    }
}
