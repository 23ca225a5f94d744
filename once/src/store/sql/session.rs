//! One pooled connection, and the steps that leases and transactions share.

use std::sync::Arc;
use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::{Connection, Pool, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Begun, Dialect, Row, trusted};
use super::statements::{Param, Statement, Statements};
use crate::store::{Claim, Owner, StoreError, millis};
use crate::{Isolation, RecordId};

/// Tries at a statement that the server turns down because it crossed another.
const MAX_STATEMENT_TRIES: usize = 8;

#[derive(Debug)]
pub struct Session<DB: Dialect> {
    pub(crate) connection: PoolConnection<DB>,
    pub(super) statements: Arc<Statements>,
    /// Also stays set after an error that makes the connection useless, so that it is closed.
    in_statement: bool,
    in_transaction: bool,
}

impl<DB: Dialect> Session<DB> {
    /// Takes a connection that is alive and commits each statement, and discards those that do not.
    pub(super) async fn open(pool: &Pool<DB>, statements: &Arc<Statements>) -> Result<Self, StoreError> {
        let mut discards_left = pool.size();
        loop {
            let connection = pool.acquire().await.map_err(failure)?;
            let mut session =
                Self { connection, statements: statements.clone(), in_statement: true, in_transaction: false };
            match session.end_foreign_transaction().await {
                Ok(()) => {
                    session.in_statement = false;
                    return Ok(session);
                }
                Err(error) if discards_left == 0 => return Err(error),
                Err(_) => discards_left -= 1,
            }
        }
    }

    /// Rolls back a transaction that the connection's last user left open, as a cancelled `begin()`
    /// can. A claim written inside it would never commit, and the work would run again.
    async fn end_foreign_transaction(&mut self) -> Result<(), StoreError> {
        let connection = &mut *self.connection;
        // sqlx shows the server's transaction status in one way only: `begin` fails if none is open afterwards.
        match DB::TransactionManager::begin(connection, Some(SqlStr::from_static("SELECT 1"))).await {
            Err(sqlx::Error::BeginFailed) => {}
            Ok(()) | Err(sqlx::Error::InvalidSavePointStatement) => {
                tracing::warn!("a pooled connection was left inside a transaction; rolling it back");
                while DB::TransactionManager::get_transaction_depth(connection) > 0 {
                    DB::TransactionManager::rollback(connection).await.map_err(failure)?;
                }
            }
            Err(error) => return Err(failure(error)),
        }
        DB::check(connection).await
    }

