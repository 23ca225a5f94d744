//! One pooled connection, and the steps that leases and transactions share.

use std::sync::Arc;
use std::time::Duration;

use sqlx::Connection;
use sqlx::pool::PoolConnection;
use sqlx_core::transaction::TransactionManager;

use self::ConnectionState::{AwaitingReply, Broken, Ready};
use super::dialect::{Dialect, Statement, Statements, Values};
use super::driver::{Driver, Reply, Sql, sql_state, text};
use super::pools::QueuedPool;
use crate::store::{Claim, Entry, Owner, State, StoreError, StoreResult};
use crate::{Fingerprint, RecordId, background};

/// Tries at a statement that fails with a deadlock or a serialization failure.
const MAX_STATEMENT_TRIES: usize = 8;
/// Within what every server takes in one statement.
const MAX_RECORD: usize = 256 << 20;
/// A record this small is sent without asking for the server's limit first.
const ALWAYS_FITS: usize = 512 << 10;
/// Room in a packet for the statement's other parameters.
const PACKET_OVERHEAD: usize = 1024;
const LATE_REPLY_WAIT: Duration = Duration::from_secs(10);

/// An entry, and the owner that wrote it.
type Found = (Entry, Owner);

#[derive(Debug)]
pub struct Session<DB: Driver> {
    /// `None` only while it is dropped.
    connection: Option<PoolConnection<DB>>,
    pub(super) statements: Arc<Statements>,
    pub(super) state: ConnectionState,
    pub(super) in_transaction: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ConnectionState {
    Ready,
    AwaitingReply,
    /// It has died, or leads to a server that is no longer the primary.
    Broken,
}

impl<DB: Driver> Session<DB> {
    pub(super) async fn open(pool: &QueuedPool<DB>, statements: &Arc<Statements>) -> StoreResult<Self> {
        let connection = Some(pool.acquire().await.map_err(failure)?);
        Ok(Self { connection, statements: statements.clone(), state: Ready, in_transaction: false })
    }

    /// Takes a connection that only the store has used.
    pub(super) async fn own(pool: &QueuedPool<DB>, statements: &Arc<Statements>) -> StoreResult<Self> {
        let mut session = Self::open(pool, statements).await?;
        session.check_autocommit().await.map(|()| session)
    }

    /// Takes a connection that is alive and commits each statement, and discards those that do not.
    pub(super) async fn checked(pool: &QueuedPool<DB>, statements: &Arc<Statements>) -> StoreResult<Self> {
        let mut discards_left = pool.pool.size();
        loop {
            let mut session = Self::open(pool, statements).await?;
            let Err(error) = session.end_foreign_transaction().await else { return Ok(session) };
            session.state = Broken;
            discards_left = discards_left.checked_sub(1).ok_or(error)?;
        }
    }

    pub(crate) fn connection(&mut self) -> &mut DB::Connection {
        self.connection.as_mut().expect("only `drop` takes the connection")
    }

    /// Rolls back a transaction that the connection's last user left open, as a cancelled `begin()`
    /// can. A claim written inside it would never commit, and the work would run again.
    async fn end_foreign_transaction(&mut self) -> StoreResult<()> {
        self.state = AwaitingReply;
        // sqlx shows the server's transaction status in one way only: `begin` fails if none is open afterwards.
        match DB::TransactionManager::begin(self.connection(), Some(text("SELECT 1"))).await {
            Err(sqlx::Error::BeginFailed) => {}
            Ok(()) | Err(sqlx::Error::InvalidSavePointStatement) => {
                tracing::warn!("a pooled connection was left inside a transaction; rolling it back");
                self.roll_back().await.map_err(failure)?;
            }
            Err(error) => return Err(failure(error)),
        }
        self.state = Ready;
        self.check_autocommit().await
    }

    async fn check_autocommit(&mut self) -> StoreResult<()> {
        if self.fetch_text(DB::Dialect::SELECT_IF_NO_AUTOCOMMIT).await.map_err(failure)?.is_empty() {
            return Ok(());
        }
        Err(StoreError::new("`autocommit` is off, so no record would be committed; turn it on for this pool"))
    }

