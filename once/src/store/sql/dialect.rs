//! What differs between the databases.

use std::time::Duration;

use sqlx::{Database, SqlStr};

use super::statements::{Param, Statements};
use crate::store::{Entry, Owner, State, StoreError};
use crate::{Fingerprint, Isolation, RecordId};

/// Set before the work, so that a final "no" can undo its writes and keep the lock.
pub(crate) const SAVEPOINT: &str = "SAVEPOINT once_work";
/// Within what every server takes in one statement, even as hex.
pub(super) const MAX_RECORD: usize = 256 << 20;

/// A row as `lookup` selects it.
#[derive(Debug)]
pub struct Row {
    pub(super) fingerprint: Vec<u8>,
    pub(super) owner: Vec<u8>,
    pub(super) lease_left: i64,
    pub(super) record: Option<Vec<u8>>,
}

impl Row {
    pub(super) fn into_entry(self) -> Result<Entry, StoreError> {
        let fingerprint = Fingerprint::from_bytes(self.fingerprint[..].try_into().map_err(StoreError::corrupt)?);
        let owner = Owner::from_bytes(self.owner[..].try_into().map_err(StoreError::corrupt)?);
        let unfinished = State::unfinished(owner, self.lease_left > 0);
        Ok(Entry::new(fingerprint, self.record.map_or(unfinished, |record| State::Completed(record.into()))))
    }
}

/// What a new transaction found for its key.
#[derive(Debug)]
pub struct Begun {
    /// No other transaction holds the key.
    pub(crate) locked: bool,
    /// Read after the lock was tried.
    pub(crate) row: Option<Row>,
}

impl Begun {
    pub(super) const KEYLESS: Self = Self { locked: true, row: None };
}

