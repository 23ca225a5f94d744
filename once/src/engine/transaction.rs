//! The ticket of work whose writes commit together with its record.

use std::sync::Arc;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::backend::FinalWrite;
use super::{Admission, CallSettings, ClaimRequest, Engine, StepMode, Ticket, WorkResult};
use crate::format::record;
use crate::format::sealing::Place;
use crate::observe::Incident;
use crate::store::transaction::{BeginOptions, Begun, Ended, OpenTransaction, TransactionStore};
use crate::store::{Claim, Owner};
use crate::{ConfigError, Error, RecordId};

/// An open transaction on the store `S`.
pub struct Transaction<S: TransactionStore> {
    open: S::Open,
    claim: Option<Box<Claim>>,
    is_first_attempt: bool,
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
    async fn begin(engine: &Arc<Engine>, claim: Option<Claim>, settings: &CallSettings) -> Result<Begun<Self>, Error> {
        let store: &S = engine.capabilities.transactions().ok_or_else(|| {
            let problem =
                format!("lends a {0} connection, so its `Once` needs the {0} store of that database", S::NAME);
            ConfigError::new("transaction", problem)
        })?;
        let (id, timeout) = (claim.map(|claim| claim.id), engine.monitor.store_timeout);
        let begin = store.begin(claim, BeginOptions { isolation: settings.isolation, lease: settings.lease, timeout });
        let (outcome, open) =
            engine.monitor.call(if id.is_some() { "claim" } else { "begin" }, Box::pin(begin)).await?;
        let ticket = open.map(|mut open| {
            open.keep_until_ended(Box::new(WakeOnDrop {
                engine: engine.clone(),
                id,
                _drain_token: engine.tasks.token(),
            }));
            let interrupt_guard = InterruptGuard { engine: engine.clone(), id };
            Self { open, claim: claim.map(Box::new), is_first_attempt: !outcome.replaces_an_owner(), interrupt_guard }
        });
        Ok((outcome, ticket))
    }
}

impl<S: TransactionStore> Ticket for Transaction<S> {
    type Connection = <S::Open as OpenTransaction>::Connection;

    async fn claim(engine: &Arc<Engine>, request: &mut ClaimRequest) -> Result<Admission<Self>, Error> {
        let (outcome, ticket) = Self::begin(engine, Some(request.claim(Owner::random())), &request.settings).await?;
        Admission::of(outcome, engine, request.id, || ticket)
    }

    async fn keyless(engine: &Arc<Engine>, settings: &CallSettings) -> Result<Self, Error> {
        Self::begin(engine, None, settings).await?.1.ok_or(Error::InProgress)
    }

    fn has_key(&self) -> bool {
        self.interrupt_guard.id.is_some()
    }

    fn is_first_attempt(&self) -> bool {
        self.is_first_attempt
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
        let Self { mut open, claim, mut interrupt_guard, .. } = self;
        let (id, Engine { monitor, sealing, .. }) = (interrupt_guard.id.take(), &*interrupt_guard.engine);
        let keep_writes = matches!(result, WorkResult::Succeeded(_));
        let mut committed = Ok(());
        if let WorkResult::Succeeded(record) | WorkResult::Declined(record) = result {
            let record = id.map_or_else(Vec::new, |id| sealing.seal(Place::Record(id), record));
            committed = monitor.call("commit", Box::pin(open.commit(record, keep_writes))).await;
        }
        if Box::pin(open.end()).await == Ended::Early {
            if let Some(claim) = claim {
                Box::pin(refuse_retries(&interrupt_guard.engine, *claim)).await;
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
async fn refuse_retries(engine: &Engine, claim: Claim) {
    tracing::error!(id = %claim.id, "a transaction ended while its work went on; check which of its writes were made");
    let Some(remote) = &engine.remote else { return };
    // The key has no entry, so the completion claims it first.
    let mut ending = FinalWrite::Complete(record::not_replayable()).into();
    if remote.end(&claim, &mut ending, engine.monitor.store_timeout).await.is_err() {
        remote.end_in_background(claim, ending, || {});
    }
}

/// A transaction without a key of its own, as one step of work that has a lease.
pub trait StepTransaction: Ticket {
    /// Commits with an entry of `claim`'s journal. Returns false, and rolls back, if the store refuses the entry.
    fn commit_step(self, claim: &Claim, number: u32, entry: &[u8]) -> impl Future<Output = Result<bool, Error>> + Send;
}

impl<S: TransactionStore> StepTransaction for Transaction<S> {
    async fn commit_step(self, claim: &Claim, number: u32, entry: &[u8]) -> Result<bool, Error> {
        let Self { mut open, interrupt_guard, .. } = self;
        let commit = Box::pin(open.commit_step(claim, number, entry));
        let committed = interrupt_guard.engine.monitor.call("commit", commit).await;
        match Box::pin(open.end()).await {
            Ended::Whole => committed.map_err(Error::Commit),
            Ended::Early => Err(Error::OutcomeUnknown),
        }
    }
}
