//! When each running attempt's lease is due to be renewed. Short work pays for one table entry and no timer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::format::RecordId;
use crate::store::Owner;

/// A lease is renewed three times within its length, so it survives one or two failures.
const RENEWALS_PER_LEASE: u32 = 3;
/// A failed renewal is repeated after a twelfth of the lease. Renewals due that soon are sent at once.
const RETRIES_PER_LEASE: u32 = 12;

/// Makes the task that renews a lease once, and then calls [`Renewals::reschedule`]. `None` if the attempt is gone.
pub(super) type Renew = Box<dyn Fn() -> Option<BoxFuture<'static, ()>> + Send>;

struct Renewal {
    renew: Renew,
    lease: Duration,
    /// `None` while a renewal is under way.
    due: Option<Instant>,
    /// Renewals are sent in the order in which attempts began. Owners are random, so their order would not repeat in a simulation.
    order: u64,
}

#[derive(Default)]
struct Schedule {
    /// An id has more than one owner only if one of them has lost the key.
    by_id_and_owner: BTreeMap<(RecordId, [u8; 16]), Renewal>,
    timer_at: Option<Instant>,
    started: u64,
}

pub(super) struct Renewals {
    schedule: Mutex<Schedule>,
    /// The schedule's length, which every write reads.
    count: AtomicUsize,
    runtime: Handle,
}

impl Renewals {
    pub(super) fn new(runtime: Handle) -> Self {
        Self { schedule: Mutex::default(), count: AtomicUsize::new(0), runtime }
    }

    pub(super) fn start(self: &Arc<Self>, id: RecordId, owner: Owner, lease: Duration, since: Instant, renew: Renew) {
        let due = since + lease / RENEWALS_PER_LEASE;
        let mut schedule = self.schedule.lock();
        schedule.started += 1;
        let renewal = Renewal { renew, lease, due: Some(due), order: schedule.started };
        schedule.by_id_and_owner.insert((id, *owner.as_bytes()), renewal);
        self.count.store(schedule.by_id_and_owner.len(), Relaxed);
        self.set_timer(&mut schedule, due);
    }

    /// Schedules the next renewal, after one that was answered or failed. Returns false if renewals have been stopped.
    pub(super) fn reschedule(self: &Arc<Self>, id: RecordId, owner: Owner, answered_since: Option<Instant>) -> bool {
        let mut schedule = self.schedule.lock();
        let Some(renewal) = schedule.by_id_and_owner.get_mut(&(id, *owner.as_bytes())) else { return false };
        let due = match answered_since {
            Some(sent_at) => sent_at + renewal.lease / RENEWALS_PER_LEASE,
            None => Instant::now() + renewal.lease / RETRIES_PER_LEASE,
        };
        renewal.due = Some(due);
        self.set_timer(&mut schedule, due);
        true
    }

    pub(super) fn stop(&self, id: RecordId, owner: Owner) {
        let mut schedule = self.schedule.lock();
        schedule.by_id_and_owner.remove(&(id, *owner.as_bytes()));
        self.count.store(schedule.by_id_and_owner.len(), Relaxed);
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub(super) fn contain(&self, id: RecordId) -> bool {
        self.schedule.lock().by_id_and_owner.range((id, [0; 16])..=(id, [u8::MAX; 16])).next().is_some()
    }

    fn set_timer(self: &Arc<Self>, schedule: &mut Schedule, at: Instant) {
        if schedule.timer_at.is_some_and(|earlier| earlier <= at) {
            return;
        }
        schedule.timer_at = Some(at);
        let renewals = Arc::downgrade(self);
        self.runtime.spawn(async move {
            tokio::time::sleep_until(at).await;
            renewals.upgrade().inspect(|renewals| renewals.renew_due_leases(at));
        });
    }

    fn renew_due_leases(self: &Arc<Self>, timer_at: Instant) {
        let mut schedule = self.schedule.lock();
        // An earlier timer has taken this one's place.
        if schedule.timer_at.take_if(|current| *current == timer_at).is_none() {
            return;
        }
        let now = Instant::now();
        let mut tasks = BTreeMap::new();
        schedule.by_id_and_owner.retain(|_, Renewal { renew, lease, due, order }| {
            let is_due = due.take_if(|due| *due <= now + *lease / RETRIES_PER_LEASE).is_some();
            !is_due || renew().map(|task| tasks.insert(*order, task)).is_some()
        });
        if let Some(next) = schedule.by_id_and_owner.values().filter_map(|renewal| renewal.due).min() {
            self.set_timer(&mut schedule, next);
        }
        drop(schedule);
        tasks.into_values().for_each(|task| drop(tokio::spawn(task)));
    }
}
