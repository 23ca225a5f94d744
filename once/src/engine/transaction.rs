//! The ticket of work whose writes commit together with its record.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::attempt::{ActiveAttempt, detached_limit};
use super::core::Engine;
use super::key::Claim;
use super::request::WorkName;
use super::run::{Mode, Run, Task};
use super::settings::CallSettings;
use super::ticket::{Bid, BidResult, Ticket, WorkResult};
use crate::error::{ConfigError, Error};
use crate::format::RecordId;
use crate::observe::Incident;
use crate::store::transaction::{BeginOptions, Begun, Completion, Ended, OpenTransaction, TransactionStore};
use crate::store::{Found, Owner, Write, within};

/// An open transaction on the store `S`.
pub struct Transaction<S: TransactionStore> {
    open: S::Open,
    attempt: Arc<ActiveAttempt>,
    /// `None` for a step, and for work without a key.
    key: Option<Box<LockedKey>>,
}

/// A key that the transaction has locked. Its row is written only with its record.
struct LockedKey {
    engine: Arc<Engine>,
    id: RecordId,
    claim: Claim,
    /// The owner of the unfinished key that the record replaces.
    replaces: Option<Owner>,
    is_settled: bool,
}

impl Drop for LockedKey {
    fn drop(&mut self) {
        if !self.is_settled {
            self.engine.monitor.incident(Incident::Interrupted, self.id);
        }
    }
}

/// Dropped once the transaction has ended. Until then the key is locked, and `drain` waits.
struct WakeOnDrop {
    engine: Arc<Engine>,
    id: Option<RecordId>,
    _drain_token: TaskTrackerToken,
    _pool_share: Option<OwnedSemaphorePermit>,
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.id.inspect(|id| self.engine.waiters.wake(id));
    }
}

impl<S: TransactionStore> Transaction<S> {
    /// Unattended work takes at most its share of the pool, and waits for that share and for the pool itself. It gives
    /// up before its `detached_limit` would cancel it, which would count as an attempt.
    async fn begin(
        engine: &Arc<Engine>,
        id: Option<RecordId>,
        settings: &CallSettings,
        is_unattended: bool,
        may_undo_work: bool,
    ) -> Result<Begun<S::Open>, Error> {
        let store: &S = engine.capabilities.transactions().ok_or_else(|| {
            let problem =
                format!("lends a {0} connection, so its `Once` needs the {0} store of that database", S::NAME);
            ConfigError::new("transaction", problem)
        })?;
        let timeout = engine.monitor.store_timeout;
        let options = BeginOptions { isolation: settings.isolation, lease: settings.lease, timeout, may_undo_work };
        let mut deadline = timeout;
        let mut _pool_share = None;
        if is_unattended {
            deadline = timeout.max(detached_limit::time_left().unwrap_or(settings.detached_limit) / 2);
        }
        let begin = async {
            if is_unattended {
                _pool_share = store.unattended_connections().clone().acquire_owned().await.ok();
            }
            store.begin(id, options).await
        };
        let name = if id.is_some() { "claim" } else { "begin" };
        let (found, mut open) = engine.monitor.timed(name, within(deadline, Box::pin(begin))).await?;
        if is_unattended {
            detached_limit::note_progress();
        }
        if let Some(open) = &mut open {
            let _drain_token = engine.tasks.token();
            open.keep_until_ended(Box::new(WakeOnDrop { engine: engine.clone(), id, _drain_token, _pool_share }));
        }
        Ok((found, open))
    }
}

impl<S: TransactionStore> Ticket for Transaction<S> {
    type Connection = <S::Open as OpenTransaction>::Connection;

    const MODE: Mode = Mode::Transaction;

