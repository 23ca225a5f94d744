//! The driver for sqlx, on each of its databases.

use futures_util::TryStreamExt;
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Database, Executor, Pool, SqlSafeStr, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::spares::Spares;
use super::sqlx_pools::{OwnSqlxPool, QueuedPool};
use super::{Connection, Driver, QueryOutput, RENEWAL_CONNECTIONS, ResultRow, Source, Sql};
use crate::store::sql::dialect::{self, BoundValue, Dialect};
use crate::store::sql::error::{ErrorKind, SqlError, SqlResult};

/// A database that [`SqlStore`](crate::store::SqlStore) supports. It cannot be implemented elsewhere.
pub trait SqlxDatabase: Database<Row: ResultRow> {
    type Dialect: Dialect;

    fn run(
        connection: &mut Self::Connection,
        sql: Sql<'_>,
    ) -> impl Future<Output = SqlResult<QueryOutput<Self::Row>>> + Send;

    fn block_commits(_: &mut Self::Connection, _block: bool) -> impl Future<Output = SqlResult<()>> + Send {
        async { Ok(()) }
    }
}

#[derive(Debug)]
pub struct Sqlx<DB: Database> {
    pub(super) application: QueuedPool<DB>,
    own: OwnSqlxPool<DB>,
    renewals: OwnSqlxPool<DB>,
    spares: Spares<PoolConnection<DB>>,
}

impl<DB: SqlxDatabase> Sqlx<DB> {
    pub(crate) fn new(pool: Pool<DB>) -> Self {
        Self {
            application: QueuedPool::new(pool),
            own: OwnSqlxPool::new(DB::Dialect::CONNECTIONS),
            renewals: OwnSqlxPool::new(RENEWAL_CONNECTIONS),
            spares: Spares::default(),
        }
    }
}

impl<DB: SqlxDatabase> Driver for Sqlx<DB> {
    const NAME: &'static str = DB::NAME;
    type Dialect = DB::Dialect;
    type Connection = PoolConnection<DB>;

    fn on_same_pool(&self) -> Self {
        Self::new(self.application.pool.clone())
    }

    async fn acquire(&self, source: Source) -> SqlResult<PoolConnection<DB>> {
        match source {
            Source::Application | Source::Work => Ok(self.application.acquire().await?),
            Source::Own => self.own.acquire(&self.application.pool).await,
            Source::Renewals => self.renewals.acquire(&self.application.pool).await,
        }
    }

    fn spares(&self) -> &Spares<PoolConnection<DB>> {
        &self.spares
    }

    fn size(&self) -> u32 {
        self.application.pool.size()
    }

    fn max_size(&self) -> usize {
        self.application.pool.options().get_max_connections() as usize
    }

    fn own_size(&self) -> u32 {
        self.own.open_connections() + self.renewals.open_connections()
    }

    fn is_closed(&self) -> bool {
        self.application.pool.is_closed()
    }
}

impl<DB: SqlxDatabase> Connection for PoolConnection<DB> {
    type ResultRow = DB::Row;

    fn run(&mut self, sql: Sql<'_>) -> impl Future<Output = SqlResult<QueryOutput<DB::Row>>> + Send {
        DB::run(self, sql)
    }

