//! Calls to a store that can be slow, fail, or apply a call and lose the reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::renewals::Renewals;
use super::{ErasedStore, FinalWrite};
use crate::engine::Monitor;
use crate::engine::monitor::within;
use crate::format::record;
use crate::observe::Incident;
use crate::store::{Claim, ClaimOutcome, StoreResult};
use crate::{ConfigError, OnInterrupt, background};

const FIRST_RETRY: Duration = Duration::from_millis(10);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// During an outage every claim times out. At most this many are released afterwards; the leases of the rest lapse.
const MAX_UNANSWERED_CLAIMS: usize = 4096;
/// A record over this size may be past a limit that the store does not name, such as a proxy's.
const LARGE_RECORD: usize = 64 << 10;
/// After a lease of trying, a large record is given up if this many writes in a row fail while lookups succeed.
const MAX_LARGE_WRITE_FAILURES: u32 = 3;

pub(crate) struct Remote {
    pub(crate) store: Arc<dyn ErasedStore>,
    pub(crate) monitor: Monitor,
    pub(crate) runtime: Handle,
    pub(crate) renewals: Renewals,
    tasks: TaskTracker,
    unanswered_claims: Arc<Semaphore>,
}

impl Remote {
    pub(crate) fn new(store: Arc<dyn ErasedStore>, monitor: Monitor, tasks: TaskTracker) -> Result<Self, ConfigError> {
        let (runtime, unanswered_claims) = (background::runtime()?, Arc::new(Semaphore::new(MAX_UNANSWERED_CLAIMS)));
        Ok(Self { store, monitor, runtime, renewals: Renewals::default(), tasks, unanswered_claims })
    }

    /// Claims the key. A claim that is won is renewed until [`end`](Self::end).
    pub(crate) async fn claim(self: &Arc<Self>, claim: Claim) -> StoreResult<ClaimOutcome> {
        let sent = Instant::now();
        let store = self.store.clone();
        // Work that runs in this instance is alive, even if its renewals are not getting through.
        let runs_here = self.renewals.runs_here(&claim.id);
        let call = Box::pin(async move {
            Ok(match store.claim(&if runs_here { claim.without_takeover() } else { claim }).await? {
                ClaimOutcome::Interrupted if runs_here => ClaimOutcome::InProgress,
                outcome => outcome,
            })
        });
        let mut unanswered = ReleaseOnDrop { remote: self, claim: Some(claim), call: Some(call) };
        let mut outcome = self.monitor.call("claim", unanswered.answer()).await?;
        if outcome.is_won() {
            // If the answer was slow, the lease may have lapsed and been taken over. Check before the work begins.
            if sent.elapsed() > claim.lease / 2 && !self.monitor.call("renew", self.store.renew(&claim)).await? {
                outcome = ClaimOutcome::InProgress;
            } else {
                self.keep_renewing(claim, sent);
            }
        }
        unanswered.claim = None;
        Ok(outcome)
    }

    /// Makes one try at a claim's last write.
    pub(crate) async fn end(&self, claim: &Claim, write: &mut FinalWrite, deadline: Duration) -> StoreResult<()> {
        match write {
            FinalWrite::Complete(record) => {
                self.renewals.note_completing(claim);
                match self.complete(claim, record, deadline).await {
                    Err(error) if error.is_too_large() => {
                        *record = record::not_replayable();
                        self.complete(claim, record, deadline).await?;
                    }
                    result => result?,
                }
                self.renewals.stop(claim);
            }
            FinalWrite::Release => {
                self.renewals.stop(claim);
                self.monitor.call("release", self.store.release(claim)).await?;
            }
            FinalWrite::Hold => {
                self.renewals.stop(claim);
                self.monitor.call("renew", self.store.renew(&claim.lapsed())).await?;
            }
        }
        Ok(())
    }

    pub(crate) fn end_in_background(
        self: &Arc<Self>,
        claim: Claim,
        write: FinalWrite,
        then: impl FnOnce() + Send + 'static,
    ) {
        let remote = self.clone();
        let task = async move {
            remote.end_with_retries(&claim, write).await;
            then();
        };
        self.tasks.spawn_on(task, &self.runtime);
    }

    /// Takes the key back if the store has lost it, as a restart can. Returns whether it is ours.
    pub(crate) async fn reclaim(&self, claim: &Claim) -> StoreResult<bool> {
        let outcome = self.monitor.call("claim", self.store.claim(&claim.without_takeover())).await?;
        Ok(outcome == ClaimOutcome::Acquired)
    }

    async fn complete(&self, claim: &Claim, record: &[u8], deadline: Duration) -> StoreResult<()> {
        let write = || self.monitor.timed("complete", within(deadline, self.store.complete(claim, record)));
        if !write().await? {
            if self.renewals.first_loss(claim) {
                self.monitor.incident(Incident::LeaseLost, claim.id);
            }
            if self.reclaim(claim).await? {
                write().await?;
            }
        }
        Ok(())
    }

    async fn end_with_retries(&self, claim: &Claim, mut write: FinalWrite) {
        let give_up_after = match (&write, claim.on_interrupt) {
            // Giving up would run the work again, or hold a key whose outcome is known.
            (FinalWrite::Complete(_), _) | (FinalWrite::Release, OnInterrupt::Hold) => claim.retention(),
            _ => claim.lease,
        };
        let started = Instant::now();
        let (mut pause, mut deadline, mut large_write_failures) = (FIRST_RETRY, self.monitor.store_timeout, 0);
        while let Err(error) = self.end(claim, &mut write, deadline).await {
            if error.is_corrupt() || started.elapsed() > give_up_after {
                tracing::error!(id = %claim.id, "gave up ending an idempotency claim");
                self.renewals.stop(claim);
                return;
            }
            if let FinalWrite::Complete(record) = &mut write
                && record.len() > LARGE_RECORD
                && started.elapsed() > claim.lease
            {
                let answers = self.monitor.call("lookup", self.store.lookup(&claim.id)).await.is_ok();
                large_write_failures = if answers { large_write_failures + 1 } else { 0 };
                if large_write_failures == MAX_LARGE_WRITE_FAILURES {
                    tracing::error!(id = %claim.id, "the store does not take a large record; retries will get an error");
                    *record = record::not_replayable();
                }
            }
            // Each try gets longer, since a busy pool may need more than `store_timeout` to reach this write.
            deadline = (deadline * 2).min(claim.lease).max(deadline);
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(SLOWEST_RETRY);
        }
    }
}

/// A claim that was sent. If its call times out, fails or is cancelled, the store may still apply it,
/// so dropping this releases the key. Set `claim` to `None` once the answer is known.
struct ReleaseOnDrop<'a> {
    remote: &'a Arc<Remote>,
    claim: Option<Claim>,
    call: Option<BoxFuture<'static, StoreResult<ClaimOutcome>>>,
}

impl ReleaseOnDrop<'_> {
    async fn answer(&mut self) -> StoreResult<ClaimOutcome> {
        let Some(call) = &mut self.call else { return Ok(ClaimOutcome::InProgress) };
        let answer = call.await;
        self.call = None;
        answer
    }
}

impl Drop for ReleaseOnDrop<'_> {
    fn drop(&mut self) {
        let Some(claim) = self.claim else { return };
        let Ok(permit) = self.remote.unanswered_claims.clone().try_acquire_owned() else { return };
        // A call that is unwinding cannot be polled again.
        let call = self.call.take().filter(|_| !std::thread::panicking());
        let remote = self.remote.clone();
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
