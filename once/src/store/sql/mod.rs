//! The SQL stores: a table of keys and a table of journals, in three dialects and for several libraries.
//!
//! `dialect/` writes statements, `driver/` runs them through one library each, and `public/` has the types that users
//! name. `store.rs` serves leases, and `transaction/` serves work that runs in a transaction. Both send their
//! statements through a `Session`, which is one connection taken from a pool.
//!
//! The *application's pool* is the one that the user gave to the store. The store's *own* connections are the few that
//! it opens beside that pool. The *work* is the user's handler, function or step.

mod check;
mod connections;
mod dialect;
pub(crate) mod driver;
mod error;
mod heartbeat;
mod migrate;
#[cfg(feature = "recovery")]
mod outbox;
mod public;
mod reads;
mod schema;
mod session;
mod store;
mod transaction;
mod writes;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::dialect::{Dialect, Statements};
use self::driver::Driver;
use self::heartbeat::Heartbeats;
pub use self::public::*;
use super::Found;
use crate::error::ConfigError;
use crate::format::RecordId;

/// Leaves room for a suffix such as `_expires_at` within PostgreSQL's limit of 63 bytes for a name.
const MAX_TABLE_NAME: usize = 48;

/// What each public SQL store wraps.
#[allow(missing_debug_implementations)]
pub struct TableStore<D> {
    statements: Arc<Statements>,
    local: Arc<LocalState<D>>,
}

/// What a store's clones share within their process.
struct LocalState<D> {
    driver: D,
    back_off: Mutex<connections::BackOff>,
    /// Set when the first connection is taken from the application's pool. It holds `None` unless the database is a
    /// SQLite file.
    heartbeats: OnceLock<Option<Heartbeats>>,
    /// Keys that have an open transaction in this process. A duplicate of one is refused without taking a connection.
    running: Mutex<HashSet<RecordId>>,
    /// On SQLite, transactions wait for this mutex instead of polling for the database's one write lock.
    writer: Arc<tokio::sync::Mutex<()>>,
    /// Limits the use of the application's pool, so it is also shared with the stores that are made from this one.
    unattended_connections: Arc<Semaphore>,
}

impl<D: Driver> TableStore<D> {
    fn new(driver: D) -> Self {
        let permits =
            if D::Dialect::IS_EMBEDDED { 1 } else { (driver.max_size() / 2).clamp(1, Semaphore::MAX_PERMITS) };
        Self::with(driver, Statements::new::<D::Dialect>("once_records", true), Arc::new(Semaphore::new(permits)))
    }

    fn with(driver: D, statements: Statements, unattended_connections: Arc<Semaphore>) -> Self {
        let local = LocalState {
            driver,
            back_off: Mutex::default(),
            heartbeats: OnceLock::new(),
            running: Mutex::default(),
            writer: Arc::default(),
            unattended_connections,
        };
        Self { statements: Arc::new(statements), local: Arc::new(local) }
    }

    /// A store that sends other statements through the same pool of the application's.
    fn with_statements(&self, statements: Statements) -> Self {
        Self::with(self.local.driver.on_same_pool(), statements, self.local.unattended_connections.clone())
    }

    fn table(self, name: &str) -> Result<Self, ConfigError> {
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        if !(is_plain && name.len() <= MAX_TABLE_NAME && name.starts_with(char::is_lowercase)) {
            let problem = format!("{name:?} must be 1 to {MAX_TABLE_NAME} of a-z, 0-9 and _, and start with a letter");
            return Err(ConfigError::new("table", problem));
        }
        Ok(self.with_statements(Statements::new::<D::Dialect>(name, self.statements.are_prepared)))
    }

    #[cfg(any(feature = "postgres", feature = "tokio-postgres"))]
    fn prepared_statements(self, prepared: bool) -> Self {
        self.with_statements(Statements::new::<D::Dialect>(&self.statements.table, prepared))
    }

    fn heartbeats(&self) -> Option<&Heartbeats> {
        self.local.heartbeats.get()?.as_ref()
    }

    /// Makes a lapsed lease count as running if its owner's heartbeat file is current. That owner is alive, and its
    /// renewal is only waiting for SQLite's write lock.
    fn apply_heartbeat(&self, found: &mut Found) {
        if found.record.is_none()
            && found.is_due()
            && self.heartbeats().is_some_and(|beats| beats.is_alive(found.row.owner))
        {
            found.row.due_in = found.elapsed + Duration::from_millis(1);
        }
    }
}

impl<D> Clone for TableStore<D> {
    fn clone(&self) -> Self {
        Self { statements: self.statements.clone(), local: self.local.clone() }
    }
}

#[cfg(all(test, feature = "postgres", feature = "sqlite"))]
mod tests {
    use std::sync::Arc;

    use sqlx::pool::PoolOptions;
    use sqlx::{Postgres, Sqlite};

    use super::TableStore;
    use super::driver::sqlx::{Sqlx, SqlxDatabase};
    use crate::store::transaction::TransactionStore;

    /// The pool is lazy, and never connects.
    fn store<DB: SqlxDatabase>(url: &str, max_connections: u32) -> TableStore<Sqlx<DB>> {
        TableStore::new(Sqlx::new(PoolOptions::new().max_connections(max_connections).connect_lazy(url).unwrap()))
    }

    #[tokio::test]
    async fn unattended_work_gets_half_of_the_pool_or_the_one_writer() {
        for (max_connections, permits) in [(1, 1), (3, 1), (10, 5)] {
            let store = store::<Postgres>("postgres://", max_connections);
            assert_eq!(store.unattended_connections().available_permits(), permits);
        }
        assert_eq!(store::<Sqlite>("sqlite::memory:", 10).unattended_connections().available_permits(), 1);
    }

    #[tokio::test]
    async fn stores_made_from_one_share_its_permits() {
        let first = store::<Postgres>("postgres://", 10);
        let second = first.clone().table("other").unwrap().prepared_statements(false);
        assert!(Arc::ptr_eq(first.unattended_connections(), second.unattended_connections()));
    }
}