    /// sqlx must know of the transaction, so that the work's own `begin()` makes a savepoint.
    pub(super) async fn begin(&mut self, sql: &str) -> sqlx::Result<()> {
        self.in_transaction = true;
        self.state = AwaitingReply;
        let result = DB::TransactionManager::begin(self.connection(), Some(text(sql))).await;
        self.note_reply(result)
    }

    pub(super) async fn commit(&mut self) -> sqlx::Result<()> {
        self.state = AwaitingReply;
        let result = DB::TransactionManager::commit(self.connection()).await;
        self.note_reply(result)
    }

    /// Rolls back the transaction and any that are nested in it.
    pub(super) async fn roll_back(&mut self) -> sqlx::Result<()> {
        while self.transaction_depth() > 0 {
            DB::TransactionManager::rollback(self.connection()).await?;
        }
        Ok(())
    }

    pub(super) fn transaction_depth(&mut self) -> usize {
        DB::TransactionManager::get_transaction_depth(self.connection())
    }

    /// Runs statements that have no parameters. Empty text is not sent.
    pub(super) async fn fetch_text(&mut self, sql: impl Into<String>) -> sqlx::Result<Vec<DB::Row>> {
        let sql = sql.into();
        if sql.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.send(Sql::Text(sql)).await?.rows)
    }

    /// Runs a statement, and counts the rows that it changed.
    pub(super) async fn execute(&mut self, statement: &Statement, values: Values<'_>) -> sqlx::Result<u64> {
        Ok(self.run(statement, values).await?.changed)
    }

    /// Runs a statement that selects one entry or none, and gives it with its owner.
    pub(super) async fn fetch(&mut self, statement: &Statement, values: Values<'_>) -> StoreResult<Option<Found>> {
        self.run(statement, values).await.map_err(failure)?.rows.first().map(decode_entry::<DB>).transpose()
    }

    pub(super) async fn run(&mut self, statement: &Statement, values: Values<'_>) -> sqlx::Result<Reply<DB>> {
        let (named, mut tries) = (self.statements.prepared, 1);
        loop {
            let statements = self.statements.clone();
            let prepared =
                || Sql::Prepared { text: statements.text_to_prepare(statement), values: statement.bind(values), named };
            let result = match values.has_record() {
                // Values may be written into the text, but never a record: sqlx logs the text.
                false if !named => self.send(Sql::Text(statement.inlined::<DB::Dialect>(values))).await,
                true if !named && !self.in_transaction => self.send_in_a_transaction(prepared()).await,
                _ => self.send(prepared()).await,
            };
            // A serialization failure or a deadlock undoes a lone statement, which can then run again.
            if !result.as_ref().is_err_and(is_conflict) || self.in_transaction || tries == MAX_STATEMENT_TRIES {
                return result;
            }
            tries += 1;
        }
    }

    pub(super) async fn send_in_a_transaction(&mut self, sql: Sql<'_>) -> sqlx::Result<Reply<DB>> {
        self.begin(DB::Dialect::BEGIN).await?;
        let reply = self.send(sql).await?;
        self.commit().await?;
        self.in_transaction = false;
        Ok(reply)
    }

    async fn send(&mut self, sql: Sql<'_>) -> sqlx::Result<Reply<DB>> {
        self.state = AwaitingReply;
        let result = DB::run(self.connection(), sql).await;
        self.note_reply(result)
    }

    fn note_reply<T>(&mut self, result: sqlx::Result<T>) -> sqlx::Result<T> {
        self.state = if result.as_ref().is_err_and(breaks_the_connection::<DB>) { Broken } else { Ready };
        result
    }

    pub(super) async fn lookup(&mut self, id: &RecordId) -> StoreResult<Option<Found>> {
        self.fetch(&self.statements.clone().lookup, Values::id(id)).await
    }