/// Running statements. sqlx's bounds do not carry through generic code, so `driver!` writes this.
pub trait Driver: Database {
    /// Runs a statement, and counts the rows that it changed.
    fn execute(
        connection: &mut Self::Connection,
        sql: SqlStr,
        params: &[Param<'_>],
    ) -> impl Future<Output = sqlx::Result<u64>> + Send;

    /// Like `execute`, and leaves no prepared statement behind. Behind a pooler it needs a transaction.
    fn execute_unnamed(
        connection: &mut Self::Connection,
        sql: SqlStr,
        params: &[Param<'_>],
    ) -> impl Future<Output = sqlx::Result<u64>> + Send;

    /// Runs a statement to its end, and returns its rows.
    fn fetch(
        connection: &mut Self::Connection,
        sql: SqlStr,
        params: &[Param<'_>],
    ) -> impl Future<Output = sqlx::Result<Vec<Self::Row>>> + Send;

    fn decode(row: &Self::Row) -> sqlx::Result<Row>;
}

/// Without parameters a statement is not prepared, and so may be several.
macro_rules! driver {
    ($database:ty) => {
        const _: () = {
            use sqlx::{Executor, Row as _, SqlStr};
            use $crate::store::sql::dialect::{Driver, Row};
            use $crate::store::sql::statements::Param;

            fn query(
                sql: SqlStr,
                params: &[Param<'_>],
            ) -> sqlx::query::Query<'static, $database, <$database as sqlx::Database>::Arguments> {
                params.iter().fold(sqlx::query(sql), |query, param| match *param {
                    Param::Bytes(bytes) => query.bind(bytes),
                    Param::Record(record) => query.bind(record),
                    Param::Millis(millis) => query.bind(millis),
                })
            }

            impl Driver for $database {
                async fn execute(
                    connection: &mut Self::Connection,
                    sql: SqlStr,
                    params: &[Param<'_>],
                ) -> sqlx::Result<u64> {
                    let call = if params.is_empty() {
                        connection.execute(sql)
                    } else {
                        connection.execute(query(sql, params))
                    };
                    Ok(call.await?.rows_affected())
                }

                async fn execute_unnamed(
                    connection: &mut Self::Connection,
                    sql: SqlStr,
                    params: &[Param<'_>],
                ) -> sqlx::Result<u64> {
                    Ok(connection.execute(query(sql, params).persistent(false)).await?.rows_affected())
                }

                async fn fetch(
                    connection: &mut Self::Connection,
                    sql: SqlStr,
                    params: &[Param<'_>],
                ) -> sqlx::Result<Vec<Self::Row>> {
                    if params.is_empty() { connection.fetch_all(sql) } else { connection.fetch_all(query(sql, params)) }
                        .await
                }

                fn decode(row: &Self::Row) -> sqlx::Result<Row> {
                    Ok(Row {
                        fingerprint: row.try_get(0)?,
                        owner: row.try_get(1)?,
                        lease_left: row.try_get(2)?,
                        record: row.try_get(3)?,
                    })
                }
            }
        };
    };
}
pub(super) use driver;

/// A database that [`SqlStore`](super::SqlStore) supports. It cannot be implemented elsewhere.
pub trait Dialect: Driver {
    /// The server's clock, in milliseconds since 1970.
    const NOW: &'static str;
    const QUOTE: char = '"';
    /// Ends an `INSERT` so that an existing id is no error, where the database can say so.
    const SKIP_DUPLICATE: &'static str = " ON CONFLICT (id) DO NOTHING";
    /// The database is in this process and has one writer. Closing a connection may lose it all.
    const EMBEDDED: bool = false;

    /// Returns to the role and schema that the transaction began with, and gives a row if they had changed.
    const USE_STORE_SETTINGS: &'static str = "";
    /// Undoes that, for the triggers that run at the commit.
    const USE_WORK_SETTINGS: &'static str = "";

    fn placeholder(_position: usize) -> String {
        "?".to_owned()
    }

    fn bytes_literal(hex: &str) -> String {
        format!("X'{hex}'")
    }

    fn schema(table: &str) -> String;

    /// Applies the schema, while other instances may be doing the same.
    fn create(connection: &mut Self::Connection, schema: String) -> impl Future<Output = sqlx::Result<()>> + Send;

    /// Refuses a connection whose settings would lose records.
    fn check(_connection: &mut Self::Connection) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }

    /// Whether the server refused a write because it is not the primary, as after a failover.
    fn is_read_only(error: &sqlx::Error) -> bool {
        error.as_database_error().and_then(|error| error.code()).is_some_and(|state| state == "25006")
    }

    /// The path of the database, if it is a file on this host.
    fn file(_connection: &mut Self::Connection) -> impl Future<Output = sqlx::Result<Option<String>>> + Send {
        async { Ok(None) }
    }

    /// A claim in one statement, where the database has one. It returns no row if it lost a race.
    fn lookup_or_insert(_table: &str, _lookup: &str, _row: &str, _columns: &str) -> Option<String> {
        None
    }

    /// Deletes the rows that `batch`, a `WHERE` clause with an order and a limit, selects.
    fn sweep(table: &str, batch: &str) -> String;

    /// Whether the server takes a record of this size.
    fn fits(_connection: &mut Self::Connection, len: usize) -> impl Future<Output = sqlx::Result<bool>> + Send {
        async move { Ok(len <= MAX_RECORD) }
    }

    /// Tries the key's lock, reads its row, and leaves a transaction open at [`SAVEPOINT`].
    fn begin(
        connection: &mut Self::Connection,
        statements: &Statements,
        id: Option<&RecordId>,
        isolation: Option<Isolation>,
        lease: Duration,
    ) -> impl Future<Output = sqlx::Result<Begun>> + Send;

    /// Runs after the work, before its transaction commits.
    fn allow_commit(_connection: &mut Self::Connection) -> impl Future<Output = sqlx::Result<()>> + Send {
        async { Ok(()) }
    }

    /// Undoes what `begin` did to the session, after its transaction has ended.
    fn reset(
        _connection: &mut Self::Connection,
        _statements: &Statements,
        _id: Option<&RecordId>,
    ) -> impl Future<Output = sqlx::Result<()>> + Send {
        async { Ok(()) }
    }
}

/// Text made of this module's own pieces, a validated table name, numbers and hex digits.
pub(crate) fn trusted(sql: String) -> SqlStr {
    sqlx::SqlSafeStr::into_sql_str(sqlx::AssertSqlSafe(sql))
}

#[cfg(any(feature = "postgres", feature = "mysql"))]
pub(super) fn level(isolation: Isolation) -> &'static str {
    match isolation {
        Isolation::ReadCommitted => "ISOLATION LEVEL READ COMMITTED",
        Isolation::RepeatableRead => "ISOLATION LEVEL REPEATABLE READ",
        Isolation::Serializable => "ISOLATION LEVEL SERIALIZABLE",
    }
}
