//! The SQL stores: one table and one set of steps, in three dialects.

mod batch;
mod dialect;
mod driver;
mod heartbeat;
mod journal;
mod lease;
mod pools;
mod session;
mod survey;
mod transaction;

use std::collections::HashSet;
use std::fmt;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use sqlx::{Database, Pool};

use self::dialect::{Dialect, Statements, journal_table};
use self::driver::{Driver, Sql};
use self::heartbeat::Heartbeats;
use self::pools::{OwnPool, QueuedPool, RENEWAL_CONNECTIONS};
use self::session::{Session, failure};
use super::{Entry, State, StoreError};
use crate::{ConfigError, RecordId};

/// Leaves room for the index's suffix within PostgreSQL's 63 bytes.
const MAX_TABLE_NAME: usize = 48;
const OWN_CONNECTION_WAIT: Duration = Duration::from_millis(250);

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
/// Call [`migrate`](Self::migrate) at start-up, and [`Once::sweep_every`](crate::Once::sweep_every)
/// to delete expired rows. Leases use a few connections beside the pool, with its settings, so that
/// they do not wait behind handlers: at most 14 on PostgreSQL, and 18 on MySQL and SQLite.
pub struct SqlStore<DB: Database> {
    statements: Arc<Statements>,
    local: Arc<Local<DB>>,
}

/// What a store's clones share within their process.
struct Local<DB: Database> {
    application: QueuedPool<DB>,
    own: OwnPool<DB>,
    renewals: OwnPool<DB>,
    /// Set by the first session, and `None` unless the database is a file.
    heartbeats: OnceLock<Option<Heartbeats>>,
    /// Keys in an open transaction, whose duplicates need no connection to be refused.
    running: Mutex<HashSet<RecordId>>,
    /// Where the database has one writer, transactions queue here instead of polling for its lock.
    writer: Arc<tokio::sync::Mutex<()>>,
}

impl<DB: Driver> SqlStore<DB> {
    /// A store in the table `once_records`.
    pub fn new(pool: Pool<DB>) -> Self {
        Self::with(pool, Statements::new::<DB::Dialect>("once_records", true))
    }

    fn with(pool: Pool<DB>, statements: Statements) -> Self {
        let local = Local {
            application: QueuedPool::new(pool),
            own: OwnPool::new(DB::Dialect::CONNECTIONS),
            renewals: OwnPool::new(RENEWAL_CONNECTIONS),
            heartbeats: OnceLock::new(),
            running: Mutex::default(),
            writer: Arc::default(),
        };
        Self { statements: Arc::new(statements), local: Arc::new(local) }
    }

    /// Uses another table. The journal's has the same name, followed by `_journal`.
    ///
    /// # Errors
    /// Unless the name is 1 to 48 lower-case letters, digits and underscores, and starts with a letter.
    pub fn table(self, name: &str) -> Result<Self, ConfigError> {
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        if !(is_plain && name.len() <= MAX_TABLE_NAME && name.starts_with(char::is_lowercase)) {
            let problem = format!("{name:?} must be 1 to {MAX_TABLE_NAME} of a-z, 0-9 and _, and start with a letter");
            return Err(ConfigError::new("table", problem));
        }
        Ok(Self::with(self.pool().clone(), Statements::new::<DB::Dialect>(name, self.statements.prepared)))
    }

    /// The statements that create the records' table, its index and the journal's table, for your own
    /// migrations. Each does nothing if what it creates exists.
    pub fn schema(&self) -> String {
        DB::Dialect::schema(&self.statements.table) + &self.journal_schema()
    }

    fn journal_schema(&self) -> String {
        DB::Dialect::journal_schema(&journal_table(&self.statements.table))
    }

