//! SQLite's dialect.

use std::time::Duration;

use sqlx::sqlite::SqliteTransactionManager;
use sqlx::{Connection, Sqlite, SqliteConnection};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Begun, Dialect, Driver, SAVEPOINT, driver, trusted};
use super::session::bytes;
use super::statements::Statements;
use crate::{Isolation, RecordId};

/// A deferred transaction that has read fails at once when it must wait to write.
const BEGIN: &str = "BEGIN IMMEDIATE";

driver!(Sqlite);

impl Dialect for Sqlite {
    const NOW: &'static str = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)";
    const EMBEDDED: bool = true;

    fn schema(table: &str) -> String {
        format!(
            r#"CREATE TABLE IF NOT EXISTS "{table}" (
    id BLOB NOT NULL PRIMARY KEY,
    fingerprint BLOB NOT NULL,
    owner BLOB NOT NULL,
    lease_until INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    record BLOB
);
CREATE INDEX IF NOT EXISTS "{table}_expires_at" ON "{table}" (expires_at);
"#
        )
    }

    async fn create(connection: &mut SqliteConnection, schema: String) -> sqlx::Result<()> {
        let mut transaction = connection.begin_with(BEGIN).await?;
        Self::execute(&mut transaction, trusted(schema), &[]).await?;
        transaction.commit().await
    }

    async fn file(connection: &mut SqliteConnection) -> sqlx::Result<Option<String>> {
        let sql = "SELECT file FROM pragma_database_list WHERE name = 'main' AND file <> ''";
        sqlx::query_scalar(sql).fetch_optional(connection).await
    }

    fn sweep(table: &str, batch: &str) -> String {
        format!("DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {batch})")
    }

    async fn begin(
        connection: &mut SqliteConnection,
        statements: &Statements,
        id: Option<&RecordId>,
        _: Option<Isolation>,
        _: Duration,
    ) -> sqlx::Result<Begun> {
        SqliteTransactionManager::begin(connection, Some(trusted(format!("{BEGIN}; {SAVEPOINT}")))).await?;
        // Some errors end the whole transaction, and the work's later writes must not stand alone.
        connection.lock_handle().await?.set_commit_hook(|| false);
        let Some(id) = id else { return Ok(Begun::KEYLESS) };
        let rows = Self::fetch(connection, statements.lookup.prepared.clone(), &[bytes(id.as_bytes())]).await?;
        Ok(Begun { locked: true, row: rows.first().map(Self::decode).transpose()? })
    }

    async fn allow_commit(connection: &mut SqliteConnection) -> sqlx::Result<()> {
        connection.lock_handle().await?.remove_commit_hook();
        Ok(())
    }

    async fn reset(connection: &mut SqliteConnection, _: &Statements, _: Option<&RecordId>) -> sqlx::Result<()> {
        Self::allow_commit(connection).await
    }
}
