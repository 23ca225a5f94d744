//! The writes that end an attempt, and their retries.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::attempt::Attempt;
use super::dispatch::Answer;
use super::key::{FinalWrite, Sequel};
use crate::error::StoreResult;
use crate::format::record;

const FIRST_RETRY: Duration = Duration::from_millis(10);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
/// A record over this size may be past a limit that the store does not name, such as a proxy's.
const LARGE_RECORD: usize = 64 << 10;
/// After a lease of trying, a large record is given up if this many writes in a row fail while reads succeed.
const MAX_LARGE_WRITE_FAILURES: u32 = 3;

/// A journal entry's number and bytes.
pub(super) type NumberedEntry = (u32, Bytes);

/// An attempt's last writes: the journal entries that the store has not confirmed, then the one that ends it.
pub(super) struct Ending {
    pub(super) entries: Vec<NumberedEntry>,
    pub(super) end: FinalWrite,
}

impl From<FinalWrite> for Ending {
    fn from(end: FinalWrite) -> Self {
        Self { entries: Vec::new(), end }
    }
}

impl Attempt {
    /// Makes one try at the last writes. Returns whether the work's result may be delivered.
    pub(super) async fn end(
        self: &Arc<Self>,
        Ending { entries, end }: &mut Ending,
        deadline: Duration,
    ) -> StoreResult<bool> {
        let (engine, claim) = (&self.engine, &self.claim);
        while let Some((number, entry)) = entries.last() {
            self.write(claim.append(*number, entry.clone())).await?;
            entries.pop();
        }
        // A lease is renewed for as long as its record cannot be written.
        if !matches!(end, FinalWrite::Complete(_)) {
            self.leaves_key.store(*end != FinalWrite::Release, Relaxed);
            engine.renewals.stop(self);
        }
        let mut is_reclaimed = false;
        let may_deliver = loop {
            let found = match engine.write_within(deadline, &self.write_of(claim.end(end))).await {
                Ok(Answer::Applied) => break true,
                Ok(Answer::Refused(found)) => found,
                Err(error) if error.is_too_large() && give_up_record(end) => continue,
                Err(error) => return Err(error),
            };
            match claim.after_refusal(end, found.as_ref()) {
                Sequel::Done => break true,
                Sequel::Instead(other) => *end = other,
                Sequel::Reclaim if !std::mem::replace(&mut is_reclaimed, true) => _ = self.reclaim().await?,
                Sequel::Reclaim | Sequel::Lost => {
                    self.report_loss();
                    self.note_holder(found.as_ref());
                    break self.may_answer();
                }
            }
        };
        engine.renewals.stop(self);
        engine.waiters.wake(&self.id);
        if matches!(end, FinalWrite::Complete(_)) {
            engine.report_memory();
        }
        Ok(may_deliver)
    }

    /// Retries for as long as the result would be kept. Giving up sooner would run the work again, or hold
    /// a key whose outcome is known.
    pub(super) async fn end_with_retries(self: Arc<Self>, mut ending: Ending) {
        let (engine, claim, started) = (&self.engine, &self.claim, Instant::now());
        let Some(dispatcher) = &engine.dispatcher else { return };
        let retries = dispatcher.retries(self.write_of(claim.end(&ending.end)).kind());
        let (mut pause, mut deadline, mut large_write_failures) = (FIRST_RETRY, engine.monitor.store_timeout, 0);
        loop {
            // Held through the pause too, which is what paces a backlog while the store is down.
            let _turn = retries.acquire().await;
            let Err(error) = self.end(&mut ending, deadline).await else { return };
            if error.is_corrupt() || started.elapsed() > claim.lease.saturating_add(claim.status.ttl) {
                tracing::error!(id = %self.id, "gave up ending an idempotency claim");
                return engine.renewals.stop(&self);
            }
            if matches!(&ending.end, FinalWrite::Complete(record) if record.len() > LARGE_RECORD)
                && started.elapsed() > claim.lease
            {
                large_write_failures = if engine.read(self.id).await.is_ok() { large_write_failures + 1 } else { 0 };
                if large_write_failures == MAX_LARGE_WRITE_FAILURES && give_up_record(&mut ending.end) {
                    tracing::error!(id = %self.id, "the store does not take a large record; retries will get an error");
                }
            }
            // Each try gets longer, since a slow store may need more than `store_timeout` for this write.
            deadline = (deadline * 2).min(claim.lease).max(deadline);
            tokio::time::sleep(if retries.available_permits() == 0 { SLOWEST_RETRY } else { pause }).await;
            pause = (pause * 2).min(SLOWEST_RETRY);
        }
    }
}

/// Puts "not replayable" in place of a record. Returns whether that changed anything.
fn give_up_record(end: &mut FinalWrite) -> bool {
    let not_replayable = FinalWrite::Complete(record::not_replayable().into());
    matches!(end, FinalWrite::Complete(_)) && std::mem::replace(end, not_replayable) != *end
}