    pub(super) async fn execute(&mut self, statement: &Statement, params: &[Param<'_>]) -> sqlx::Result<u64> {
        let mut tries = 0;
        loop {
            let result = if !self.statements.prepared && params.iter().any(|param| matches!(param, Param::Record(_))) {
                self.execute_unnamed(statement, params).await
            } else {
                let (sql, params) = self.start(statement, params);
                DB::execute(&mut self.connection, sql, params).await
            };
            if !self.repeats(&result, &mut tries) {
                return result;
            }
        }
    }

    async fn execute_unnamed(&mut self, statement: &Statement, params: &[Param<'_>]) -> sqlx::Result<u64> {
        self.in_statement = true;
        if self.in_transaction {
            return DB::execute_unnamed(&mut self.connection, statement.prepared.clone(), params).await;
        }
        let mut transaction = self.connection.begin().await?;
        let changed = DB::execute_unnamed(&mut transaction, statement.prepared.clone(), params).await?;
        transaction.commit().await.map(|()| changed)
    }

    pub(super) async fn fetch(
        &mut self,
        statement: &Statement,
        params: &[Param<'_>],
    ) -> Result<Option<Row>, StoreError> {
        let mut tries = 0;
        loop {
            let (sql, params) = self.start(statement, params);
            let result = DB::fetch(&mut self.connection, sql, params).await;
            if !self.repeats(&result, &mut tries) {
                return result.and_then(|rows| rows.first().map(DB::decode).transpose()).map_err(failure);
            }
        }
    }

    fn start<'a>(&mut self, statement: &Statement, params: &'a [Param<'a>]) -> (SqlStr, &'a [Param<'a>]) {
        self.in_statement = true;
        if self.statements.prepared {
            (statement.prepared.clone(), params)
        } else {
            (trusted(statement.inlined::<DB>(params)), &[])
        }
    }

    /// A serialization failure or a deadlock undoes a lone statement, which can then run again.
    fn repeats<T>(&mut self, result: &sqlx::Result<T>, tries: &mut usize) -> bool {
        self.in_statement = result.as_ref().is_err_and(|error| {
            matches!(error, sqlx::Error::Io(_) | sqlx::Error::Protocol(_)) || DB::is_read_only(error)
        });
        *tries += 1;
        let state = result.as_ref().err().and_then(|error| error.as_database_error()?.code());
        matches!(state.as_deref(), Some("40001" | "40P01")) && !self.in_transaction && *tries < MAX_STATEMENT_TRIES
    }

    pub(super) async fn row(&mut self, id: &RecordId) -> Result<Option<Row>, StoreError> {
        self.fetch(&self.statements.clone().lookup, &[bytes(id.as_bytes())]).await
    }

    /// Writes the claim's row where there is none, an expired one, or a lapsed one of `dead_owner`.
    pub(crate) async fn put(
        &mut self,
        claim: &Claim,
        record: Option<&[u8]>,
        dead_owner: Option<Owner>,
    ) -> Result<bool, StoreError> {
        let (statements, row) = (self.statements.clone(), row_params(claim, record));
        let inserted = match self.execute(&statements.insert, &row).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => 0,
            result => result.map_err(failure)?,
        };
        let dead_owner = [Param::Bytes(dead_owner.as_ref().map(|owner| &owner.as_bytes()[..]))];
        Ok(inserted > 0
            || self.execute(&statements.replace, &[&row[..], &dead_owner].concat()).await.map_err(failure)? > 0)
    }

    pub(crate) async fn fits(&mut self, record: &[u8]) -> Result<bool, StoreError> {
        self.in_statement = true;
        let fits = DB::fits(&mut self.connection, record.len()).await.map_err(failure)?;
        self.in_statement = false;
        Ok(fits)
    }

    pub(crate) async fn begin(
        &mut self,
        id: Option<&RecordId>,
        isolation: Option<Isolation>,
        lease: Duration,
    ) -> Result<Begun, StoreError> {
        self.in_transaction = true;
        DB::begin(&mut self.connection, &self.statements, id, isolation, lease).await.map_err(failure)
    }

    /// Makes the connection fit for the pool again, after its transaction has ended.
    pub(crate) async fn reset(&mut self, id: Option<&RecordId>) -> Result<(), StoreError> {
        DB::reset(&mut self.connection, &self.statements, id).await.map_err(failure)?;
        self.in_transaction = false;
        Ok(())
    }
}

impl<DB: Dialect> Drop for Session<DB> {
    fn drop(&mut self) {
        // The pool would wait for the abandoned reply, for ever if the peer is gone.
        if self.in_transaction || (self.in_statement && !DB::EMBEDDED) {
            self.connection.close_on_drop();
        }
    }
}

pub(super) fn bytes(bytes: &[u8]) -> Param<'_> {
    Param::Bytes(Some(bytes))
}

/// The parameters of `insert`.
pub(super) fn row_params<'a>(claim: &'a Claim, record: Option<&'a [u8]>) -> [Param<'a>; 6] {
    [
        bytes(claim.fingerprint.as_bytes()),
        bytes(claim.owner.as_bytes()),
        Param::Millis(millis(claim.lease)),
        Param::Millis(millis(claim.retention())),
        record.map_or(Param::Bytes(None), Param::Record),
        bytes(claim.id.as_bytes()),
    ]
}

pub(crate) fn failure(error: sqlx::Error) -> StoreError {
    if matches!(error, sqlx::Error::ColumnDecode { .. }) { StoreError::corrupt(error) } else { StoreError::new(error) }
}
