//! The work's writes and its record in one database transaction.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::TableStore;
use super::dialect::{Dialect, Table, Values};
use super::driver::{Connection, Driver, Row, RowOf, Source};
use super::error::{SqlResult, failure};
use super::session::{ConnectionState, Session, decode_entry};
use crate::format::record;
use crate::store::transaction::{BeginOptions, Begun, Ended, OpenTransaction, TransactionStore};
use crate::store::{Claim, ClaimOutcome, Entry, Owner, State, Store, StoreError, StoreResult};
use crate::{RecordId, background};

/// How long a keyed transaction waits for a connection before it looks for a record on another.
const POOL_WAIT: Duration = Duration::from_millis(100);

#[allow(missing_debug_implementations)]
pub struct SqlTransaction<D: Driver> {
    /// Shared with the work while it runs.
    session: Arc<Mutex<Session<D>>>,
    claim: Option<Claim>,
    /// The owner of the lapsed lease whose row the record replaces.
    dead_owner: Option<Owner>,
    timeout: Duration,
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

    async fn begin(&self, claim: Option<Claim>, options: BeginOptions) -> StoreResult<Begun<Self::Open>> {
        let (id, is_embedded) = (claim.map(|claim| claim.id), D::Dialect::IS_EMBEDDED);
        if id.is_some_and(|id| self.local.running.lock().contains(&id)) {
            return Ok((ClaimOutcome::InProgress, None));
        }
        // A replay need not wait for the one writer, nor for a pool that slow work has filled.
        let mut open = pin!(async {
            match self.open(claim, options, D::Dialect::BEGIN_CHECKS_CONNECTION).await {
                // The connection may have been dead, or inside a transaction. This time it is checked first.
                Err(_) if D::Dialect::BEGIN_CHECKS_CONNECTION => Box::pin(self.open(claim, options, false)).await,
                opened => opened,
            }
        });
        let mut opened = None;
        if !is_embedded {
            opened = tokio::time::timeout(POOL_WAIT.min(options.timeout / 4), &mut open).await.ok();
        }
        if let Some(claim) = claim.filter(|_| opened.is_none())
            && let Some(outcome) = self.lookup(&claim.id).await?.map(|entry| claim.judge(entry))
            && !outcome.is_won()
        {
            return Ok((outcome, None));
        }
        let (mut transaction, is_locked, entry) = match opened {
            Some(opened) => opened?,
            None => open.await?,
        };
        let entry = entry.map(|entry| self.with_heartbeat(entry));
        if let Some(State::Interrupted(owner) | State::Suspended(owner)) = entry.as_ref().map(|entry| &entry.state) {
            transaction.dead_owner = Some(*owner);
        }
        let outcome = claim.zip(entry).map_or(ClaimOutcome::Acquired, |(claim, entry)| claim.judge(entry));
        if !(outcome.is_won() && is_locked) {
            transaction.end().await;
            return Ok((if outcome.is_won() { ClaimOutcome::InProgress } else { outcome }, None));
        }
        self.local.running.lock().extend(id);
        transaction.locks.iter_mut().for_each(|locks| locks.running = id);
        Ok((outcome, Some(transaction)))
    }
}

impl<D: Driver> TableStore<D> {
    /// Takes a connection and begins. Also returns whether the key is locked, and its entry.
    async fn open(
        &self,
        claim: Option<Claim>,
        options: BeginOptions,
        unchecked: bool,
    ) -> StoreResult<(SqlTransaction<D>, bool, Option<Entry>)> {
        let _writer = if D::Dialect::IS_EMBEDDED { Some(self.local.writer.clone().lock_owned().await) } else { None };
        let locks = Some(LocalLocks { store: self.clone(), running: None, _writer, _guard: None });
        let session = if unchecked {
            Session::open(&self.local.driver, Source::Work, &self.statements).await
        } else {
            self.session().await
        };
        let session = Arc::new(Mutex::new(session?));
        let transaction = SqlTransaction { session, claim, dead_owner: None, timeout: options.timeout, locks };
        let begin = async move {
            let (is_locked, entry) =
                lock_and_look_up(&mut *transaction.session.lock().await, claim.as_ref(), &options).await?;
            Ok((transaction, is_locked, entry))
        };
        let abandoned = async |begun: StoreResult<(SqlTransaction<D>, _, _)>| {
            if let Ok((transaction, ..)) = begun {
                transaction.end().await;
            }
        };
        background::finish_anyway(options.lease, begin, abandoned).await
    }
}

