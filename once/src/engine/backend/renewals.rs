//! Keeps the leases of running work alive. Short work pays for one table entry and no timer.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::remote::Remote;
use crate::RecordId;
use crate::observe::Incident;
use crate::store::{Claim, Owner, StoreError};

/// A lease is renewed three times within its length, so it survives one or two failures.
const RENEWALS_PER_LEASE: u32 = 3;
/// A failed renewal is repeated after a twelfth of the lease. Renewals due that soon are sent at once.
const RETRIES_PER_LEASE: u32 = 12;

struct Renewal {
    claim: Claim,
    /// `None` while a renewal is under way.
    due: Option<Instant>,
    completing: bool,
    loss_reported: bool,
    /// The key may have been taken back, without its journal.
    reclaimed: bool,
}

#[derive(Default)]
struct Schedule {
    by_owner: HashMap<Owner, Renewal, RandomState>,
    /// How many of those owners each id has: more than one only after `forget`.
    by_id: HashMap<RecordId, usize, RandomState>,
    timer_at: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Renewals(Mutex<Schedule>);

impl Renewals {
    pub(super) fn stop(&self, claim: &Claim) {
        let mut schedule = self.0.lock();
        if schedule.by_owner.remove(&claim.owner).is_some()
            && let Entry::Occupied(mut owners) = schedule.by_id.entry(claim.id)
        {
            *owners.get_mut() -= 1;
            if *owners.get() == 0 {
                owners.remove();
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.lock().by_owner.len()
    }

    pub(crate) fn runs_here(&self, id: &RecordId) -> bool {
        self.0.lock().by_id.contains_key(id)
    }

    /// Notes that running work has lost its claim. Returns whether that is the first time.
    pub(crate) fn first_loss(&self, claim: &Claim) -> bool {
        let mut schedule = self.0.lock();
        schedule
            .by_owner
            .get_mut(&claim.owner)
            .is_some_and(|renewal| !std::mem::replace(&mut renewal.loss_reported, true))
    }

    pub(super) fn note_completing(&self, claim: &Claim) {
        if let Some(renewal) = self.0.lock().by_owner.get_mut(&claim.owner) {
            renewal.completing = true;
        }
    }

    /// From now on, renewals must keep the claim's journal alive too.
    pub(crate) fn note_journal(&self, claim: &Claim) {
        if let Some(renewal) = self.0.lock().by_owner.get_mut(&claim.owner) {
            renewal.claim.has_journal = true;
        }
    }

    /// Sets whether the claim's journal must be written again, and returns what that was.
    pub(crate) fn replace_reclaimed(&self, claim: &Claim, reclaimed: bool) -> bool {
        let mut schedule = self.0.lock();
        schedule
            .by_owner
            .get_mut(&claim.owner)
            .is_some_and(|renewal| std::mem::replace(&mut renewal.reclaimed, reclaimed))
    }

    fn is_completing(&self, claim: &Claim) -> bool {
        self.0.lock().by_owner.get(&claim.owner).is_some_and(|renewal| renewal.completing)
    }

    fn is_running(&self, claim: &Claim) -> bool {
        self.0.lock().by_owner.contains_key(&claim.owner)
    }
}

impl Remote {
    pub(super) fn keep_renewing(self: &Arc<Self>, claim: Claim, leased_at: Instant) {
        let due = leased_at + claim.lease / RENEWALS_PER_LEASE;
        let mut schedule = self.renewals.0.lock();
        schedule.by_owner.insert(
            claim.owner,
            Renewal { claim, due: Some(due), completing: false, loss_reported: false, reclaimed: false },
        );
        *schedule.by_id.entry(claim.id).or_default() += 1;
        self.set_timer(&mut schedule, due);
    }

    fn set_timer(self: &Arc<Self>, schedule: &mut Schedule, at: Instant) {
        if schedule.timer_at.is_some_and(|timer_at| timer_at <= at) {
            return;
        }
        schedule.timer_at = Some(at);
        let remote = Arc::downgrade(self);
        self.runtime.spawn(async move {
            tokio::time::sleep_until(at.into()).await;
            if let Some(remote) = remote.upgrade() {
                remote.renew_due_leases(at);
            }
        });
    }

    fn renew_due_leases(self: &Arc<Self>, timer_at: Instant) {
        let mut schedule = self.renewals.0.lock();
        if schedule.timer_at.take_if(|set| *set == timer_at).is_none() {
            return;
        }
        let now = Instant::now();
        for renewal in schedule.by_owner.values_mut() {
            if renewal.due.take_if(|due| *due <= now + renewal.claim.lease / RETRIES_PER_LEASE).is_some() {
                self.runtime.spawn(self.clone().renew_and_reschedule(renewal.claim));
            }
        }
        if let Some(next) = schedule.by_owner.values().filter_map(|renewal| renewal.due).min() {
            self.set_timer(&mut schedule, next);
        }
    }

    async fn renew_and_reschedule(self: Arc<Self>, claim: Claim) {
        let sent = Instant::now();
        let due = match self.renew_or_reclaim(&claim).await {
            Ok(()) => sent + claim.lease / RENEWALS_PER_LEASE,
            Err(_) => Instant::now() + claim.lease / RETRIES_PER_LEASE,
        };
        let mut schedule = self.renewals.0.lock();
        if let Some(renewal) = schedule.by_owner.get_mut(&claim.owner) {
            renewal.due = Some(due);
            self.set_timer(&mut schedule, due);
        }
    }

    async fn renew_or_reclaim(self: &Arc<Self>, claim: &Claim) -> Result<(), StoreError> {
        if self.renew(claim).await? || !self.renewals.is_running(claim) {
            return Ok(());
        }
        // A renewal also fails if the work's own completion reached the store first. That is no loss.
        if !self.renewals.is_completing(claim) && self.renewals.first_loss(claim) {
            self.monitor.incident(Incident::LeaseLost, claim.id);
        }
        // Noted first, since the reply may be lost.
        self.renewals.replace_reclaimed(claim, true);
        if self.reclaim(claim).await? && !self.renewals.is_running(claim) {
            // The work ended meanwhile, so nobody else would free this claim.
            self.release(claim).await?;
        }
        Ok(())
    }
}
