//! A transaction that is lent to the work: committing it, and ending it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::background;
use crate::error::{StoreError, StoreResult};
use crate::format::{RecordId, record};
use crate::store::Write;
use crate::store::sql::TableStore;
use crate::store::sql::dialect::{CompleteCall, Dialect, Values, keep_work_and, undo_work};
use crate::store::sql::driver::{Connection, Driver, first_integer};
use crate::store::sql::error::{ErrorKind, SqlResult, failure};
use crate::store::sql::session::{ConnectionState, Session};
use crate::store::transaction::{Completion, Ended, OpenTransaction};

#[allow(missing_debug_implementations)]
pub struct SqlTransaction<D: Driver> {
    /// Shared with the work while it runs.
    pub(super) session: Arc<Mutex<Session<D>>>,
    pub(super) id: Option<RecordId>,
    pub(super) timeout: Duration,
    /// Set if the transaction has a key, and a function writes its record.
    pub(super) complete_call: Option<Arc<CompleteCall>>,
    pub(super) may_have_row: bool,
    /// `None` once the transaction has ended.
    pub(super) locks: Option<LocalLocks<D>>,
}

/// What a transaction holds within this process.
pub(super) struct LocalLocks<D: Driver> {
    pub(super) store: TableStore<D>,
    pub(super) running: Option<RecordId>,
    pub(super) _writer: Option<OwnedMutexGuard<()>>,
    pub(super) _guard: Option<Box<dyn Send + Sync>>,
}

impl<D: Driver> Drop for LocalLocks<D> {
    fn drop(&mut self) {
        self.running.inspect(|id| _ = self.store.local.running.lock().remove(id));
    }
}

impl<D: Driver> SqlTransaction<D> {
    /// Whether the function that writes the record needs no statement before it. It fails as the savepoint's release
    /// would, if the transaction has ended or been aborted.
    pub(super) fn function_checks_all(&self) -> bool {
        self.function_restores_settings() && D::Connection::COUNTS_NESTED_TRANSACTIONS
    }

    fn function_restores_settings(&self) -> bool {
        self.complete_call.as_ref().is_some_and(|call| call.works_for_any_role)
    }
}

impl<D: Driver> OpenTransaction for SqlTransaction<D> {
    type Connection = OwnedMutexGuard<Session<D>>;

    fn lend_connection(&self) -> impl Future<Output = Self::Connection> + Send {
        self.session.clone().lock_owned()
    }

    fn keep_until_ended(&mut self, guard: Box<dyn Send + Sync>) {
        if let Some(locks) = &mut self.locks {
            locks._guard = Some(guard);
        }
    }

    async fn commit(&mut self, key: Option<Completion>, keep_writes: bool) -> StoreResult<()> {
        let session = &mut *self.session.lock().await;
        let sql = match key {
            // Rolling back to the savepoint also undoes any change of role or search path.
            _ if !keep_writes => undo_work(),
            Some(_) if self.function_checks_all() => String::new(),
            Some(_) if !self.function_restores_settings() => keep_work_and([D::Dialect::USE_STORE_SETTINGS]),
            _ => keep_work_and([]),
        };
        let changed_settings = end_work(session, sql).await?;
        if let Some((id, Completion { row, mut record, replaces })) = self.id.zip(key) {
            if !session.fits(&record).await? {
                record = record::not_replayable().into();
            }
            let owner = replaces.as_ref().map(|owner| &owner.as_bytes()[..]);
            let number = self.may_have_row.into();
            let values = Values { owner, record: Some(&record), number, ..Values::id(&id).with_row(&row) };
            let written = write_record(session, self.complete_call.as_deref(), values).await;
            if !written.inspect_err(|error| session.statements.doubt_schema_after(error)).map_err(failure)? {
                return Err(StoreError::new("another attempt recorded this key first"));
            }
        }
        commit(session, changed_settings).await
    }

