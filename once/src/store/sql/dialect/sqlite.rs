//! SQLite's dialect.

use super::{Begin, BeginOptions, Dialect, SAVEPOINT};
use crate::RecordId;

#[derive(Debug)]
pub struct Sqlite;

impl Dialect for Sqlite {
    // A plain `BEGIN` that has read does not wait for the write lock: it fails at once.
    const BEGIN: &str = "BEGIN IMMEDIATE";
    const LOCK_OR_SKIP: &str = "";
    const SHARE_LOCK: &str = "";
    const SELECT_FILE: &str = "SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE name = 'main' AND file <> ''";
    const NOW: &str = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)";
    const IS_EMBEDDED: bool = true;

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

    fn sweep(table: &str, batch: &str) -> String {
        format!("DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {batch})")
    }

    fn begin(_: &str, key: Option<(&RecordId, String)>, _: &BeginOptions) -> Begin {
        let after = key.map(|(_, lookup)| lookup).unwrap_or_default();
        Begin { begin: format!("{}; {SAVEPOINT}", Self::BEGIN), after, ..Begin::default() }
    }
}