/// Sends the dialect's [`Begin`](super::dialect::Begin). Returns whether the key is locked, and its entry.
async fn lock_and_look_up<D: Driver>(
    session: &mut Session<D>,
    claim: Option<&Claim>,
    options: &BeginOptions,
) -> StoreResult<(bool, Option<Entry>)> {
    let statements = session.statements.clone();
    let key = claim.map(|claim| (&claim.id, statements.lookup.inlined::<D::Dialect>(Values::claim(claim))));
    let messages = D::Dialect::begin(&session.statements.table, key, options, D::SENDS_OWN_BEGIN);
    let is_entry = |row: &&RowOf<D>| row.width() == 4;
    let entry = |rows: &[RowOf<D>]| rows.iter().find(is_entry).map(|row| Ok(decode_entry(row)?.0)).transpose();

    session.in_transaction = true;
    let mut rows = session.fetch_text(messages.before).await.map_err(failure)?;
    if let Some(entry @ Entry { state: State::Completed(_), .. }) = entry(&rows)? {
        return Ok((false, Some(entry)));
    }
    session.begin_work(&messages.begin).await.map_err(failure)?;
    // Some errors make SQLite end the whole transaction. The work's later writes must not commit by themselves.
    session.connection().block_commits(true).await.map_err(failure)?;
    if let (true, Some(select), Some(claim)) = (messages.selects_after_lock, &statements.select_after_lock, claim) {
        let row = session.run(select, Values::claim(claim)).await.map_err(failure)?.rows.pop();
        let row = row.ok_or_else(|| StoreError::new("the lookup after the lock gave no row"))?;
        let [lease_left, is_locked, size] = [2, 4, 5].map(|column| row.integer(column).map_err(failure));
        statements.note_table_size(Table::Records, size?.unwrap_or_default());
        return Ok((
            is_locked? == Some(1),
            lease_left?.map(|_| decode_entry(&row)).transpose()?.map(|(entry, _)| entry),
        ));
    }
    match session.fetch_text(messages.after).await {
        // Another attempt has recorded the key meanwhile. No check passes.
        Err(error) if error.is_conflict() => {}
        after => rows.extend(after.map_err(failure)?),
    }
    let passed = rows.iter().filter(|row| !is_entry(row) && matches!(row.integer(0), Ok(Some(1)))).count();
    entry(&rows).map(|entry| (passed == messages.checks, entry))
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

    async fn commit(&mut self, mut record: Vec<u8>, keep_writes: bool) -> StoreResult<()> {
        let session = &mut *self.session.lock().await;
        let changed_settings = end_work(session, keep_writes, self.claim.is_some()).await?;
        if let Some(claim) = self.claim {
            if !session.fits(&record).await? {
                record = record::not_replayable();
            }
            // The primary key is the last guard. The second try is for an expired row that was swept in between.
            let (claim, record) = (claim.lapsed(), Some(&record[..]));
            if !(session.put(&claim, record, self.dead_owner).await?
                || session.put(&claim, record, self.dead_owner).await?)
            {
                return Err(StoreError::new("another attempt recorded this key first"));
            }
        }
        commit(session, changed_settings).await
    }

    async fn commit_step(&mut self, claim: &Claim, number: u32, entry: &[u8]) -> StoreResult<bool> {
        let session = &mut *self.session.lock().await;
        let changed_settings = end_work(session, true, true).await?;
        // An equal entry that is there already belongs to an earlier try, whose writes have committed.
        if !session.insert_entry(claim, number, entry).await? {
            return Ok(false);
        }
        commit(session, changed_settings).await.map(|()| true)
    }

    /// Waits for the rollback, so that a prompt retry finds the key free.
    async fn end(mut self) -> Ended {
        let is_usable = self.session.lock().await.state == ConnectionState::Ready;
        let rollback = roll_back_and_reset(&self.session, self.claim);
        if is_usable && matches!(tokio::time::timeout(self.timeout, rollback).await, Ok(Ok(()))) {
            self.locks = None;
        }
        if self.session.lock().await.connection().lost_its_transaction() { Ended::Early } else { Ended::Whole }
    }
}

/// Takes the transaction back from the work. Returns whether the work had changed its role or schema.
async fn end_work<D: Driver>(session: &mut Session<D>, keep_writes: bool, writes_own_row: bool) -> StoreResult<bool> {
    if D::Dialect::IS_EMBEDDED {
        // Waits for the connection's thread, which may still have to roll back a nested transaction.
        session.connection().ping().await.map_err(failure)?;
    }
    if session.connection().transaction_depth() != 1 {
        session.state = ConnectionState::Broken;
        return Err(StoreError::new("the work left a nested transaction open, or ended its own"));
    }
    Ok(!session.fetch_text(D::Dialect::end_work(keep_writes, writes_own_row)).await.map_err(failure)?.is_empty())
}

async fn commit<D: Driver>(session: &mut Session<D>, changed_settings: bool) -> StoreResult<()> {
    if changed_settings {
        session.fetch_text(D::Dialect::USE_WORK_SETTINGS).await.map_err(failure)?;
    }
    session.connection().block_commits(false).await.map_err(failure)?;
    session.commit().await.map_err(failure)
}

async fn roll_back_and_reset<D: Driver>(session: &Mutex<Session<D>>, claim: Option<Claim>) -> SqlResult<()> {
    let session = &mut *session.lock().await;
    session.roll_back().await?;
    session.connection().block_commits(false).await?;
    session.fetch_text(D::Dialect::reset(&session.statements.table, claim.as_ref().map(|claim| &claim.id))).await?;
    session.in_transaction = false;
    Ok(())
}

impl<D: Driver> Drop for SqlTransaction<D> {
    fn drop(&mut self) {
        let (Some(locks), Ok(runtime)) = (self.locks.take(), background::runtime()) else { return };
        let (session, claim) = (self.session.clone(), self.claim);
        runtime.spawn(async move {
            // A server's connection may be midway through a statement, so it is closed, which rolls back.
            if D::Dialect::IS_EMBEDDED {
                // After a cancelled commit, sqlx expects this call, and would ignore the next user's.
                session.lock().await.connection().start_rollback();
                let _ = roll_back_and_reset(&session, claim).await;
            }
            drop((session, locks));
        });
    }
}