    async fn bid(bid: &Bid<'_>) -> Result<BidResult<Self>, Error> {
        let Bid { engine, request, id, .. } = *bid;
        let abandoned = bid.abandoned.as_ref().map(|abandoned| &abandoned.key.found.row);
        let replaces = abandoned.map(|row| row.owner);
        let (found, open) =
            Self::begin(engine, Some(id), &request.settings, request.origin.is_unattended, request.may_store_error)
                .await?;
        let is_as_judged =
            |found: &Found| found.record.is_none() && Some(found.row.owner) == replaces && found.is_due();
        if let Some(found) = found.filter(|found| !is_as_judged(found)) {
            // Judging the key may need another connection.
            if let Some(open) = open {
                open.end().await;
            }
            return Ok(BidResult::Lost(Some(found)));
        }
        let open = open.ok_or(Error::InProgress)?;
        let fingerprint = abandoned.map_or(request.fingerprint, |row| row.fingerprint);
        let claim = Claim::first(fingerprint, Owner::random(), &request.settings);
        let key = LockedKey { engine: engine.clone(), id, claim, replaces, is_settled: false };
        let attempt = ActiveAttempt::unclaimed(engine, Some((id, fingerprint)), Self::MODE, request.origin);
        Ok(BidResult::Won(Self { open, attempt, key: Some(Box::new(key)) }))
    }

    async fn unclaimed(attempt: Arc<ActiveAttempt>, settings: &CallSettings) -> Result<Self, Error> {
        let is_unattended = attempt.lock_run().is_unattended();
        let (_, open) = Self::begin(&attempt.engine, None, settings, is_unattended, true).await?;
        Ok(Self { open: open.ok_or(Error::InProgress)?, attempt, key: None })
    }

    fn connection_without_ticket() -> Option<Self::Connection> {
        None
    }

    fn attempt(&self) -> &Arc<ActiveAttempt> {
        &self.attempt
    }

    fn has_key(&self) -> bool {
        self.key.is_some()
    }

    fn lend_connection(&self) -> impl Future<Output = Self::Connection> + Send {
        self.open.lend_connection()
    }

    async fn settle(self, result: WorkResult) -> Result<(), Error> {
        let Self { mut open, attempt, mut key } = self;
        let monitor = &attempt.engine.monitor;
        key.iter_mut().for_each(|key| key.is_settled = true);
        let keep_writes = matches!(result, WorkResult::Succeeded(_));
        let mut committed = Ok(());
        if let WorkResult::Succeeded(record) | WorkResult::Declined(record) = result {
            let completion = key.as_ref().map(|key| Completion {
                row: key.claim.completed_row(),
                record: attempt.seal_record(record),
                replaces: key.replaces,
            });
            committed = monitor.call("commit", Box::pin(open.commit(completion, keep_writes))).await;
        }
        if Box::pin(open.end()).await == Ended::Early {
            if let Some(key) = key {
                Box::pin(refuse_retries(&key)).await;
            }
            return Err(Error::OutcomeUnknown);
        }
        if let (Err(_), Some(key)) = (&committed, key) {
            monitor.incident(Incident::CompletionFailed, key.id);
        }
        committed.map_err(Error::Commit)
    }
}

/// Some of the work's writes may have committed, so it must not run again.
async fn refuse_retries(LockedKey { engine, id, claim, .. }: &LockedKey) {
    tracing::error!(%id, "a transaction ended while its work went on; check which of its writes were made");
    let attempt = ActiveAttempt::leased(engine, *id, WorkName::Function(""), Run::refusing_retries(*claim));
    if attempt.perform(Task::end()).await.is_err() {
        engine.transport.run_in_background(attempt.end_with_retries());
    }
}

/// A transaction without a key of its own, as one step of work that has a lease.
pub trait StepTransaction: Ticket {
    /// Commits together with `append`. Returns false, and rolls back, if the store refuses that.
    fn commit_step(self, append: &Write, lease: Duration) -> impl Future<Output = Result<bool, Error>> + Send;
}

impl<S: TransactionStore> StepTransaction for Transaction<S> {
    async fn commit_step(self, append: &Write, lease: Duration) -> Result<bool, Error> {
        let Self { mut open, attempt, .. } = self;
        let committed = attempt.engine.monitor.call("commit", Box::pin(open.commit_step(append, lease))).await;
        match Box::pin(open.end()).await {
            Ended::Whole => committed.map_err(Error::Commit),
            Ended::Early => Err(Error::OutcomeUnknown),
        }
    }
}
