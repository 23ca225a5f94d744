//! One pooled connection, and the steps that leases and transactions share.

use std::sync::Arc;

use sqlx::Pool;
use sqlx::pool::PoolConnection;
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Dialect, Statement, Statements, Values};
use super::driver::{Driver, Reply, Sql, sql_state, text};
use crate::store::{Claim, Entry, Owner, State, StoreError, StoreResult};
use crate::{Fingerprint, RecordId};

/// Tries at a statement that fails with a deadlock or a serialization failure.
const MAX_STATEMENT_TRIES: usize = 8;
/// Within what every server takes in one statement.
const MAX_RECORD: usize = 256 << 20;
/// A record this small is sent without asking for the server's limit first.
const ALWAYS_FITS: usize = 512 << 10;
/// Room in a packet for the statement's other parameters.
const PACKET_OVERHEAD: usize = 1024;

/// An entry, and the owner that wrote it.
type Found = (Entry, Owner);

#[derive(Debug)]
pub struct Session<DB: Driver> {
    pub(crate) connection: PoolConnection<DB>,
    pub(super) statements: Arc<Statements>,
    /// A reply is outstanding, or an error has made the connection useless.
    pub(super) is_broken: bool,
    pub(super) in_transaction: bool,
}

impl<DB: Driver> Session<DB> {
    /// Takes a connection that is alive and commits each statement, and discards those that do not.
    pub(super) async fn open(pool: &Pool<DB>, statements: &Arc<Statements>) -> StoreResult<Self> {
        let mut discards_left = pool.size();
        loop {
            let connection = pool.acquire().await.map_err(failure)?;
            let mut session =
                Self { connection, statements: statements.clone(), is_broken: true, in_transaction: false };
            match session.check_autocommit().await {
                Ok(()) => return Ok(session),
                Err(error) if discards_left == 0 => return Err(error),
                Err(_) => (discards_left, session.is_broken) = (discards_left - 1, true),
            }
        }
    }

    /// Rolls back a transaction that the connection's last user left open, as a cancelled `begin()`
    /// can. A claim written inside it would never commit, and the work would run again.
    async fn check_autocommit(&mut self) -> StoreResult<()> {
        // sqlx shows the server's transaction status in one way only: `begin` fails if none is open afterwards.
        match DB::TransactionManager::begin(&mut self.connection, Some(text("SELECT 1"))).await {
            Err(sqlx::Error::BeginFailed) => {}
            Ok(()) | Err(sqlx::Error::InvalidSavePointStatement) => {
                tracing::warn!("a pooled connection was left inside a transaction; rolling it back");
                self.roll_back().await.map_err(failure)?;
            }
            Err(error) => return Err(failure(error)),
        }
        self.is_broken = false;
        if self.fetch_text(DB::Dialect::SELECT_IF_NO_AUTOCOMMIT).await.map_err(failure)?.is_empty() {
            return Ok(());
        }
        Err(StoreError::new("`autocommit` is off, so no record would be committed; turn it on for this pool"))
    }

    /// sqlx must know of the transaction, so that the work's own `begin()` makes a savepoint.
    pub(super) async fn begin(&mut self, sql: &str) -> sqlx::Result<()> {
        self.in_transaction = true;
        DB::TransactionManager::begin(&mut self.connection, Some(text(sql))).await
    }

    pub(super) async fn commit(&mut self) -> sqlx::Result<()> {
        self.is_broken = true;
        let result = DB::TransactionManager::commit(&mut self.connection).await;
        self.is_broken = result.as_ref().is_err_and(breaks_the_connection::<DB>);
        result
    }

    /// Rolls back the transaction and any that are nested in it.
    pub(super) async fn roll_back(&mut self) -> sqlx::Result<()> {
        while self.transaction_depth() > 0 {
            DB::TransactionManager::rollback(&mut self.connection).await?;
        }
        Ok(())
    }

    pub(super) fn transaction_depth(&self) -> usize {
        DB::TransactionManager::get_transaction_depth(&self.connection)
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

    async fn run(&mut self, statement: &Statement, values: Values<'_>) -> sqlx::Result<Reply<DB>> {
        let (named, mut tries) = (self.statements.prepared, 1);
        loop {
            let prepared = || Sql::Prepared { text: statement.prepared.clone(), values: statement.bind(values), named };
            let result = match values.record {
                // Values may be written into the text, but never a record: sqlx logs the text.
                None if !named => self.send(Sql::Text(statement.inlined::<DB::Dialect>(values))).await,
                Some(_) if !named && !self.in_transaction => self.send_in_a_transaction(prepared()).await,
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
        self.is_broken = true;
        let result = DB::run(&mut self.connection, sql).await;
        self.is_broken = result.as_ref().is_err_and(breaks_the_connection::<DB>);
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
        let inserted = match self.execute(&statements.insert, values).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => 0,
            result => result.map_err(failure)?,
        };
        Ok(inserted > 0 || self.execute(&statements.replace, values).await.map_err(failure)? > 0)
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
        // Otherwise the pool would wait for the outstanding reply, for ever if the server is gone.
        if self.in_transaction || (self.is_broken && !DB::Dialect::IS_EMBEDDED) {
            self.connection.close_on_drop();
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
    Ok((Entry::new(fingerprint, bytes(3)?.map_or(unfinished, |record| State::Completed(record.into()))), owner))
}

pub(super) fn is_conflict(error: &sqlx::Error) -> bool {
    matches!(sql_state(error).as_deref(), Some("40001" | "40P01"))
}

fn breaks_the_connection<DB: Driver>(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Io(_) | sqlx::Error::Protocol(_)) || DB::is_read_only(error)
}

pub(super) fn failure(error: sqlx::Error) -> StoreError {
    if matches!(error, sqlx::Error::ColumnDecode { .. }) { StoreError::corrupt(error) } else { StoreError::new(error) }
}
