//! The ticket of work that runs in a transaction.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::TransactionConnection;
use super::open::Open;
use crate::engine::{Admission, CallSettings, ClaimRequest, Engine, Lease, Ticket, WorkResult};
use crate::observe::Incident;
use crate::store::sql::dialect::Dialect;
use crate::store::sql::session::Session;
use crate::store::{Claim, ClaimOutcome, Owner, SqlStore, State, Store, StoreError};
use crate::{ConfigError, Error, RecordId};

pub struct Transaction<DB: Dialect> {
    open: Open<DB>,
    /// The claim, and the owner of a lapsed lease that it replaces.
    key: Option<(Claim, Option<Owner>)>,
    watch: InterruptGuard,
}

/// Reports an interruption if it is dropped while it names a record.
struct InterruptGuard {
    engine: Arc<Engine>,
    unsettled: Option<RecordId>,
}

impl Drop for InterruptGuard {
    fn drop(&mut self) {
        if let Some(id) = self.unsettled {
            self.engine.monitor.incident(Incident::Interrupted, id);
        }
    }
}

fn store_of<DB: Dialect>(engine: &Engine) -> Result<&SqlStore<DB>, ConfigError> {
    (&*engine.store as &dyn Any).downcast_ref().ok_or_else(|| {
        let problem = format!("lends a {0} connection, so its `Once` needs the {0} store of that database", DB::NAME);
        ConfigError::new("transaction", problem)
    })
}

impl<DB: Dialect> Transaction<DB> {
    fn new(engine: &Arc<Engine>, open: Open<DB>, key: Option<(Claim, Option<Owner>)>) -> Self {
        Self { open, key, watch: InterruptGuard { engine: engine.clone(), unsettled: key.map(|(claim, _)| claim.id) } }
    }

    /// The store's answer, and the ticket if the key was won.
    async fn open(
        engine: &Arc<Engine>,
        store: &SqlStore<DB>,
        claim: Claim,
        call_settings: &CallSettings,
    ) -> Result<(ClaimOutcome, Option<Self>), StoreError> {
        let is_won = |outcome: &ClaimOutcome| matches!(outcome, ClaimOutcome::Acquired | ClaimOutcome::TakenOver);
        if store.local.running.lock().contains(&claim.id) {
            return Ok((ClaimOutcome::InProgress, None));
        }
        // A replay need not wait for the one writer.
        if DB::EMBEDDED
            && let Some(outcome) = store.lookup(&claim.id).await?.map(|entry| claim.judge(entry))
            && !is_won(&outcome)
        {
            return Ok((outcome, None));
        }
        let (mut open, begun) = Open::begin(engine, store, Some(claim.id), call_settings).await?;
        let entry = store.entry(begun.row)?;
        let dead_owner = if let Some(State::Interrupted(owner)) = entry.as_ref().map(|entry| &entry.state) {
            Some(*owner)
        } else {
            None
        };
        let outcome = entry.map_or(ClaimOutcome::Acquired, |entry| claim.judge(entry));
        if is_won(&outcome) && begun.locked {
            open.mark_running();
            return Ok((outcome, Some(Self::new(engine, open, Some((claim, dead_owner))))));
        }
        open.roll_back().await;
        Ok((if is_won(&outcome) { ClaimOutcome::InProgress } else { outcome }, None))
    }
}

impl<DB: Dialect> Ticket for Transaction<DB> {
    type Connection = OwnedMutexGuard<Session<DB>>;
    const ATOMIC: bool = true;

    async fn claim(engine: &Arc<Engine>, claim_request: &ClaimRequest) -> Result<Admission<Self>, Error> {
        let open = Box::pin(Self::open(
            engine,
            store_of(engine)?,
            claim_request.claim(Owner::random()),
            &claim_request.call_settings,
        ));
        let (outcome, ticket) = engine.monitor.call("claim", open).await?;
        Admission::of(outcome, engine, claim_request.id, || ticket)
    }

    async fn keyless(engine: &Arc<Engine>, call_settings: &CallSettings) -> Result<Self, Error> {
        let begin = Box::pin(Open::begin(engine, store_of(engine)?, None, call_settings));
        let (open, _) = engine.monitor.call("begin", begin).await?;
        Ok(Self::new(engine, open, None))
    }

    fn fail_open() -> Option<Self> {
        None
    }

    fn lend_connection(&self) -> impl Future<Output = Self::Connection> + Send {
        self.open.session.clone().lock_owned()
    }

    fn work_done(&mut self) {}

    fn into_lease(self) -> Result<Lease, Self> {
        Err(self)
    }

    async fn settle(self, work_result: WorkResult) -> Result<(), Error> {
        let Self { open, key, mut watch } = self;
        let id = watch.unsettled.take();
        let (record, keep_writes) = match work_result {
            WorkResult::Succeeded(record) => (record, true),
            WorkResult::Declined(record) => (record, false),
            WorkResult::Failed => {
                Box::pin(open.roll_back()).await;
                return Ok(());
            }
        };
        let committed = Box::pin(open.commit(key, record, keep_writes)).await;
        if let (Err(_), Some(id)) = (&committed, id) {
            watch.engine.monitor.incident(Incident::CompletionFailed, id);
        }
        committed.map_err(Error::Commit)
    }
}

impl<DB: Dialect> fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}

macro_rules! lend_connection {
    ($feature:literal, $connection:ty, $database:ty) => {
        #[cfg(feature = $feature)]
        #[diagnostic::do_not_recommend]
        impl TransactionConnection for $connection {
            type Ticket = Transaction<$database>;

            fn borrow(connection: &mut OwnedMutexGuard<Session<$database>>) -> &mut Self {
                &mut connection.connection
            }
        }
    };
}

lend_connection!("postgres", sqlx::PgConnection, sqlx::Postgres);
lend_connection!("sqlite", sqlx::SqliteConnection, sqlx::Sqlite);
lend_connection!("mysql", sqlx::MySqlConnection, sqlx::MySql);
