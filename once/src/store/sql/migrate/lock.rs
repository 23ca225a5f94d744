//! The lock that lets one instance at a time change the tables.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::store::sql::dialect::Dialect;
use crate::store::sql::driver::Driver;
use crate::store::sql::error::SqlResult;
use crate::store::sql::session::Session;

const POLL: Duration = Duration::from_millis(25);
/// A longer wait for the lock is logged. Instances that merely start together wait less than this.
const LONG_WAIT: Duration = Duration::from_secs(1);

impl<D: Driver> Session<D> {
    /// Begins a transaction that holds the migration lock, and returns whether that took longer than `LONG_WAIT`. It
    /// polls, because the lock's holder may be running `CREATE INDEX CONCURRENTLY`, which would wait for a statement
    /// that is blocked on the lock.
    pub(super) async fn lock_migrations(&mut self) -> SqlResult<bool> {
        let table = self.statements.table.clone();
        let started = Instant::now();
        let mut took_long = false;
        self.is_altered |= D::Dialect::MIGRATION_ALTERS_CONNECTION;
        loop {
            self.begin(D::Dialect::BEGIN_SHORT).await?;
            if !self.gives_a_row(&D::Dialect::select_if_migrations_are_locked(&table)).await? {
                return Ok(took_long);
            }
            self.commit_migration().await?;
            if !took_long && started.elapsed() > LONG_WAIT {
                tracing::warn!(table, "the migration waits for another instance's");
                took_long = true;
            }
            sleep(POLL).await;
        }
    }

    pub(super) async fn commit_migration(&mut self) -> SqlResult<()> {
        self.commit().await?;
        self.in_transaction = false;
        Ok(())
    }

    pub(super) async fn roll_back_migration(&mut self) -> SqlResult<()> {
        self.roll_back().await?;
        self.in_transaction = false;
        Ok(())
    }
}
