//! Runs statements through sqlx. What to run, and what an answer means, is decided elsewhere.

use std::sync::Arc;

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Database, Executor, Row, SqlSafeStr, SqlStr};

use super::dialect::{self, Dialect, Value};

/// A database that [`SqlStore`](super::SqlStore) supports. It cannot be implemented elsewhere.
pub trait Driver: Database {
    type Dialect: Dialect;

    /// Runs a statement to its end.
    fn run(connection: &mut Self::Connection, sql: Sql<'_>) -> impl Future<Output = sqlx::Result<Reply<Self>>> + Send;

    fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Option<Vec<u8>>>;

    fn integer(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>>;

    /// Whether the server refused a write because it is not the primary, as after a failover.
    fn is_read_only(error: &sqlx::Error) -> bool {
        sql_state(error).is_some_and(|state| state == "25006")
    }

    /// Makes every commit on this connection fail, or undoes that. Only SQLite needs it.
    fn block_commits(_: &mut Self::Connection, _block: bool) -> impl Future<Output = sqlx::Result<()>> + Send {
        async { Ok(()) }
    }
}

/// A statement's text comes from `dialect`: its own pieces, a validated table name, numbers and hex digits.
#[derive(Debug)]
pub enum Sql<'a> {
    /// One or more statements with no parameters.
    Text(String),
    /// Unless it is `named`, it is prepared for this call only. Behind a pooler that needs a transaction.
    Prepared { text: Arc<str>, values: Vec<Value<'a>>, named: bool },
}

#[derive(Debug)]
pub struct Reply<DB: Database> {
    pub(super) changed: u64,
    pub(super) rows: Vec<DB::Row>,
}

pub(super) fn text(sql: impl Into<String>) -> SqlStr {
    AssertSqlSafe(sql.into()).into_sql_str()
}

pub(super) fn sql_state(error: &sqlx::Error) -> Option<std::borrow::Cow<'_, str>> {
    error.as_database_error()?.code()
}

/// sqlx's bounds do not carry through generic code, so the same methods are written for each database.
macro_rules! driver {
    ($database:ty, $dialect:ty, $bind_array:expr $(, $($own_methods:tt)*)?) => {
        impl Driver for $database {
            type Dialect = $dialect;

            async fn run(connection: &mut Self::Connection, sql: Sql<'_>) -> sqlx::Result<Reply<Self>> {
                let mut results = match sql {
                    Sql::Text(sql) => connection.fetch_many(text(sql)),
                    Sql::Prepared { text, values, named } => {
                        let query = sqlx::query(AssertSqlSafe(text)).persistent(named);
                        connection.fetch_many(values.into_iter().fold(query, |query, value| match value {
                            Value::Bytes(bytes) => query.bind(bytes),
                            Value::Integer(number) => query.bind(number),
                            array => $bind_array(query, array),
                        }))
                    }
                };
                let mut reply = Reply { changed: 0, rows: Vec::new() };
                while let Some(result) = results.try_next().await? {
                    result.either(|done| reply.changed += done.rows_affected(), |row| reply.rows.push(row));
                }
                Ok(reply)
            }

            fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Option<Vec<u8>>> {
                row.try_get(column)
            }

            fn integer(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>> {
                row.try_get(column)
            }

            $($($own_methods)*)?
        }
    };
}

#[cfg(feature = "postgres")]
driver!(sqlx::Postgres, dialect::postgres::Postgres, bind_postgres_array);

#[cfg(feature = "postgres")]
type Query<DB> = sqlx::query::Query<'static, DB, <DB as Database>::Arguments>;

#[cfg(feature = "postgres")]
fn bind_postgres_array(query: Query<sqlx::Postgres>, array: Value<'_>) -> Query<sqlx::Postgres> {
    match array {
        Value::BytesArray(elements) => query.bind(elements),
        Value::IntegerArray(elements) => query.bind(elements),
        Value::Bytes(_) | Value::Integer(_) => query,
    }
}

#[cfg(feature = "mysql")]
driver! {
    sqlx::MySql, dialect::mysql::MySql, |query, _no_arrays| query,

    fn is_read_only(error: &sqlx::Error) -> bool {
        // ER_OPTION_PREVENTS_STATEMENT, ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION, ER_READ_ONLY_MODE
        let error = error.as_database_error().and_then(|error| error.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>());
        error.is_some_and(|error| [1290, 1792, 1836].contains(&error.number()))
    }
}

#[cfg(feature = "sqlite")]
driver! {
    sqlx::Sqlite, dialect::sqlite::Sqlite, |query, _no_arrays| query,

    async fn block_commits(connection: &mut Self::Connection, block: bool) -> sqlx::Result<()> {
        let mut handle = connection.lock_handle().await?;
        if block { handle.set_commit_hook(|| false) } else { handle.remove_commit_hook() }
        Ok(())
    }
}
