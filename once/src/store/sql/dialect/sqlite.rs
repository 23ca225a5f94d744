//! SQLite's dialect.

use super::{BeginMessages, BeginOptions, Ddl, Dialect, Risk, SAVEPOINT};
use crate::format::RecordId;

#[derive(Debug)]
pub struct Sqlite;

impl Dialect for Sqlite {
    // Takes the write lock first. After a plain `BEGIN` and a read, a write would fail at once if the lock were taken,
    // instead of waiting.
    const BEGIN_SHORT: &str = "BEGIN IMMEDIATE";
    const SELECT_APPLIED: &str = "SELECT changes();";
    const ADDED_TYPES: [&str; 3] = ["INTEGER", "BLOB", "BLOB"];
    const SELECT_FILE: &str = "SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE name = 'main' AND file <> ''";
    const NOW: &str = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)";
    const GREATEST: &str = "max";
    const IS_EMBEDDED: bool = true;

    fn schema(table: &str) -> String {
        format!(
            r#"CREATE TABLE IF NOT EXISTS "{table}" (
    id BLOB NOT NULL PRIMARY KEY,
    fingerprint BLOB NOT NULL,
    owner BLOB NOT NULL,
    lease_until INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    record BLOB,
    started_at INTEGER,
    status BLOB,
    input BLOB
);
CREATE INDEX IF NOT EXISTS "{table}_expires_at" ON "{table}" (expires_at);
{};
"#,
            create_due_index(table)
        )
    }

    fn select_due_index(table: &str) -> String {
        format!("SELECT 1 FROM pragma_index_list('{table}') WHERE name = '{table}_due'")
    }

    fn add_due_index(table: &str) -> Vec<Ddl> {
        vec![Ddl::Text(create_due_index(table))]
    }

    fn journal_schema(table: &str) -> String {
        format!(
            r#"CREATE TABLE IF NOT EXISTS "{table}" (
    id BLOB NOT NULL,
    owner BLOB NOT NULL,
    entry_number INTEGER NOT NULL,
    entry BLOB NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
);
"#
        )
    }

    fn select_column(table: &str, column: &str) -> String {
        format!("SELECT 1 FROM pragma_table_info('{table}') WHERE name = '{column}'")
    }

    fn risks(_: &str) -> Vec<Risk> {
        vec![
            Risk::new(
                "persistence",
                "FROM pragma_database_list WHERE name = 'main' AND file = ''",
                "the database is not a file, so its records end with its connection; use a file",
            ),
            Risk::new(
                "journal_mode",
                "FROM pragma_journal_mode, pragma_synchronous WHERE journal_mode IN ('off', 'memory') OR (journal_mode <> 'wal' AND synchronous < 3)",
                "with this `journal_mode`, a power failure can lose records; use WAL",
            ),
            Risk::new(
                "synchronous",
                "FROM pragma_synchronous WHERE synchronous < 2",
                "a power failure can lose records; set `synchronous` to FULL",
            ),
        ]
    }

    fn sweep(table: &str, batch: &str) -> String {
        format!("DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {batch})")
    }

    fn begin(_: &str, key: Option<(&RecordId, impl FnOnce() -> String)>, _: &BeginOptions, _: bool) -> BeginMessages {
        let after = key.map(|(_, lookup)| lookup()).unwrap_or_default();
        BeginMessages { begin: format!("{}; {SAVEPOINT}", Self::BEGIN_SHORT), after, ..BeginMessages::default() }
    }
}

fn create_due_index(table: &str) -> String {
    format!(r#"CREATE INDEX IF NOT EXISTS "{table}_due" ON "{table}" (lease_until, id) WHERE record IS NULL"#)
}
