//! The stores on a sqlx pool.

use std::fmt;

use sqlx::{Database, Pool};

use crate::store::sql::TableStore;
use crate::store::sql::driver::sqlx::{Sqlx, SqlxDatabase};

/// Keeps records in PostgreSQL.
///
/// ```no_run
/// use once::{Once, store::PostgresStore};
///
/// # async fn start() -> Result<(), once::BoxError> {
/// let store = PostgresStore::new(sqlx::PgPool::connect("postgres://localhost/shop").await?);
/// store.migrate().await?;
/// Once::builder().store(store).build()?.install()?;
/// # Ok(()) }
/// ```
#[cfg(feature = "postgres")]
pub type PostgresStore = SqlStore<sqlx::Postgres>;

/// Keeps records in SQLite.
///
/// ```no_run
/// use once::{Once, store::SqliteStore};
///
/// # #[tokio::main] async fn main() -> Result<(), once::BoxError> {
/// let store = SqliteStore::new(sqlx::SqlitePool::connect("sqlite://shop.db?mode=rwc").await?);
/// store.migrate().await?;
/// Once::builder().store(store).build()?.install()?;
/// # Ok(()) }
/// ```
#[cfg(feature = "sqlite")]
pub type SqliteStore = SqlStore<sqlx::Sqlite>;

/// Keeps records in MySQL or MariaDB.
#[cfg(feature = "mysql")]
pub type MySqlStore = SqlStore<sqlx::MySql>;

/// Keeps records in one table and journals in a second, through your sqlx pool. Use it by one of its aliases:
/// `PostgresStore`, `SqliteStore` or `MySqlStore`.
///
/// Call [`migrate`](Self::migrate) at start-up. Expired rows are [swept](crate::OnceBuilder::auto_sweep) while
/// it is in use. Leases use a few connections beside the pool, with its settings, so that
/// they do not wait behind handlers: at most 14 on PostgreSQL, and 18 on MySQL and SQLite.
pub struct SqlStore<DB: Database> {
    inner: TableStore<Sqlx<DB>>,
}

impl<DB: SqlxDatabase> SqlStore<DB> {
    /// A store in the table `once_records`.
    pub fn new(pool: Pool<DB>) -> Self {
        Self { inner: TableStore::new(Sqlx::new(pool)) }
    }

    table_methods!();
}

#[cfg(feature = "postgres")]
impl PostgresStore {
    prepared_statements!();
}

impl<DB: SqlxDatabase> crate::store::Store for SqlStore<DB> {
    crate::store::forward_store!(|store| store.inner);
}

impl<DB: Database> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone() }
    }
}

impl<DB: Database> fmt::Debug for SqlStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStore").field("database", &DB::NAME).field("table", &self.inner.statements.table).finish()
    }
}