    async fn end_foreign_transaction(&mut self) -> SqlResult<()> {
        // sqlx exposes the server's transaction status only through `begin`, which fails if no transaction is open
        // after its statement. So `BeginFailed` after `SELECT 1` means that the connection was outside a transaction.
        match DB::TransactionManager::begin(self, Some(text("SELECT 1"))).await {
            Err(sqlx::Error::BeginFailed) => Ok(()),
            Ok(()) | Err(sqlx::Error::InvalidSavePointStatement) => {
                tracing::warn!("a pooled connection was left inside a transaction; rolling it back");
                self.roll_back().await
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn begin(&mut self, sql: &str) -> SqlResult<()> {
        Ok(DB::TransactionManager::begin(self, Some(text(sql))).await?)
    }

    async fn commit(&mut self) -> SqlResult<()> {
        Ok(DB::TransactionManager::commit(self).await?)
    }

    async fn roll_back(&mut self) -> SqlResult<()> {
        while self.transaction_depth() > 0 {
            DB::TransactionManager::rollback(self).await?;
        }
        Ok(())
    }

    fn transaction_depth(&mut self) -> usize {
        DB::TransactionManager::get_transaction_depth(self)
    }

    async fn ping(&mut self) -> SqlResult<()> {
        Ok(sqlx::Connection::ping(&mut **self).await?)
    }

    fn discard(mut self) {
        self.close_on_drop();
    }

    fn start_rollback(&mut self) {
        DB::TransactionManager::start_rollback(self);
    }

    fn block_commits(&mut self, block: bool) -> impl Future<Output = SqlResult<()>> + Send {
        DB::block_commits(self, block)
    }
}

fn text(sql: impl Into<String>) -> SqlStr {
    AssertSqlSafe(sql.into()).into_sql_str()
}

impl From<sqlx::Error> for SqlError {
    fn from(error: sqlx::Error) -> Self {
        Self::new(error_kind(&error), error)
    }
}

pub(super) fn error_kind(error: &sqlx::Error) -> ErrorKind {
    match error {
        #[cfg(feature = "mysql")]
        sqlx::Error::Database(error) if error.try_downcast_ref().is_some_and(is_read_only) => ErrorKind::ReadOnly,
        #[cfg(feature = "mysql")]
        sqlx::Error::Database(error) if error.try_downcast_ref().is_some_and(is_lock_timeout) => ErrorKind::Locked,
        sqlx::Error::Database(error) if error.is_unique_violation() => ErrorKind::Duplicate,
        sqlx::Error::Database(error) => ErrorKind::of_sql_state(&error.code().unwrap_or_default()),
        sqlx::Error::Io(_) | sqlx::Error::Protocol(_) => ErrorKind::Disconnected,
        sqlx::Error::ColumnDecode { .. } => ErrorKind::Undecodable,
        _ => ErrorKind::Other,
    }
}

/// Whether the server refused a write because it is not the primary, as after a failover.
#[cfg(feature = "mysql")]
fn is_read_only(error: &sqlx::mysql::MySqlDatabaseError) -> bool {
    // ER_OPTION_PREVENTS_STATEMENT, ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION, ER_READ_ONLY_MODE
    [1290, 1792, 1836].contains(&error.number())
}

#[cfg(feature = "mysql")]
fn is_lock_timeout(error: &sqlx::mysql::MySqlDatabaseError) -> bool {
    // ER_LOCK_WAIT_TIMEOUT
    error.number() == 1205
}

/// sqlx's bounds do not carry through generic code, so the same methods are written for each database.
macro_rules! driver {
    ($database:ty, $row:ty, $dialect:ty, $bind_array:expr $(, $($own_methods:tt)*)?) => {
        impl SqlxDatabase for $database {
            type Dialect = $dialect;

            async fn run(connection: &mut Self::Connection, sql: Sql<'_>) -> SqlResult<QueryOutput<$row>> {
                let mut results = match sql {
                    Sql::Text(sql) => connection.fetch_many(text(sql)),
                    Sql::Prepared { text, values, named } => {
                        let query = sqlx::query(AssertSqlSafe(text)).persistent(named);
                        connection.fetch_many(values.into_iter().fold(query, |query, value| match value {
                            BoundValue::Bytes(bytes) => query.bind(bytes),
                            BoundValue::Integer(number) => query.bind(number),
                            array => $bind_array(query, array),
                        }))
                    }
                };
                let mut reply = QueryOutput::default();
                while let Some(result) = results.try_next().await? {
                    result.either(|done| reply.changed += done.rows_affected(), |row| reply.rows.push(row));
                }
                Ok(reply)
            }

            $($($own_methods)*)?
        }

        impl ResultRow for $row {
            fn width(&self) -> usize {
                sqlx::Row::len(self)
            }

            fn bytes(&self, column: usize) -> SqlResult<Option<Vec<u8>>> {
                Ok(sqlx::Row::try_get(self, column)?)
            }

            fn integer(&self, column: usize) -> SqlResult<Option<i64>> {
                Ok(sqlx::Row::try_get(self, column)?)
            }
        }
    };
}

#[cfg(feature = "postgres")]
driver!(sqlx::Postgres, sqlx::postgres::PgRow, dialect::postgres::Postgres, bind_postgres_array);

#[cfg(feature = "postgres")]
type Query<DB> = sqlx::query::Query<'static, DB, <DB as Database>::Arguments>;

#[cfg(feature = "postgres")]
fn bind_postgres_array(query: Query<sqlx::Postgres>, array: BoundValue<'_>) -> Query<sqlx::Postgres> {
    match array {
        BoundValue::BytesArray(elements) => query.bind(elements),
        BoundValue::IntegerArray(elements) => query.bind(elements),
        BoundValue::Bytes(_) | BoundValue::Integer(_) => query,
    }
}

#[cfg(feature = "mysql")]
driver!(sqlx::MySql, sqlx::mysql::MySqlRow, dialect::mysql::MySql, |query, _no_arrays| query);

#[cfg(feature = "sqlite")]
driver! {
    sqlx::Sqlite, sqlx::sqlite::SqliteRow, dialect::sqlite::Sqlite, |query, _no_arrays| query,

    async fn block_commits(connection: &mut Self::Connection, block: bool) -> SqlResult<()> {
        let mut handle = connection.lock_handle().await?;
        if block { handle.set_commit_hook(|| false) } else { handle.remove_commit_hook() }
        Ok(())
    }
}
