//! Getting an attempt's last writes into the store, however long that takes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::driver::ActiveAttempt;
use crate::engine::key::FinalWrite;
use crate::engine::run::Task;
use crate::error::Error;
use crate::observe::Incident;

/// A record over this size may be past a limit that the store does not name, such as a proxy's.
const LARGE_RECORD: usize = 64 << 10;
/// After a lease of trying, a large record is given up if this many writes in a row fail while reads succeed.
const MAX_LARGE_WRITE_FAILURES: u32 = 3;

impl ActiveAttempt {
    /// Makes one try at the last writes, for a caller who waits. An error means that the work's result must not be delivered.
    pub(crate) async fn end_once(self: &Arc<Self>) -> Result<(), Error> {
        if self.try_to_end(self.engine.monitor.store_timeout).await.is_err() && self.record_len().is_some() {
            self.engine.monitor.incident(Incident::CompletionFailed, self.id);
        }
        let run = self.lock_run();
        if run.may_deliver() { Ok(()) } else { Err(run.refusal()) }
    }

    async fn try_to_end(self: &Arc<Self>, deadline: Duration) -> Result<(), Error> {
        while let Err(error) = self.perform_within(deadline, Task::end()).await {
            if !(matches!(&error, Error::Store(error) if error.is_too_large()) && self.lock_run().give_up_record()) {
                return Err(error);
            }
        }
        self.engine.waiters.wake(&self.id);
        if self.engine.monitor.observer.is_some() && self.record_len().is_some() {
            self.engine.report_memory();
        }
        Ok(())
    }

    /// `None` if the attempt ends without a record.
    fn record_len(&self) -> Option<usize> {
        if let Some(FinalWrite::Complete(record)) = self.lock_run().final_write() { Some(record.len()) } else { None }
    }

    /// Retries for as long as the result would be kept. Giving up sooner would run the work again, or hold
    /// a key whose outcome is known.
    pub(crate) async fn end_with_retries(self: Arc<Self>) {
        let ending = {
            let run = self.lock_run();
            run.claim().zip(run.final_write()).map(|(claim, write)| (*claim, claim.end(write)))
        };
        let Some((claim, change)) = ending else { return };
        let mut retries = self.engine.transport.retries(self.write_of(change).kind());
        let started = Instant::now();
        let mut deadline = self.engine.monitor.store_timeout;
        let mut large_write_failures = 0;
        while retries.next().await {
            let Err(error) = self.try_to_end(deadline).await else { return };
            if matches!(error, Error::RecordUnreadable)
                || started.elapsed() > claim.lease.saturating_add(claim.status.ttl)
            {
                break;
            }
            if self.record_len().is_some_and(|len| len > LARGE_RECORD) && started.elapsed() > claim.lease {
                large_write_failures =
                    if self.engine.read(self.id).await.is_ok() { large_write_failures + 1 } else { 0 };
                if large_write_failures == MAX_LARGE_WRITE_FAILURES && self.lock_run().give_up_record() {
                    tracing::error!(id = %self.id, "the store does not take a large record; retries will get an error");
                }
            }
            // Each try gets longer, since a slow store may need more than `store_timeout` for this write.
            deadline = (deadline * 2).min(claim.lease).max(deadline);
        }
        tracing::error!(id = %self.id, "gave up ending an idempotency claim");
        self.stop_renewals();
    }
}
