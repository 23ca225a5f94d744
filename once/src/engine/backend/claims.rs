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
        let claim = Claim { has_journal: outcome.replaces_an_owner(), ..claim };
        guard.undo = Some(undo(Some(&outcome)));
        // If the answer was slow, the lease may have lapsed and been taken over. Check before the work begins.
        let is_lost = outcome.is_won() && started.elapsed() > claim.lease / 2 && !Box::pin(self.renew(&claim)).await?;
        if is_lost || (runs_here && outcome == ClaimOutcome::Interrupted) {
            outcome = ClaimOutcome::InProgress;
        } else if outcome.is_won() {
            self.keep_renewing(claim, started);
        }
        guard.undo = None;
        Ok(outcome)
    }

    /// Takes the key back if the store has lost it, as a restart can. Returns whether it is ours.
    pub(crate) async fn reclaim(&self, claim: &Claim) -> StoreResult<bool> {
        let claim = claim.without_takeover();
        let outcome = self.monitor.call("claim", self.alone(CallKind::Renew, || self.store.claim(&claim))).await?;
        Ok(outcome == ClaimOutcome::Acquired)
    }

    /// If this is cancelled while the claim waits for its turn, the claim is never sent.
    async fn send_claim(self: &Arc<Self>, claim: Claim) -> StoreResult<(ClaimOutcome, ReleaseOnDrop)> {
        let too_many = |_| StoreError::new("too many claims are waiting for the store");
        let permit = Some(self.open_claims.clone().try_acquire_owned().map_err(too_many)?);
        let mut guard = ReleaseOnDrop { remote: self.clone(), claim, undo: None, call: None, permit };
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
    /// `None` while the store cannot have applied the claim.
    undo: Option<FinalWrite>,
    /// The call, while it is made alone and has no reply.
    call: Option<BoxFuture<'static, StoreResult<ClaimOutcome>>>,
    /// Kept until the release is done. Clean-up is bounded by refusing claims, never by forgetting one.
    permit: Option<OwnedSemaphorePermit>,
}

impl ReleaseOnDrop {
    fn note_sent(&mut self) {
        self.undo = Some(undo(None));
    }

    /// A batch takes no key over.
    pub(super) fn note_batched(&mut self) {
        self.undo = Some(FinalWrite::Release);
    }
}

/// What undoes a claim with this outcome, or with an unknown one. Releasing a key that was taken
/// over would drop its journal, and its steps would run again.
fn undo(outcome: Option<&ClaimOutcome>) -> FinalWrite {
    match outcome {
        Some(ClaimOutcome::Resumed) => FinalWrite::Suspend,
        Some(ClaimOutcome::TakenOver) => FinalWrite::Hold,
        None => FinalWrite::ReleaseUnlessJournaled,
        Some(_) => FinalWrite::Release,
    }
}

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        let Some(mut write) = self.undo.take() else { return };
        // A call that is unwinding cannot be polled again.
        let call = self.call.take().filter(|_| !std::thread::panicking());
        let (remote, claim, permit) = (self.remote.clone(), self.claim, self.permit.take());
        let task = async move {
            // Wait for the claim's reply before releasing. Otherwise the release could reach the store
            // first and do nothing.
            if let Some(call) = call {
                let outcome = tokio::time::timeout(claim.lease, call).await.ok().and_then(Result::ok);
                write = undo(outcome.as_ref());
            }
            remote.end_with_retries(&claim, write.into()).await;
            drop(permit);
        };
        self.remote.tasks.spawn_on(task, &self.remote.runtime);
    }
}