    /// Creates the tables that are missing. Many instances can call this at once, and none needs
    /// the right to create tables once the records' table exists.
    ///
    /// Only steps need the journal's table. So if that alone cannot be created, this logs a warning.
    ///
    /// # Errors
    /// If the database refuses, or has a table of this name with other columns.
    pub async fn migrate(&self) -> Result<(), StoreError> {
        let probe = RecordId::from_bytes([0; 32]);
        let locked = |schema: String| Sql::Text(DB::Dialect::LOCK_MIGRATIONS.to_owned() + &schema);
        let mut session = self.session().await?;
        if session.lookup(&probe).await.is_err() {
            session.send_in_a_transaction(locked(self.schema())).await.map_err(failure)?;
            session.lookup(&probe).await?;
        }
        if !session.has_journal().await.map_err(failure)? {
            match session.send_in_a_transaction(locked(self.journal_schema())).await {
                Err(sqlx::Error::Database(error)) => {
                    tracing::warn!(%error, "the journal's table was not created, so steps will be refused");
                    session.roll_back().await.map_err(failure)?;
                    session.in_transaction = false;
                }
                result => drop(result.map_err(failure)?),
            }
        }
        Ok(())
    }

    fn pool(&self) -> &Pool<DB> {
        &self.local.application.pool
    }

    /// A connection of the application's pool.
    async fn session(&self) -> Result<Session<DB>, StoreError> {
        let mut session = Session::checked(&self.local.application, &self.statements).await?;
        if self.local.heartbeats.get().is_none() {
            let rows = session.fetch_text(DB::Dialect::SELECT_FILE).await.map_err(failure)?;
            let file = rows.first().map_or(Ok(None), |row| DB::bytes(row, 0)).map_err(failure)?;
            self.local.heartbeats.get_or_init(|| file.map(|file| Heartbeats::beside(&String::from_utf8_lossy(&file))));
        }
        Ok(session)
    }

    /// A connection of `own`, or of the application's pool if none comes soon: the server may allow no more.
    async fn own_session(&self, own: &OwnPool<DB>) -> Result<Session<DB>, StoreError> {
        if DB::Dialect::IS_EMBEDDED && self.local.heartbeats.get().is_none() {
            self.session().await?;
        }
        // Another connection to a database that is not a file may lead to another, empty one.
        if self.pool().is_closed() || (DB::Dialect::IS_EMBEDDED && self.heartbeats().is_none()) {
            return self.session().await;
        }
        let own = pin!(Session::own(own.get(self.pool()), &self.statements));
        let fallback = pin!(tokio::time::sleep(OWN_CONNECTION_WAIT).then(|()| self.session().boxed()));
        match select(own, fallback).await {
            Either::Left((Err(_), _)) => self.session().await,
            Either::Right((Err(_), own)) => own.await,
            Either::Left((session, _)) | Either::Right((session, _)) => session,
        }
    }

    fn heartbeats(&self) -> Option<&Heartbeats> {
        self.local.heartbeats.get()?.as_ref()
    }

    /// An owner whose renewal is only waiting for the write lock is still running.
    fn with_heartbeat(&self, mut entry: Entry) -> Entry {
        if let State::Interrupted(owner) = entry.state
            && self.heartbeats().is_some_and(|heartbeats| heartbeats.is_alive(owner))
        {
            entry.state = State::Running(owner);
        }
        entry
    }
}

#[cfg(feature = "postgres")]
impl PostgresStore {
    /// Whether the store prepares its statements, as it does by default.
    ///
    /// Turn it off behind a transaction-mode pooler that does not track them, such as PgBouncer
    /// before 1.21 or without `max_prepared_statements`.
    #[must_use]
    pub fn prepared_statements(self, prepared: bool) -> Self {
        Self::with(
            self.pool().clone(),
            Statements::new::<dialect::postgres::Postgres>(&self.statements.table, prepared),
        )
    }
}

impl<DB: Database> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        Self { statements: self.statements.clone(), local: self.local.clone() }
    }
}

impl<DB: Database> fmt::Debug for SqlStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStore").field("database", &DB::NAME).field("table", &self.statements.table).finish()
    }
}
