//! The write that ends a claim, and its retries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Ending, FinalWrite, Remote};
use crate::engine::monitor::within;
use crate::format::record;
use crate::observe::Incident;
use crate::store::batch::CallKind;
use crate::store::{Claim, StoreResult};

const FIRST_RETRY: Duration = Duration::from_millis(10);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
/// A record over this size may be past a limit that the store does not name, such as a proxy's.
const LARGE_RECORD: usize = 64 << 10;
/// After a lease of trying, a large record is given up if this many writes in a row fail while lookups succeed.
const MAX_LARGE_WRITE_FAILURES: u32 = 3;

impl Remote {
    /// Makes one try at a claim's last writes. Returns false for a record that was not stored, because
    /// the key is another's.
    pub(crate) async fn end(
        self: &Arc<Self>,
        claim: &Claim,
        Ending { entries, write }: &mut Ending,
        deadline: Duration,
    ) -> StoreResult<bool> {
        while let Some((number, entry)) = entries.last() {
            self.append(claim, *number, entry).await?;
            entries.pop();
        }
        if let FinalWrite::Complete(record) = write {
            self.renewals.note_completing(claim);
            let is_stored = match self.complete(claim, record, deadline).await {
                Err(error) if error.is_too_large() => {
                    *record = record::not_replayable();
                    self.complete(claim, record, deadline).await?
                }
                result => result?,
            };
            self.renewals.stop(claim);
            return Ok(is_stored);
        }
        self.renewals.stop(claim);
        match write {
            FinalWrite::Hold => drop(self.renew(&claim.lapsed()).await?),
            FinalWrite::Suspend => self.suspend(claim).await?,
            FinalWrite::ReleaseUnlessJournaled if self.has_journal(claim).await? => self.suspend(claim).await?,
            _ => self.release(claim).await?,
        }
        Ok(true)
    }

    async fn has_journal(&self, claim: &Claim) -> StoreResult<bool> {
        match self.journal(&claim.id).await {
            Err(error) if error.is_unsupported() => Ok(false),
            entries => Ok(!entries?.is_empty()),
        }
    }

    async fn suspend(&self, claim: &Claim) -> StoreResult<()> {
        self.monitor.call("suspend", self.alone(CallKind::Release, || self.store.suspend(claim))).await
    }

    pub(crate) fn end_in_background(
        self: &Arc<Self>,
        claim: Claim,
        ending: Ending,
        then: impl FnOnce() + Send + 'static,
    ) {
        let remote = self.clone();
        let task = async move {
            remote.end_with_retries(&claim, ending).await;
            then();
        };
        self.tasks.spawn_on(task, &self.runtime);
    }

    async fn complete(self: &Arc<Self>, claim: &Claim, record: &[u8], deadline: Duration) -> StoreResult<bool> {
        let write =
            || self.monitor.timed("complete", within(deadline, self.write(CallKind::Complete, claim, (0, record))));
        if write().await? {
            return Ok(true);
        }
        if self.renewals.first_loss(claim) {
            self.monitor.incident(Incident::LeaseLost, claim.id);
        }
        Ok(self.reclaim(claim).await? && write().await?)
    }

    /// Retries for as long as the entry can last. Giving up sooner would run the work again, or hold
    /// a key whose outcome is known.
    pub(super) async fn end_with_retries(self: &Arc<Self>, claim: &Claim, mut ending: Ending) {
        let kind = if matches!(ending.write, FinalWrite::Complete(_)) { CallKind::Complete } else { CallKind::Release };
        let (retries, started) = (&self.lane(kind).retries, Instant::now());
        let (mut pause, mut deadline, mut large_write_failures) = (FIRST_RETRY, self.monitor.store_timeout, 0);
        loop {
            // Held through the pause too, which is what paces a backlog while the store is down.
            let _turn = retries.acquire().await;
            let Err(error) = self.end(claim, &mut ending, deadline).await else { return };
            if error.is_corrupt() || error.is_unsupported() || started.elapsed() > claim.retention() {
                tracing::error!(id = %claim.id, "gave up ending an idempotency claim");
                return self.renewals.stop(claim);
            }
            if let FinalWrite::Complete(record) = &mut ending.write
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
            // Each try gets longer, since a slow store may need more than `store_timeout` for this write.
            deadline = (deadline * 2).min(claim.lease).max(deadline);
            tokio::time::sleep(if retries.available_permits() == 0 { SLOWEST_RETRY } else { pause }).await;
            pause = (pause * 2).min(SLOWEST_RETRY);
        }
    }
}
