//! The work's writes and its record in one database transaction.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore};

use super::TableStore;
use super::dialect::{Dialect, TableKind, Values, keep_work_and, undo_work};
use super::driver::{Connection, Driver, QueryOutput, ResultRow, ResultRowOf, Source};
use super::error::{SqlResult, failure};
use super::reads::{FOUND_COLUMNS, decode_found};
use super::session::{ConnectionState, Session};
use crate::background;
use crate::error::{StoreError, StoreResult};
use crate::format::{RecordId, record};
use crate::store::transaction::{BeginOptions, Begun, Completion, Ended, OpenTransaction, TransactionStore};
use crate::store::{Found, Store, Write};

/// How long a keyed transaction waits for a connection before it looks for a record on another.
const POOL_WAIT: Duration = Duration::from_millis(100);
/// One id in this many runs the full lookup even if its key is new, because that lookup reports the table's size.
const FULL_LOOKUP_EVERY: u8 = 64;

#[allow(missing_debug_implementations)]
pub struct SqlTransaction<D: Driver> {
    /// Shared with the work while it runs.
    session: Arc<Mutex<Session<D>>>,
    id: Option<RecordId>,
    timeout: Duration,
    /// The role and search path that the transaction began with, if the driver can read them.
    settings: Option<Vec<String>>,
    /// `None` once the transaction has ended.
    locks: Option<LocalLocks<D>>,
}

/// What a transaction holds within this process.
struct LocalLocks<D: Driver> {
    store: TableStore<D>,
    running: Option<RecordId>,
    _writer: Option<OwnedMutexGuard<()>>,
    _guard: Option<Box<dyn Send + Sync>>,
}

impl<D: Driver> Drop for LocalLocks<D> {
    fn drop(&mut self) {
        self.running.inspect(|id| _ = self.store.local.running.lock().remove(id));
    }
}

impl<D: Driver> TransactionStore for TableStore<D> {
    const NAME: &'static str = D::NAME;
    type Open = SqlTransaction<D>;

    // This is no `async fn`, so that the signature states `Send`. A user's crate would otherwise have to prove `Send`
    // through the driver's futures, which can exceed the compiler's recursion limit.
    fn begin(
        &self,
        id: Option<RecordId>,
        options: BeginOptions,
    ) -> impl Future<Output = StoreResult<Begun<Self::Open>>> + Send {
        self.begin_or_replay(id, options)
    }

    fn unattended_connections(&self) -> &Arc<Semaphore> {
        &self.local.unattended_connections
    }
}

impl<D: Driver> TableStore<D> {
    async fn begin_or_replay(
        &self,
        id: Option<RecordId>,
        options: BeginOptions,
    ) -> StoreResult<Begun<SqlTransaction<D>>> {
        if id.is_some_and(|id| self.local.running.lock().contains(&id)) {
            return Ok((None, None));
        }
        let open = pin!(async {
            match self.open(id, options, D::Dialect::BEGIN_CHECKS_CONNECTION).await {
                // The connection may have been dead, or inside a transaction. Try again on one that is checked first.
                Err(_) if D::Dialect::BEGIN_CHECKS_CONNECTION => Box::pin(self.open(id, options, false)).await,
                opened => opened,
            }
        });
        // A replay should not wait for SQLite's write lock, nor for a pool that slow work has filled. So the key is
        // also read on one of the store's own connections: at once on SQLite, and after a short wait elsewhere.
        let first = if D::Dialect::IS_EMBEDDED {
            Either::Right((self.finished_or_running(id).await, open))
        } else {
            // `open` is still polled during the read. Behind a pooler it may hold the server connection that the read
            // is waiting for.
            let wait = tokio::time::sleep(POOL_WAIT.min(options.timeout / 4));
            match select(open, pin!(wait.then(|()| self.finished_or_running(id)))).await {
                Either::Left((opened, _)) => Either::Left(opened),
                Either::Right(read) => Either::Right(read),
            }
        };
        let (mut transaction, is_locked, mut found) = match first {
            Either::Left(opened) => opened?,
            Either::Right((Ok(None), open)) => open.await?,
            Either::Right((found, _)) => return Ok((found?, None)),
        };
        found.iter_mut().for_each(|found| self.apply_heartbeat(found));
        if !is_locked || found.as_ref().is_some_and(|found| found.record.is_some()) {
            transaction.end().await;
            return Ok((found, None));
        }
        self.local.running.lock().extend(id);
        transaction.locks.iter_mut().for_each(|locks| locks.running = id);
        Ok((found, Some(transaction)))
    }

