//! Takes connections and runs statements. What to run, and what an answer means, is decided elsewhere.

#[cfg(feature = "recovery")]
pub(super) mod borrowed;
#[cfg(any(feature = "diesel-async", feature = "tokio-postgres"))]
pub(crate) mod clients;
#[cfg(feature = "diesel-async")]
pub(crate) mod diesel;
mod queue;
#[cfg(feature = "sea-orm")]
pub(crate) mod sea_orm;
pub(crate) mod spares;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
pub(crate) mod sqlx;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
mod sqlx_pools;
#[cfg(feature = "tokio-postgres")]
pub(crate) mod tokio_postgres;
#[cfg(feature = "tokio-postgres")]
pub(crate) mod tokio_postgres_loan;

use std::sync::Arc;
use std::time::Duration;

use self::spares::Spares;
use super::dialect::{BoundValue, Dialect};
use super::error::SqlResult;
use crate::error::ConfigError;

/// The size of the renewals' pool. Only the background runtime opens its connections, so renewals go on while the
/// application's threads are blocked.
const RENEWAL_CONNECTIONS: u32 = 2;
/// One of the store's own connections is closed after it has been idle for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a new connection of the store's own may take to answer. A pooler may accept a login and then queue the
/// first statement, which would later take a server connection ahead of the application's.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a connection comes from.
///
/// Leases use a few connections of the store's own, so that they never wait behind handlers that
/// hold the application's pool, and never meet a transaction that one left open.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Application,
    /// The application's pool, for a transaction that is handed to the work.
    Work,
    /// The store's own pool, for reads and for writes other than renewals.
    Own,
    /// The store's own pool for renewals.
    Renewals,
}

/// The application's pool in some library, and the store's own connections beside it.
pub trait Driver: Send + Sync + 'static {
    /// For messages.
    const NAME: &'static str;
    /// Whether the library sends a plain `BEGIN` before the text given to `begin_work`. Some libraries offer no other
    /// way to get their transaction type.
    const LIBRARY_SENDS_BEGIN: bool = false;
    type Dialect: Dialect;
    type Connection: Connection;

    /// A driver that shares only the application's pool with this one.
    fn on_same_pool(&self) -> Self;

    fn acquire(&self, source: Source) -> impl Future<Output = SqlResult<Self::Connection>> + Send;

    /// Connections of [`Source::Own`] that are between two calls.
    fn spares(&self) -> &Spares<Self::Connection>;

    /// An upper bound on the connections that the application's pool has open now. It limits how many dead ones a call
    /// discards.
    fn size(&self) -> u32;

    /// The configured maximum of the application's pool.
    fn max_size(&self) -> usize;

    /// How many connections of its own the store has open.
    fn own_size(&self) -> u32;

    fn is_closed(&self) -> bool;

    /// Why no `Once` should be built on this pool.
    fn config_error(&self) -> Option<ConfigError> {
        None
    }
}

/// A pooled connection in some library. Dropping it returns it to its pool.
pub trait Connection: Send + Sized + 'static {
    /// Whether a text of several statements takes one round trip even if it gives rows.
    const READS_ROWS_OF_SEVERAL_STATEMENTS: bool = true;
    /// Whether [`transaction_depth`](Self::transaction_depth) shows a nested transaction that outlives the work.
    const COUNTS_NESTED_TRANSACTIONS: bool = true;
    type ResultRow: ResultRow;

    /// Runs a statement to its end.
    fn run(&mut self, sql: Sql<'_>) -> impl Future<Output = SqlResult<QueryOutput<Self::ResultRow>>> + Send;

    /// Ends a transaction that the connection's last user left open, or fails if there is one.
    fn end_foreign_transaction(&mut self) -> impl Future<Output = SqlResult<()>> + Send;

    /// Sends `sql`, which opens a transaction.
    fn begin(&mut self, sql: &str) -> impl Future<Output = SqlResult<()>> + Send;

    /// Like `begin`, for the transaction that the work gets. It must go through the library's own bookkeeping, so that
    /// the library makes a savepoint when the work nests a transaction.
    fn begin_work(&mut self, sql: &str) -> impl Future<Output = SqlResult<()>> + Send {
        self.begin(sql)
    }

    /// `begin_work`, and then `run`. A library that can pipeline sends both before it waits.
    fn begin_work_and_run(
        &mut self,
        begin: &str,
        sql: Sql<'_>,
    ) -> impl Future<Output = SqlResult<QueryOutput<Self::ResultRow>>> + Send {
        async {
            self.begin_work(begin).await?;
            self.run(sql).await
        }
    }

    fn commit(&mut self) -> impl Future<Output = SqlResult<()>> + Send;

    /// Rolls back the transaction, if there is one, and any that are nested in it.
    fn roll_back(&mut self) -> impl Future<Output = SqlResult<()>> + Send;

    /// How many transactions are open, as far as the library tells.
    fn transaction_depth(&mut self) -> usize;

    /// Waits until all that was sent has been answered.
    fn ping(&mut self) -> impl Future<Output = SqlResult<()>> + Send;

    /// Keeps the pool from handing the connection out in its present state.
    fn discard(self);

    /// Whether the last rollback found that the library had ended the transaction while the work went on.
    /// Only SeaORM does that.
    fn lost_its_transaction(&self) -> bool {
        false
    }

    /// Queues a rollback without waiting for it. Only SQLite needs it, after a commit that may have been cancelled.
    fn start_rollback(&mut self) {}

    /// Makes every commit on this connection fail, or undoes that. Only SQLite needs it.
    fn block_commits(&mut self, _block: bool) -> impl Future<Output = SqlResult<()>> + Send {
        async { Ok(()) }
    }
}

/// One row that a query returned, in some library.
pub trait ResultRow: Send + Sync + 'static {
    fn width(&self) -> usize;

    fn bytes(&self, column: usize) -> SqlResult<Option<Vec<u8>>>;

    fn integer(&self, column: usize) -> SqlResult<Option<i64>>;
}

/// The first column of the first row.
pub(super) fn first_integer(rows: &[impl ResultRow]) -> SqlResult<Option<i64>> {
    rows.first().map_or(Ok(None), |row| row.integer(0))
}

pub(super) type ResultRowOf<D> = <<D as Driver>::Connection as Connection>::ResultRow;

/// What a connection is asked to run. The text comes from `dialect`, and holds only fixed SQL, a validated table name,
/// numbers and hex digits, so a caller cannot inject any.
#[derive(Debug)]
pub enum Sql<'a> {
    /// One or more statements with no parameters.
    Text(String),
    /// One statement with parameters. A `named` one is cached on the connection. Any other is prepared for this call
    /// only, and behind a pooler must run inside a transaction.
    Prepared { text: Arc<str>, values: Vec<BoundValue<'a>>, named: bool },
}

#[derive(Debug)]
pub struct QueryOutput<R> {
    pub(super) changed: u64,
    pub(super) rows: Vec<R>,
}

impl<R> Default for QueryOutput<R> {
    fn default() -> Self {
        Self { changed: 0, rows: Vec::new() }
    }
}
