//! An open database transaction. However it is dropped, it is rolled back.

use std::sync::Arc;

use sqlx::{Connection, Database};
use sqlx_core::transaction::TransactionManager;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::RecordId;
use crate::engine::{CallSettings, Engine, background_runtime};
use crate::format::record;
use crate::store::sql::dialect::{Begun, Dialect, SAVEPOINT, trusted};
use crate::store::sql::session::{Session, failure};
use crate::store::{Claim, Owner, SqlStore, StoreError};

type Manager<DB> = <DB as Database>::TransactionManager;

pub(super) struct Open<DB: Dialect> {
    /// Shared with the work while it runs.
    pub(super) session: Arc<Mutex<Session<DB>>>,
    engine: Arc<Engine>,
    runtime: Handle,
    id: Option<RecordId>,
    /// `None` once the transaction has ended.
    hold: Option<Hold<DB>>,
}

/// What a transaction holds within this process.
struct Hold<DB: Dialect> {
    store: SqlStore<DB>,
    engine: Arc<Engine>,
    running: Option<RecordId>,
    _turn: Option<OwnedMutexGuard<()>>,
}

impl<DB: Dialect> Drop for Hold<DB> {
    fn drop(&mut self) {
        if let Some(id) = &self.running {
            self.store.local.running.lock().remove(id);
            self.engine.waiters.wake(id);
        }
    }
}

impl<DB: Dialect> Open<DB> {
    pub(super) async fn begin(
        engine: &Arc<Engine>,
        store: &SqlStore<DB>,
        id: Option<RecordId>,
        call_settings: &CallSettings,
    ) -> Result<(Self, Begun), StoreError> {
        let turn = if DB::EMBEDDED { Some(store.local.writer.clone().lock_owned().await) } else { None };
        let open = Self {
            runtime: background_runtime().map_err(StoreError::new)?,
            session: Arc::new(Mutex::new(store.session().await?)),
            engine: engine.clone(),
            id,
            hold: Some(Hold { store: store.clone(), engine: engine.clone(), running: None, _turn: turn }),
        };
        let begun = open.session.lock().await.begin(id.as_ref(), call_settings.isolation, call_settings.lease).await?;
        Ok((open, begun))
    }

    /// Notes that the key's work runs here, until the transaction ends.
    pub(super) fn mark_running(&mut self) {
        if let Some(hold) = &mut self.hold {
            hold.store.local.running.lock().extend(self.id);
            hold.running = self.id;
        }
    }

    /// Commits the record, if there is a key, with or without the work's writes.
    pub(super) async fn commit(
        mut self,
        key: Option<(Claim, Option<Owner>)>,
        record: Vec<u8>,
        keep_writes: bool,
    ) -> Result<(), StoreError> {
        let monitor = &self.engine.monitor;
        let mut session = self.session.lock().await;
        if let Err(error) = monitor.call("commit", commit(&mut session, key, record, keep_writes)).await {
            // After anything but a refusal, the connection's state is unknown.
            let refused = matches!(
                std::error::Error::source(&error).and_then(|cause| cause.downcast_ref()),
                Some(sqlx::Error::Database(_))
            );
            drop(session);
            if refused {
                self.roll_back().await;
            }
            return Err(error);
        }
        // The commit stands. If this fails, the connection is closed instead.
        let _ = tokio::time::timeout(monitor.store_timeout, session.reset(self.id.as_ref())).await;
        self.hold = None;
        Ok(())
    }

    /// Waits for the rollback, so that a prompt retry finds the key free.
    pub(super) async fn roll_back(mut self) {
        let rollback = roll_back(&self.session, self.id);
        if let Ok(Ok(())) = tokio::time::timeout(self.engine.monitor.store_timeout, rollback).await {
            self.hold = None;
        }
    }
}

async fn commit<DB: Dialect>(
    session: &mut Session<DB>,
    key: Option<(Claim, Option<Owner>)>,
    mut record: Vec<u8>,
    keep_writes: bool,
) -> Result<(), StoreError> {
    if DB::EMBEDDED {
        // A dropped nested transaction counts until the connection's thread has got to its rollback.
        session.connection.ping().await.map_err(failure)?;
    }
    if Manager::<DB>::get_transaction_depth(&session.connection) != 1 {
        return Err(StoreError::new("the work left a nested transaction open, or ended its own"));
    }
    // Either fails if the transaction has ended. `RELEASE` also fails in one that PostgreSQL has
    // aborted, where `COMMIT` would roll back and report success.
    let verb = if keep_writes { "RELEASE" } else { "ROLLBACK TO" };
    let settings = if key.is_some() { DB::USE_STORE_SETTINGS } else { "" };
    let end_work = trusted(format!("{verb} {SAVEPOINT}; {settings}"));
    let changed_settings = !DB::fetch(&mut session.connection, end_work, &[]).await.map_err(failure)?.is_empty();
    if let Some((claim, dead_owner)) = key {
        if !session.fits(&record).await? {
            record = record::not_replayable();
        }
        // The primary key is the last guard. The second try is for an expired row swept midway.
        let (claim, record) = (claim.lapsed(), Some(&record[..]));
        if !(session.put(&claim, record, dead_owner).await? || session.put(&claim, record, dead_owner).await?) {
            return Err(StoreError::new("another attempt recorded this key first"));
        }
    }
    if changed_settings {
        DB::execute(&mut session.connection, trusted(DB::USE_WORK_SETTINGS.into()), &[]).await.map_err(failure)?;
    }
    DB::allow_commit(&mut session.connection).await.map_err(failure)?;
    Manager::<DB>::commit(&mut session.connection).await.map_err(failure)
}

async fn roll_back<DB: Dialect>(session: &Mutex<Session<DB>>, id: Option<RecordId>) -> Result<(), StoreError> {
    let mut session = session.lock().await;
    loop {
        Manager::<DB>::rollback(&mut session.connection).await.map_err(failure)?;
        if Manager::<DB>::get_transaction_depth(&session.connection) == 0 {
            return session.reset(id.as_ref()).await;
        }
    }
}

impl<DB: Dialect> Drop for Open<DB> {
    fn drop(&mut self) {
        let Some(hold) = self.hold.take() else { return };
        let (session, id) = (self.session.clone(), self.id);
        let task = async move {
            // A server's connection may be midway through a statement, so dropping it closes it.
            if DB::EMBEDDED {
                // After a cancelled commit, sqlx expects this call, and would ignore the next user's.
                Manager::<DB>::start_rollback(&mut session.lock().await.connection);
                let _ = roll_back(&session, id).await;
            }
            drop((session, hold));
        };
        self.engine.tasks.spawn_on(task, &self.runtime);
    }
}
