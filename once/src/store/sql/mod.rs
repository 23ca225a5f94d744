//! The SQL stores: one table and one set of steps, in three dialects and for several libraries.

mod batch;
mod check;
mod connections;
mod dialect;
pub(crate) mod driver;
mod error;
mod heartbeat;
mod journal;
mod lease;
mod public;
mod session;
mod survey;
mod transaction;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use self::dialect::{Dialect, Statements, journal_table};
use self::driver::{Driver, Sql};
use self::error::failure;
use self::heartbeat::Heartbeats;
pub use self::public::*;
use super::{Entry, State, StoreError};
use crate::{ConfigError, RecordId};

/// Leaves room for the index's suffix within PostgreSQL's 63 bytes.
const MAX_TABLE_NAME: usize = 48;

/// What each public SQL store wraps.
#[allow(missing_debug_implementations)]
pub struct TableStore<D> {
    statements: Arc<Statements>,
    local: Arc<Local<D>>,
}

/// What a store's clones share within their process.
struct Local<D> {
    driver: D,
    back_off: Mutex<connections::BackOff>,
    /// Set by the first session, and `None` unless the database is a file.
    heartbeats: OnceLock<Option<Heartbeats>>,
    /// Keys in an open transaction, whose duplicates need no connection to be refused.
    running: Mutex<HashSet<RecordId>>,
    /// Where the database has one writer, transactions queue here instead of polling for its lock.
    writer: Arc<tokio::sync::Mutex<()>>,
}

impl<D: Driver> TableStore<D> {
    fn new(driver: D) -> Self {
        Self::with(driver, Statements::new::<D::Dialect>("once_records", true))
    }

    fn with(driver: D, statements: Statements) -> Self {
        let local = Local {
            driver,
            back_off: Mutex::default(),
            heartbeats: OnceLock::new(),
            running: Mutex::default(),
            writer: Arc::default(),
        };
        Self { statements: Arc::new(statements), local: Arc::new(local) }
    }

    fn table(self, name: &str) -> Result<Self, ConfigError> {
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        if !(is_plain && name.len() <= MAX_TABLE_NAME && name.starts_with(char::is_lowercase)) {
            let problem = format!("{name:?} must be 1 to {MAX_TABLE_NAME} of a-z, 0-9 and _, and start with a letter");
            return Err(ConfigError::new("table", problem));
        }
        Ok(Self::with(self.local.driver.on_same_pool(), Statements::new::<D::Dialect>(name, self.statements.prepared)))
    }

    #[cfg(any(feature = "postgres", feature = "tokio-postgres"))]
    fn prepared_statements(self, prepared: bool) -> Self {
        Self::with(self.local.driver.on_same_pool(), Statements::new::<D::Dialect>(&self.statements.table, prepared))
    }

    fn schema(&self) -> String {
        D::Dialect::schema(&self.statements.table) + &self.journal_schema()
    }

    fn journal_schema(&self) -> String {
        D::Dialect::journal_schema(&journal_table(&self.statements.table))
    }

    async fn migrate(&self) -> Result<(), StoreError> {
        let probe = RecordId::from_bytes([0; 32]);
        let locked = |schema: String| Sql::Text(D::Dialect::LOCK_MIGRATIONS.to_owned() + &schema);
        let mut session = self.session().await?;
        if session.lookup(&probe).await.is_err() {
            session.send_in_a_transaction(locked(self.schema())).await.map_err(failure)?;
            session.lookup(&probe).await?;
        }
        if !session.has_journal().await.map_err(failure)? {
            match session.send_in_a_transaction(locked(self.journal_schema())).await {
                Err(error) if error.is_from_server() => {
                    tracing::warn!(error = %error.source, "the journal's table was not created, so steps will be refused");
                    session.roll_back().await.map_err(failure)?;
                    session.in_transaction = false;
                }
                result => drop(result.map_err(failure)?),
            }
        }
        Ok(())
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

impl<D> Clone for TableStore<D> {
    fn clone(&self) -> Self {
        Self { statements: self.statements.clone(), local: self.local.clone() }
    }
}