    async fn finished_or_running(&self, id: Option<RecordId>) -> StoreResult<Option<Found>> {
        let Some(id) = id else { return Ok(None) };
        Ok(self.read(&id).await?.map(|stored| stored.found).filter(|found| found.record.is_some() || !found.is_due()))
    }

    /// Takes a connection and begins a transaction. Also returns whether it got the key's lock, and the stored key if
    /// there is one.
    async fn open(
        &self,
        id: Option<RecordId>,
        options: BeginOptions,
        skips_connection_check: bool,
    ) -> StoreResult<(SqlTransaction<D>, bool, Option<Found>)> {
        let _writer = if D::Dialect::IS_EMBEDDED { Some(self.local.writer.clone().lock_owned().await) } else { None };
        let locks = Some(LocalLocks { store: self.clone(), running: None, _writer, _guard: None });
        if !self.statements.has_schema.load(Relaxed) {
            self.application_session().await?.require_schema().await?;
        }
        let session = if skips_connection_check {
            Session::open(&self.local.driver, Source::Work, &self.statements).await
        } else {
            self.application_session().await
        };
        let session = Arc::new(Mutex::new(session?));
        let mut transaction = SqlTransaction { session, id, timeout: options.timeout, settings: None, locks };
        let begin = async move {
            let (is_locked, found) = lock_and_look_up(
                &mut *transaction.session.lock().await,
                id.as_ref(),
                &options,
                &mut transaction.settings,
            )
            .await?;
            Ok((transaction, is_locked, found))
        };
        let abandoned = async |begun: StoreResult<(SqlTransaction<D>, _, _)>| {
            if let Ok((transaction, ..)) = begun {
                transaction.end().await;
            }
        };
        background::finish_anyway(options.lease, begin, abandoned).await
    }
}

