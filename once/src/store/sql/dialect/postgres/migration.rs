//! PostgreSQL's changes to the tables. An unqualified name can resolve to any schema on the search path, so each
//! statement first finds the table of records, and works in that table's schema.

use super::{DUE_INDEX, Postgres};
use crate::store::sql::dialect::{ConcurrentBuild, Ddl, Dialect, journal_table};

/// Lifts the timeouts in the transaction that holds the migration lock. `transaction_timeout` is set through
/// `pg_settings`, since servers before version 17 lack it. That `SELECT` must not come last: as Diesel sends it, it
/// keeps its snapshot until the next statement, and a concurrent index build would wait for that snapshot for ever.
pub(super) const KEEP_LOCK: &str = "SELECT set_config(name, '0', true) FROM pg_settings WHERE name = 'transaction_timeout'; \
    SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0";

/// The lock timeout is just over the default `deadlock_timeout` of 1 s, because autovacuum yields only to a statement
/// that has waited that long. The second setting frees the table's lock if this client stops.
pub(super) const LIMIT_TABLE_LOCKS: &str =
    "SET LOCAL lock_timeout = '1200ms'; SET LOCAL idle_in_transaction_session_timeout = '10s'";

pub(super) const CONCURRENT_BUILD: ConcurrentBuild = ConcurrentBuild {
    select_if_timeouts: "SELECT 1 FROM pg_settings \
        WHERE name IN ('statement_timeout', 'lock_timeout', 'transaction_timeout') AND setting <> '0'",
    lift_timeouts: "SELECT set_config(name, '0', false) FROM pg_settings \
        WHERE name IN ('statement_timeout', 'lock_timeout', 'transaction_timeout')",
    select_backend_pid: "SELECT pg_backend_pid()::bigint",
};

fn oid(table: &str) -> String {
    format!("to_regclass('\"{table}\"')")
}

/// Gives a row if the table has a usable journal. A journal in a schema with another table of records of this name does
/// not count: it belongs to that table, whose sweeps would delete this table's entries.
pub(super) fn select_journal(table: &str) -> String {
    format!(
        "{} AND NOT EXISTS (SELECT FROM pg_class _journal JOIN pg_class _other USING (relnamespace) \
         WHERE _journal.oid = attrelid AND _other.relname = '{table}' AND _other.oid <> {})",
        Postgres::select_column(&journal_table(table), "entry_number"),
        oid(table)
    )
}

/// Puts the table's schema first on the search path, so that what this transaction creates is beside the table.
pub(super) fn use_schema_of(table: &str) -> Ddl {
    Ddl::Text(format!(
        "SELECT set_config('search_path', concat_ws(',', relnamespace::regnamespace, current_setting('search_path')), true) \
         FROM pg_class WHERE oid = {}",
        oid(table)
    ))
}

/// Creates the journal in the table's schema. Then it copies this table's entries from any journal of the same name in
/// another schema on the search path, which the table may have been using.
pub(super) fn add_journal(table: &str) -> Vec<Ddl> {
    let journal = journal_table(table);
    let copy = format!(
        r#"INSERT INTO "{journal}" SELECT id, owner, entry_number, entry FROM %s JOIN "{table}" USING (id, owner) ON CONFLICT DO NOTHING"#
    );
    let select_copies = format!(
        "SELECT convert_to(format('{copy}', _shared.oid::regclass), 'UTF8') \
         FROM pg_class _shared JOIN pg_namespace _schema ON _schema.oid = relnamespace \
         WHERE relname = '{journal}' AND _shared.oid <> {} AND nspname = ANY (current_schemas(false))",
        oid(&journal)
    );
    vec![use_schema_of(table), Ddl::Text(Postgres::journal_schema(&journal)), Ddl::Selected(select_copies)]
}

/// Describes the server processes that block a change to the table. Their query text is left out, since it may hold a
/// user's data.
pub(super) fn select_blockers(table: &str) -> String {
    format!(
        "SELECT convert_to(format('process %s (user %L, application %L, transaction since %L)', \
         pid, usename, application_name, xact_start), 'UTF8') FROM pg_stat_activity WHERE pid IN \
         (SELECT unnest(pg_blocking_pids(pid)) FROM pg_locks WHERE relation = {} \
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
         AND mode IN ('ShareUpdateExclusiveLock', 'AccessExclusiveLock')) ORDER BY pid",
        oid(table)
    )
}

fn from_due_index(table: &str) -> String {
    format!(
        "FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = {} AND relname = '{table}_due'",
        oid(table)
    )
}

pub(super) fn select_due_index(table: &str) -> String {
    format!("SELECT 1 {} AND indisvalid", from_due_index(table))
}

/// First drops the invalid index that an interrupted build leaves behind.
pub(super) fn add_due_index(table: &str) -> Vec<Ddl> {
    let drop = "format('DROP INDEX CONCURRENTLY IF EXISTS %s.%I', relnamespace::regnamespace, relname)";
    vec![
        Ddl::Selected(format!("SELECT convert_to({drop}, 'UTF8') {} AND NOT indisvalid", from_due_index(table))),
        Ddl::Text(format!(r#"CREATE INDEX CONCURRENTLY "{table}_due" ON "{table}" {DUE_INDEX}"#)),
    ]
}
