//! Keeps the leases of running work alive. Short work pays for one table entry and no timer.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Engine;
use super::attempt::Attempt;
use super::key::FinalWrite;
use crate::format::RecordId;

/// A lease is renewed three times within its length, so it survives one or two failures.
const RENEWALS_PER_LEASE: u32 = 3;
/// A failed renewal is repeated after a twelfth of the lease. Renewals due that soon are sent at once.
const RETRIES_PER_LEASE: u32 = 12;

struct Renewal {
    attempt: Weak<Attempt>,
    /// `None` while a renewal is under way.
    due: Option<Instant>,
    /// Renewals go out in order of starting. That of their random owners would keep a simulation from repeating.
    order: u64,
}

#[derive(Default)]
struct Schedule {
    /// An id has more than one owner only if one of them has lost the key.
    by_id_and_owner: BTreeMap<(RecordId, [u8; 16]), Renewal>,
    timer_at: Option<Instant>,
    started: u64,
}

#[derive(Default)]
pub(super) struct Renewals(Mutex<Schedule>);

fn id_and_owner(attempt: &Attempt) -> (RecordId, [u8; 16]) {
    (attempt.id, *attempt.claim.owner.as_bytes())
}

impl Renewals {
    pub(super) fn start(&self, attempt: &Arc<Attempt>) {
        let (Some(dispatcher), Some(claimed_at)) = (&attempt.engine.dispatcher, attempt.claimed_at) else { return };
        let (due, mut schedule) = (claimed_at + attempt.claim.lease / RENEWALS_PER_LEASE, self.0.lock());
        schedule.started += 1;
        let renewal = Renewal { attempt: Arc::downgrade(attempt), due: Some(due), order: schedule.started };
        schedule.by_id_and_owner.insert(id_and_owner(attempt), renewal);
        dispatcher.running.store(schedule.by_id_and_owner.len(), Relaxed);
        schedule.set_timer(&attempt.engine, due);
    }

    pub(super) fn stop(&self, attempt: &Attempt) {
        let Some(dispatcher) = &attempt.engine.dispatcher else { return };
        let mut schedule = self.0.lock();
        schedule.by_id_and_owner.remove(&id_and_owner(attempt));
        dispatcher.running.store(schedule.by_id_and_owner.len(), Relaxed);
    }

    /// Whether the attempt still wants its key. On an inline store, only running work asks.
    pub(super) fn is_active(&self, attempt: &Attempt) -> bool {
        attempt.claimed_at.is_none() || self.0.lock().by_id_and_owner.contains_key(&id_and_owner(attempt))
    }

    pub(super) fn runs_here(&self, id: RecordId) -> bool {
        self.0.lock().by_id_and_owner.range((id, [0; 16])..=(id, [u8::MAX; 16])).next().is_some()
    }
}

impl Schedule {
    fn set_timer(&mut self, engine: &Arc<Engine>, at: Instant) {
        let Some(dispatcher) = engine.dispatcher.as_ref().filter(|_| self.timer_at.is_none_or(|set| at < set)) else {
            return;
        };
        self.timer_at = Some(at);
        let engine = Arc::downgrade(engine);
        dispatcher.runtime.spawn(async move {
            tokio::time::sleep_until(at).await;
            engine.upgrade().inspect(|engine| engine.renewals.0.lock().renew_due_leases(engine, at));
        });
    }

    fn renew_due_leases(&mut self, engine: &Arc<Engine>, timer_at: Instant) {
        if self.timer_at.take_if(|set| *set == timer_at).is_none() {
            return;
        }
        let (now, mut to_renew) = (Instant::now(), BTreeMap::new());
        self.by_id_and_owner.retain(|_, Renewal { attempt, due, order }| {
            let Some(attempt) = attempt.upgrade() else { return false };
            if due.take_if(|due| *due <= now + attempt.claim.lease / RETRIES_PER_LEASE).is_some() {
                to_renew.insert(*order, attempt);
            }
            true
        });
        for attempt in to_renew.into_values() {
            tokio::spawn(renew_and_reschedule(attempt));
        }
        if let Some(next) = self.by_id_and_owner.values().filter_map(|renewal| renewal.due).min() {
            self.set_timer(engine, next);
        }
    }
}

async fn renew_and_reschedule(attempt: Arc<Attempt>) {
    let (engine, lease, sent) = (&attempt.engine, attempt.claim.lease, Instant::now());
    let due = match attempt.renew().await {
        Ok(_) => sent + lease / RENEWALS_PER_LEASE,
        Err(_) => Instant::now() + lease / RETRIES_PER_LEASE,
    };
    {
        let mut schedule = engine.renewals.0.lock();
        if let Some(renewal) = schedule.by_id_and_owner.get_mut(&id_and_owner(&attempt)) {
            renewal.due = Some(due);
            return schedule.set_timer(engine, due);
        }
    }
    // The work ended while its key was being taken back, so nobody else would free it.
    if attempt.is_loss_reported.load(Relaxed) && !attempt.leaves_key.load(Relaxed) {
        let _ = attempt.write(attempt.claim.end(&FinalWrite::Release)).await;
    }
}