    /// Writes the claim's row where there is none, an expired one, or a lapsed one of `dead_owner`.
    pub(super) async fn put(
        &mut self,
        claim: &Claim,
        record: Option<&[u8]>,
        dead_owner: Option<Owner>,
    ) -> StoreResult<bool> {
        let (statements, dead_owner) =
            (self.statements.clone(), dead_owner.as_ref().map(|owner| &owner.as_bytes()[..]));
        let values = Values { record, dead_owner, ..Values::claim(claim) };
        Ok(self.insert(&statements.insert, values).await?
            || self.execute(&statements.replace, values).await.map_err(failure)? > 0)
    }

    /// Returns whether a row was inserted. An existing key is no error.
    pub(super) async fn insert(&mut self, statement: &Statement, values: Values<'_>) -> StoreResult<bool> {
        match self.execute(statement, values).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(false),
            result => Ok(result.map_err(failure)? > 0),
        }
    }

    /// Whether the server takes this record. MySQL answers a larger one by dropping the connection.
    pub(super) async fn fits(&mut self, record: &[u8]) -> StoreResult<bool> {
        if record.len() <= ALWAYS_FITS {
            return Ok(true);
        }
        let rows = self.fetch_text(DB::Dialect::SELECT_MAX_PACKET).await.map_err(failure)?;
        let max_packet = rows.first().map_or(Ok(None), |row| DB::integer(row, 0)).map_err(failure)?;
        Ok(record.len() <= MAX_RECORD && max_packet.is_none_or(|max| (record.len() + PACKET_OVERHEAD) as i64 <= max))
    }
}

impl<DB: Driver> Drop for Session<DB> {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        if self.in_transaction || (self.state == Broken && !DB::Dialect::IS_EMBEDDED) {
            connection.close_on_drop();
        } else if let (AwaitingReply, false, Ok(runtime)) =
            (self.state, DB::Dialect::IS_EMBEDDED, background::runtime())
        {
            // A slow reply is no reason to lose the connection, but the pool would wait for it for ever.
            runtime.spawn(async move {
                if !matches!(tokio::time::timeout(LATE_REPLY_WAIT, connection.ping()).await, Ok(Ok(()))) {
                    connection.close_on_drop();
                }
            });
        }
    }
}

/// Reads the columns that `Statements::lookup` selects.
pub(super) fn decode_entry<DB: Driver>(row: &DB::Row) -> StoreResult<Found> {
    let bytes = |column| DB::bytes(row, column).map_err(failure);
    let fingerprint =
        Fingerprint::from_bytes(bytes(0)?.unwrap_or_default()[..].try_into().map_err(StoreError::corrupt)?);
    let owner = Owner::from_bytes(bytes(1)?.unwrap_or_default()[..].try_into().map_err(StoreError::corrupt)?);
    let unfinished = State::unfinished(owner, DB::integer(row, 2).map_err(failure)? > Some(0));
    let state = bytes(3)?.map_or(unfinished, |record| State::Completed(record.into()));
    Ok((Entry::new(fingerprint, state).written_by(owner), owner))
}

pub(super) fn is_conflict(error: &sqlx::Error) -> bool {
    matches!(sql_state(error).as_deref(), Some("40001" | "40P01"))
}

/// PostgreSQL's `lock_timeout`: another session is writing the row.
pub(super) fn is_locked(error: &sqlx::Error) -> bool {
    sql_state(error).is_some_and(|state| state == "55P03")
}

/// PostgreSQL ends a session with a state that starts with 57P.
fn breaks_the_connection<DB: Driver>(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Io(_) | sqlx::Error::Protocol(_))
        || DB::is_read_only(error)
        || sql_state(error).is_some_and(|state| state.starts_with("57P"))
}

pub(super) fn failure(error: sqlx::Error) -> StoreError {
    if matches!(error, sqlx::Error::ColumnDecode { .. }) { StoreError::corrupt(error) } else { StoreError::new(error) }
}
