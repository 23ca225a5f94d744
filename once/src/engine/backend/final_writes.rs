//! The write that ends a claim, and its retries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{FinalWrite, Remote};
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
    /// Makes one try at a claim's last write.
    pub(crate) async fn end(
        self: &Arc<Self>,
        claim: &Claim,
        write: &mut FinalWrite,
        deadline: Duration,
    ) -> StoreResult<()> {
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
                self.release(claim).await?;
            }
            FinalWrite::Hold => {
                self.renewals.stop(claim);
                self.renew(&claim.lapsed()).await?;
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

    async fn complete(self: &Arc<Self>, claim: &Claim, record: &[u8], deadline: Duration) -> StoreResult<()> {
        let write = || self.monitor.timed("complete", within(deadline, self.write(CallKind::Complete, claim, record)));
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

    /// Retries for as long as the entry can last. Giving up sooner would run the work again, or hold
    /// a key whose outcome is known.
    pub(super) async fn end_with_retries(self: &Arc<Self>, claim: &Claim, mut write: FinalWrite) {
        let kind = if matches!(write, FinalWrite::Complete(_)) { CallKind::Complete } else { CallKind::Release };
        let (retries, started) = (&self.lane(kind).retries, Instant::now());
        let (mut pause, mut deadline, mut large_write_failures) = (FIRST_RETRY, self.monitor.store_timeout, 0);
        loop {
            // Held through the pause too, which is what paces a backlog while the store is down.
            let _turn = retries.acquire().await;
            let Err(error) = self.end(claim, &mut write, deadline).await else { return };
            if error.is_corrupt() || started.elapsed() > claim.retention() {
                tracing::error!(id = %claim.id, "gave up ending an idempotency claim");
                return self.renewals.stop(claim);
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
            // Each try gets longer, since a slow store may need more than `store_timeout` for this write.
            deadline = (deadline * 2).min(claim.lease).max(deadline);
            tokio::time::sleep(if retries.available_permits() == 0 { SLOWEST_RETRY } else { pause }).await;
            pause = (pause * 2).min(SLOWEST_RETRY);
        }
    }
}
