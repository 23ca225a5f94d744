//! The ticket of work whose writes commit together with its record.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::claiming::MAX_CLAIM_WRITES;
use super::key::{Claim, FinalWrite, StoredKey, Verdict};
use super::{Admission, Attempt, CallSettings, ClaimRequest, Engine, StepMode, Ticket, WorkResult};
use crate::error::{ConfigError, Error};
use crate::format::sealing::Place;
use crate::format::{RecordId, record};
use crate::observe::{Incident, Outcome};
use crate::store::transaction::{BeginOptions, Begun, Completion, Ended, OpenTransaction, TransactionStore};
use crate::store::{Owner, Write};

/// An open transaction on the store `S`.
pub struct Transaction<S: TransactionStore> {
    open: S::Open,
    /// `None` for work without a key. The claim is written only with its record.
    attempt: Option<Arc<Attempt>>,
    /// The owner of the unfinished key that the record replaces.
    replaces: Option<Owner>,
    interrupt_guard: InterruptGuard,
}

/// Reports an interruption if it is dropped while it still has an id.
struct InterruptGuard {
    engine: Arc<Engine>,
    id: Option<RecordId>,
}

impl Drop for InterruptGuard {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.engine.monitor.incident(Incident::Interrupted, id);
        }
    }
}

/// Dropped once the transaction has ended. Until then the key is locked, and `drain` waits.
struct WakeOnDrop {
    engine: Arc<Engine>,
    id: Option<RecordId>,
    _drain_token: TaskTrackerToken,
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.id.inspect(|id| self.engine.waiters.wake(id));
    }
}

impl<S: TransactionStore> Transaction<S> {
    async fn begin(
        engine: &Arc<Engine>,
        id: Option<RecordId>,
        settings: &CallSettings,
    ) -> Result<Begun<S::Open>, Error> {
        let store: &S = engine.capabilities.transactions().ok_or_else(|| {
            let problem =
                format!("lends a {0} connection, so its `Once` needs the {0} store of that database", S::NAME);
            ConfigError::new("transaction", problem)
        })?;
        let timeout = engine.monitor.store_timeout;
        let begin = store.begin(id, BeginOptions { isolation: settings.isolation, lease: settings.lease, timeout });
        let (found, mut open) =
            engine.monitor.call(if id.is_some() { "claim" } else { "begin" }, Box::pin(begin)).await?;
        if let Some(open) = &mut open {
            open.keep_until_ended(Box::new(WakeOnDrop {
                engine: engine.clone(),
                id,
                _drain_token: engine.tasks.token(),
            }));
        }
        Ok((found, open))
    }

    fn new(engine: &Arc<Engine>, open: S::Open, attempt: Option<Attempt>, replaces: Option<Owner>) -> Self {
        let interrupt_guard = InterruptGuard { engine: engine.clone(), id: attempt.as_ref().map(|attempt| attempt.id) };
        Self { open, attempt: attempt.map(Arc::new), replaces, interrupt_guard }
    }

    async fn claim_key(engine: &Arc<Engine>, request: &mut ClaimRequest) -> Result<Admission<Self>, Error> {
        let claim = Claim::first(request.fingerprint, Owner::random(), &request.settings);
        let mut left_key: Option<StoredKey> = None;
        for _ in 0..MAX_CLAIM_WRITES {
            let (found, open) = Self::begin(engine, Some(request.id), &request.settings).await?;
            let replaces = left_key.as_ref().map(|key| key.found.row.owner);
            let in_the_way =
                found.filter(|found| found.record.is_some() || Some(found.row.owner) != replaces || !found.is_due());
            let Some(found) = in_the_way else {
                let open = open.ok_or(Error::InProgress)?;
                let claim = left_key.as_ref().map_or(claim, |key| request.against(claim, &key.found));
                let attempt = Attempt::new(engine.clone(), request, claim, Bytes::new(), None);
                left_key.inspect(|key| engine.note_takeover(request, key));
                return Ok(Admission::Run(Self::new(engine, open, Some(attempt), replaces), Outcome::Acquired));
            };
            // Judging may need another connection.
            if let Some(open) = open {
                open.end().await;
            }
            left_key = match engine.judge(request, &claim, found).await? {
                (Verdict::Replay(record), _) => return engine.replay(request, record),
                (verdict, key) => (verdict == Verdict::TakeOver).then_some(key),
            };
        }
        Err(Error::InProgress)
    }
}

