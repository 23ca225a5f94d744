//! Claiming a key, and freeing it again if the caller never learns that it won.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use tokio::sync::OwnedSemaphorePermit;

use super::{FinalWrite, Remote};
use crate::store::batch::{Answer, Call, CallKind};
use crate::store::{Claim, ClaimOutcome, StoreError, StoreResult};

impl Remote {
    /// Claims the key. A claim that is won is renewed until [`end`](Self::end).
    pub(crate) async fn claim(self: &Arc<Self>, claim: Claim) -> StoreResult<ClaimOutcome> {
        let started = Instant::now();
        // Work that runs in this instance is alive, even if its renewals are not getting through.
        let runs_here = self.renewals.runs_here(&claim.id);
        let sent = if runs_here { claim.without_takeover() } else { claim };
        let (mut outcome, mut guard) = self.monitor.call("claim", self.send_claim(sent)).await?;
        // If the answer was slow, the lease may have lapsed and been taken over. Check before the work begins.
        let is_lost = outcome.is_won() && started.elapsed() > claim.lease / 2 && !Box::pin(self.renew(&claim)).await?;
        if is_lost || (runs_here && outcome == ClaimOutcome::Interrupted) {
            outcome = ClaimOutcome::InProgress;
        } else if outcome.is_won() {
            self.keep_renewing(claim, started);
        }
        guard.may_have_landed = false;
        Ok(outcome)
    }

    /// Takes the key back if the store has lost it, as a restart can. Returns whether it is ours.
    pub(super) async fn reclaim(&self, claim: &Claim) -> StoreResult<bool> {
        let send = async {
            let _turn = self.lane(CallKind::Renew).singles.acquire().await.map_err(StoreError::new)?;
            self.store.claim(&claim.without_takeover()).await
        };
        Ok(self.monitor.call("claim", send).await? == ClaimOutcome::Acquired)
    }

    /// If this is cancelled while the claim waits for its turn, the claim is never sent.
    async fn send_claim(self: &Arc<Self>, claim: Claim) -> StoreResult<(ClaimOutcome, ReleaseOnDrop)> {
        let too_many = |_| StoreError::new("too many claims are waiting for the store");
        let permit = Some(self.open_claims.clone().try_acquire_owned().map_err(too_many)?);
        let mut guard = ReleaseOnDrop { remote: self.clone(), claim, may_have_landed: false, call: None, permit };
        let lane = self.lane(CallKind::Claim);
        if let Some(queue) = self.queue_for(CallKind::Claim) {
            let (answer, returned) =
                Box::pin(self.enqueue(CallKind::Claim, queue, Call::new(claim, &[]), Some(guard))).await;
            let answer = answer?;
            guard = returned.ok_or_else(|| StoreError::new("a batch lost its claim"))?;
            if let Some(Answer::Claimed(outcome)) = answer {
                return Ok((outcome, guard));
            }
        }
        let (turn, store) = (lane.singles.clone().acquire_owned().await, self.store.clone());
        guard.note_sent();
        let outcome = guard.call.insert(Box::pin(async move { (store.claim(&claim).await, drop(turn)).0 })).await;
        guard.call = None;
        Ok((outcome?, guard))
    }
}

/// Once a claim is sent, the store may apply it even if the call times out, fails or is cancelled.
/// Dropping this then releases the key, so that a retry finds it free.
pub(super) struct ReleaseOnDrop {
    remote: Arc<Remote>,
    claim: Claim,
    may_have_landed: bool,
    /// The call, while it is made alone and has no reply.
    call: Option<BoxFuture<'static, StoreResult<ClaimOutcome>>>,
    /// Kept until the release is done. Clean-up is bounded by refusing claims, never by forgetting one.
    permit: Option<OwnedSemaphorePermit>,
}

impl ReleaseOnDrop {
    pub(super) fn note_sent(&mut self) {
        self.may_have_landed = true;
    }
}

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        if !self.may_have_landed {
            return;
        }
        // A call that is unwinding cannot be polled again.
        let call = self.call.take().filter(|_| !std::thread::panicking());
        let (remote, claim, permit) = (self.remote.clone(), self.claim, self.permit.take());
        let task = async move {
            // Wait for the claim's reply before releasing. Otherwise the release could reach the store
            // first and do nothing.
            if let Some(call) = call {
                let _ = tokio::time::timeout(claim.lease, call).await;
            }
            remote.end_with_retries(&claim, FinalWrite::Release).await;
            drop(permit);
        };
        self.remote.tasks.spawn_on(task, &self.remote.runtime);
    }
}