    async fn commit_step(&mut self, append: &Write, lease: Duration) -> StoreResult<bool> {
        let session = &mut *self.session.lock().await;
        let changed_settings =
            end_work(session, keep_work_and([&D::Dialect::end_if_idle(lease), D::Dialect::USE_STORE_SETTINGS])).await?;
        // Unlike an append outside a transaction, this fails even if the existing journal entry is equal. An earlier
        // try of the step has committed its writes, so these must not commit too.
        if !session.insert(&session.statements.clone().append_in_work, Values::of(append)).await.map_err(failure)? {
            return Ok(false);
        }
        commit(session, changed_settings).await.map(|()| true)
    }

    /// Waits for the rollback, so that a prompt retry finds the key free.
    async fn end(mut self) -> Ended {
        let is_usable = self.session.lock().await.state == ConnectionState::Ready;
        let rollback = roll_back_and_reset(&self.session, self.id);
        if is_usable && matches!(tokio::time::timeout(self.timeout, rollback).await, Ok(Ok(()))) {
            self.locks = None;
        }
        if self.session.lock().await.connection().lost_its_transaction() { Ended::Early } else { Ended::Whole }
    }
}

/// Returns whether it wrote. The primary key stops a second record even if the lock has failed to.
async fn write_record<D: Driver>(
    session: &mut Session<D>,
    call: Option<&CompleteCall>,
    values: Values<'_>,
) -> SqlResult<bool> {
    let Some(call) = call else {
        // Twice, because a sweep can delete an expired row between the insert and the overwrite.
        return Ok(session.insert_or_overwrite(values).await? || session.insert_or_overwrite(values).await?);
    };
    match session.run(&call.statement, values).await {
        Err(error) if error.kind == ErrorKind::Duplicate => Ok(false),
        reply => Ok(first_integer(&reply?.rows)? == Some(1)),
    }
}

/// Takes the transaction back from the work, and sends `sql`. Returns whether that gave a row, as
/// `Dialect::USE_STORE_SETTINGS` does if the work had changed its role or search path.
async fn end_work<D: Driver>(session: &mut Session<D>, sql: String) -> StoreResult<bool> {
    if D::Dialect::IS_EMBEDDED {
        // Waits for the connection's thread, which may still have to roll back a nested transaction.
        session.connection().ping().await.map_err(failure)?;
    }
    if session.connection().transaction_depth() != 1 {
        session.state = ConnectionState::Broken;
        return Err(StoreError::new("the work left a nested transaction open, or ended its own"));
    }
    Ok(!session.fetch_text(sql).await.map_err(failure)?.is_empty())
}

async fn commit<D: Driver>(session: &mut Session<D>, changed_settings: bool) -> StoreResult<()> {
    if changed_settings {
        session.fetch_text(D::Dialect::USE_WORK_SETTINGS).await.map_err(failure)?;
    }
    session.connection().block_commits(false).await.map_err(failure)?;
    session.commit().await.map_err(failure)
}

async fn roll_back_and_reset<D: Driver>(session: &Mutex<Session<D>>, id: Option<RecordId>) -> SqlResult<()> {
    let session = &mut *session.lock().await;
    session.roll_back().await?;
    session.connection().block_commits(false).await?;
    session.fetch_text(D::Dialect::reset(&session.statements.table, id.as_ref())).await?;
    session.in_transaction = false;
    Ok(())
}

impl<D: Driver> Drop for SqlTransaction<D> {
    fn drop(&mut self) {
        let Some(locks) = self.locks.take() else { return };
        let Ok(runtime) = background::runtime() else { return };
        let session = self.session.clone();
        let id = self.id;
        runtime.spawn(async move {
            // A connection to a server may be midway through a statement. Dropping the session closes it, and the
            // server rolls back. Closing a SQLite connection could lose an in-memory database, so it is rolled back
            // here.
            if D::Dialect::IS_EMBEDDED {
                // After a cancelled commit, sqlx ignores the next queued rollback. This call uses that up, so that the
                // next user's rollback is not the one ignored.
                session.lock().await.connection().start_rollback();
                let _ = roll_back_and_reset(&session, id).await;
            }
            drop((session, locks));
        });
    }
}