impl<S: TransactionStore> Ticket for Transaction<S> {
    type Connection = <S::Open as OpenTransaction>::Connection;

    async fn claim(engine: &Arc<Engine>, request: &mut ClaimRequest) -> Result<Admission<Self>, Error> {
        Box::pin(Self::claim_key(engine, request)).await
    }

    async fn keyless(engine: &Arc<Engine>, settings: &CallSettings) -> Result<Self, Error> {
        Ok(Self::new(engine, Self::begin(engine, None, settings).await?.1.ok_or(Error::InProgress)?, None, None))
    }

    fn has_key(&self) -> bool {
        self.interrupt_guard.id.is_some()
    }

    fn step_mode(&self) -> StepMode {
        StepMode::InTransaction
    }

    fn lend_connection(&self) -> impl Future<Output = Self::Connection> + Send {
        self.open.lend_connection()
    }

    // Until the commit, losing the result undoes the work too, so there is nothing to note.
    fn work_done(&mut self) {}

    async fn settle(self, result: WorkResult) -> Result<(), Error> {
        let Self { mut open, attempt, replaces, mut interrupt_guard } = self;
        let (id, Engine { monitor, sealing, .. }) = (interrupt_guard.id.take(), &*interrupt_guard.engine);
        let keep_writes = matches!(result, WorkResult::Succeeded(_));
        let mut committed = Ok(());
        if let WorkResult::Succeeded(record) | WorkResult::Declined(record) = result {
            let key = attempt.as_ref().map(|attempt| {
                let record = sealing.seal(Place::Record(attempt.id), record).into();
                Completion { row: attempt.claim.completed_row(), record, replaces }
            });
            committed = monitor.call("commit", Box::pin(open.commit(key, keep_writes))).await;
        }
        if Box::pin(open.end()).await == Ended::Early {
            if let Some(attempt) = attempt {
                Box::pin(refuse_retries(attempt)).await;
            }
            return Err(Error::OutcomeUnknown);
        }
        if let (Err(_), Some(id)) = (&committed, id) {
            monitor.incident(Incident::CompletionFailed, id);
        }
        committed.map_err(Error::Commit)
    }
}

/// Some of the work's writes may have committed, so it must not run again.
async fn refuse_retries(attempt: Arc<Attempt>) {
    tracing::error!(id = %attempt.id, "a transaction ended while its work went on; check which of its writes were made");
    // The key was never written, so the completion claims it first. That is no lost lease.
    attempt.is_loss_reported.store(true, Relaxed);
    let (engine, mut ending) = (attempt.engine.clone(), FinalWrite::Complete(record::not_replayable().into()).into());
    if attempt.end(&mut ending, engine.monitor.store_timeout).await.is_err() {
        engine.spawn(attempt.end_with_retries(ending));
    }
}

/// A transaction without a key of its own, as one step of work that has a lease.
pub trait StepTransaction: Ticket {
    /// Commits together with `append`. Returns false, and rolls back, if the store refuses that.
    fn commit_step(self, append: &Write, lease: Duration) -> impl Future<Output = Result<bool, Error>> + Send;
}

impl<S: TransactionStore> StepTransaction for Transaction<S> {
    async fn commit_step(self, append: &Write, lease: Duration) -> Result<bool, Error> {
        let Self { mut open, interrupt_guard, .. } = self;
        let commit = Box::pin(open.commit_step(append, lease));
        let committed = interrupt_guard.engine.monitor.call("commit", commit).await;
        match Box::pin(open.end()).await {
            Ended::Whole => committed.map_err(Error::Commit),
            Ended::Early => Err(Error::OutcomeUnknown),
        }
    }
}