/// Sends the dialect's [`BeginMessages`](super::dialect::BeginMessages). Returns whether the transaction got the key's
/// lock, and the stored key if there is one.
async fn lock_and_look_up<D: Driver>(
    session: &mut Session<D>,
    id: Option<&RecordId>,
    options: &BeginOptions,
    settings: &mut Option<Vec<String>>,
) -> StoreResult<(bool, Option<Found>)> {
    let statements = session.statements.clone();
    let key = id.map(|id| (id, || statements.lookup.inlined::<D::Dialect>(Values::id(id))));
    let messages = D::Dialect::begin(&session.statements.table, key, options, D::LIBRARY_SENDS_BEGIN);
    let is_key_row = |row: &&ResultRowOf<D>| row.width() == FOUND_COLUMNS;
    let find_key =
        |rows: &[ResultRowOf<D>]| rows.iter().find(is_key_row).map(decode_found).transpose().map_err(failure);

    session.in_transaction = true;
    let mut rows = session.fetch_text(messages.before).await.map_err(failure)?;
    if let Some(found @ Found { record: Some(_), .. }) = find_key(&rows)? {
        return Ok((false, Some(found)));
    }
    if messages.selects_after_lock
        && let Some(after_lock) = &statements.after_lock
        && let Some(id) = id
    {
        let values = Values { due_in: options.lease, ..Values::id(id) };
        let only_row = |mut reply: QueryOutput<ResultRowOf<D>>| {
            reply.rows.pop().ok_or_else(|| StoreError::new("a lookup gave no row"))
        };
        let row = only_row(
            session.begin_work_and_run(&messages.begin, &after_lock.is_new_key, values).await.map_err(failure)?,
        )?;
        *settings = [1, 2].into_iter().map(|column| row.setting(column)).collect();
        if row.integer(0).map_err(failure)? == Some(1) && id.as_bytes()[0] % FULL_LOOKUP_EVERY != 0 {
            return Ok((true, None));
        }
        let row = only_row(session.run(&after_lock.full_lookup, values).await.map_err(failure)?)?;
        let [due_in, is_locked, size] =
            [2, FOUND_COLUMNS, FOUND_COLUMNS + 1].map(|column| row.integer(column).map_err(failure));
        statements.note_table_size(TableKind::Records, size?.unwrap_or_default());
        return Ok((is_locked? == Some(1), due_in?.map(|_| decode_found(&row)).transpose().map_err(failure)?));
    }
    session.begin_work(&messages.begin).await.map_err(failure)?;
    // Some errors make SQLite end the whole transaction. The work's later writes must not commit by themselves.
    session.connection().block_commits(true).await.map_err(failure)?;
    match session.fetch_text(messages.after).await {
        // A serialization failure: another attempt has recorded the key since the snapshot. No check's row arrives, so
        // the key counts as not locked.
        Err(error) if error.is_conflict() => {}
        after => rows.extend(after.map_err(failure)?),
    }
    let passed = rows.iter().filter(|row| !is_key_row(row) && matches!(row.integer(0), Ok(Some(1)))).count();
    find_key(&rows).map(|found| (passed == messages.checks, found))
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
        let changed_settings = match keep_writes {
            true => keep_work(session, key.is_some(), self.settings.as_deref(), "").await?,
            // Rolling back to the savepoint also undoes any change of role or search path.
            false => end_work(session, undo_work()).await.map(|_| false)?,
        };
        if let Some((id, Completion { row, mut record, replaces })) = self.id.zip(key) {
            if !session.fits(&record).await? {
                record = record::not_replayable().into();
            }
            let owner = replaces.as_ref().map(|owner| &owner.as_bytes()[..]);
            let values = Values { owner, record: Some(&record), ..Values::id(&id).with_row(&row) };
            // The primary key stops a second record even if the lock has failed to. The write is tried twice, because a
            // sweep can delete an expired row between the insert and the overwrite.
            if !(session.insert_or_overwrite(values).await.map_err(failure)?
                || session.insert_or_overwrite(values).await.map_err(failure)?)
            {
                return Err(StoreError::new("another attempt recorded this key first"));
            }
        }
        commit(session, changed_settings).await
    }

    async fn commit_step(&mut self, append: &Write, lease: Duration) -> StoreResult<bool> {
        let session = &mut *self.session.lock().await;
        let changed_settings = keep_work(session, true, None, &D::Dialect::end_if_idle(lease)).await?;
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

/// Keeps the work's writes, and sends `also_send`. If the store is about to write a row of its own, this restores the
/// role and search path that the transaction began with. Returns whether the work had changed them.
async fn keep_work<D: Driver>(
    session: &mut Session<D>,
    writes_own_row: bool,
    settings: Option<&[String]>,
    also_send: &str,
) -> StoreResult<bool> {
    let release = |check| keep_work_and([also_send, check]);
    let changes = match settings {
        _ if !writes_own_row => end_work(session, release("")).await?,
        None => end_work(session, release(D::Dialect::USE_STORE_SETTINGS)).await?,
        Some(settings) => {
            let shown = end_work(session, release(D::Dialect::SHOW_SETTINGS)).await?;
            if shown.iter().filter_map(|row| row.setting(0)).collect::<Vec<_>>() == settings {
                return Ok(false);
            }
            session.fetch_text(D::Dialect::USE_STORE_SETTINGS).await.map_err(failure)?
        }
    };
    Ok(!changes.is_empty())
}

/// Takes the transaction back from the work, and sends `sql`.
async fn end_work<D: Driver>(session: &mut Session<D>, sql: String) -> StoreResult<Vec<ResultRowOf<D>>> {
    if D::Dialect::IS_EMBEDDED {
        // Waits for the connection's thread, which may still have to roll back a nested transaction.
        session.connection().ping().await.map_err(failure)?;
    }
    if session.connection().transaction_depth() != 1 {
        session.state = ConnectionState::Broken;
        return Err(StoreError::new("the work left a nested transaction open, or ended its own"));
    }
    session.fetch_text(sql).await.map_err(failure)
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
