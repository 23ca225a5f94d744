//! PostgreSQL's dialect.

mod batches;
mod functions;
mod job_function;
mod liveness;
mod migration;

use std::time::Duration;

use super::{
    BatchStatements, BeginMessages, BeginOptions, ConcurrentBuild, Ddl, Dialect, Functions, JobFunction, Risk,
    SAVEPOINT, SliceSize, level,
};
use crate::format::{FramedHash, RecordId};
use crate::store::millis;
use crate::store::transaction::Isolation;

/// Saves the role and the search path, which the work may change with `SET LOCAL`, as for row-level security.
/// `USE_STORE_SETTINGS` restores them.
const SAVE_SETTINGS: &str = "set_config('once.role', current_setting('role'), true), \
    set_config('once.path', current_setting('search_path'), true)";

const DUE_INDEX: &str = "(lease_until, id) WHERE record IS NULL";

#[derive(Debug)]
pub struct Postgres;

impl Dialect for Postgres {
    const KEEP_MIGRATION_LOCK: &str = migration::KEEP_LOCK;
    const LIMIT_TABLE_LOCKS: &str = migration::LIMIT_TABLE_LOCKS;
    const CONCURRENT_BUILD: Option<ConcurrentBuild> = Some(migration::CONCURRENT_BUILD);
    const BEGIN_SHORT: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '2s'";
    // PostgreSQL runs the statements of one message as an implicit transaction, so no `BEGIN` or `COMMIT` is needed.
    const ONE_MESSAGE: (&str, &str) = ("SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "");
    // This lock blocks a change of owner, which takes `FOR UPDATE`. It does not block a renewal, which takes `FOR NO
    // KEY UPDATE`.
    const SHARE_LOCK: &str = " FOR KEY SHARE";
    const ADDED_TYPES: [&str; 3] = ["BIGINT", "BYTEA", "BYTEA"];
    const CONNECTIONS: u32 = 12;
    const CONCURRENCY: usize = 4;
    const BEGIN_CHECKS_CONNECTION: bool = true;
    const NOW: &str = "(date_part('epoch', statement_timestamp()) * 1000)::bigint";

    const USE_STORE_SETTINGS: &str = "SELECT set_config('once.work_role', current_setting('role'), true), \
        set_config('once.work_path', current_setting('search_path'), true), \
        set_config('role', current_setting('once.role'), true), \
        set_config('search_path', current_setting('once.path'), true) \
        WHERE current_setting('role') <> current_setting('once.role') \
        OR current_setting('search_path') <> current_setting('once.path')";
    const USE_WORK_SETTINGS: &str = "SELECT set_config('role', current_setting('once.work_role'), true), \
        set_config('search_path', current_setting('once.work_path'), true)";

    fn placeholder(position: usize) -> String {
        format!("${position}")
    }

    fn bytes_literal(hex: &str) -> String {
        format!(r"E'\\x{hex}'::bytea")
    }

    fn schema(table: &str) -> String {
        format!(
            r#"CREATE TABLE IF NOT EXISTS "{table}" (
    id BYTEA PRIMARY KEY,
    fingerprint BYTEA NOT NULL,
    owner BYTEA NOT NULL,
    lease_until BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    record BYTEA,
    started_at BIGINT,
    status BYTEA,
    input BYTEA
);
CREATE INDEX IF NOT EXISTS "{table}_expires_at" ON "{table}" (expires_at);
CREATE INDEX IF NOT EXISTS "{table}_due" ON "{table}" {DUE_INDEX};
"#
        )
    }

    fn journal_schema(table: &str) -> String {
        format!(
            r#"CREATE TABLE IF NOT EXISTS "{table}" (
    id BYTEA NOT NULL,
    owner BYTEA NOT NULL,
    entry_number BIGINT NOT NULL,
    entry BYTEA NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
);
"#
        )
    }

    fn select_column(table: &str, column: &str) -> String {
        format!(
            "SELECT 1 FROM pg_attribute WHERE attrelid = to_regclass('\"{table}\"') AND attname = '{column}' \
             AND has_table_privilege(attrelid, 'SELECT') AND has_table_privilege(attrelid, 'INSERT') \
             AND has_table_privilege(attrelid, 'UPDATE') AND has_table_privilege(attrelid, 'DELETE')"
        )
    }

    fn select_journal(table: &str) -> String {
        migration::select_journal(table)
    }

    fn add_journal(table: &str) -> Vec<Ddl> {
        migration::add_journal(table)
    }

    fn select_due_index(table: &str) -> String {
        migration::select_due_index(table)
    }

    fn add_due_index(table: &str) -> Vec<Ddl> {
        migration::add_due_index(table)
    }

    /// A lock is needed because `CREATE .. IF NOT EXISTS` can fail when two instances race. The lock's number is "once"
    /// in ASCII.
    fn select_if_migrations_are_locked(_: &str) -> String {
        "SELECT 1 WHERE NOT pg_try_advisory_xact_lock(1869505381)".to_owned()
    }

    fn select_blockers(table: &str) -> Option<String> {
        Some(migration::select_blockers(table))
    }

    /// The subquery hides the limit from the planner. If it saw a limit above the number of rows that its statistics
    /// expect, it would read and sort every matching row.
    fn limit(rows: usize) -> String {
        format!("LIMIT (SELECT {rows})")
    }

    fn end_if_idle(lease: Duration) -> String {
        format!("SET LOCAL idle_in_transaction_session_timeout = {}", millis(lease).clamp(1, 3_600_000))
    }

    fn batches(table: &str, journal: &str) -> Option<[BatchStatements; 2]> {
        Some([SliceSize::One, SliceSize::Many].map(|size| batches::new(table, journal, size)))
    }

    fn risks(table: &str) -> Vec<Risk> {
        vec![
            Risk::new(
                "synchronous_commit",
                "WHERE current_setting('synchronous_commit') = 'off'",
                "`synchronous_commit` is off, so a crash loses the latest records; turn it on",
            ),
            Risk::new(
                "fsync",
                "WHERE current_setting('fsync') = 'off'",
                "`fsync` is off, so a crash of the host can lose any record; turn it on",
            ),
            Risk::new("replica", "WHERE pg_is_in_recovery()", "this server is a replica; connect to the primary"),
            Risk::new(
                "unlogged",
                &format!("FROM pg_class WHERE oid = to_regclass('\"{table}\"') AND relpersistence <> 'p'"),
                "the table is unlogged, so a crash empties it; use `ALTER TABLE .. SET LOGGED`",
            ),
        ]
    }

    fn sweep(table: &str, batch: &str) -> String {
        format!(
            "DELETE FROM {table} WHERE id = ANY (ARRAY (SELECT id FROM {table} WHERE {batch} FOR UPDATE SKIP LOCKED))"
        )
    }

    fn functions(table: &str) -> Option<Functions> {
        Some(functions::new(table))
    }

    fn job_function(table: &str) -> Option<JobFunction> {
        Some(job_function::new(table))
    }

    fn add_functions(table: &str, create: &str) -> Vec<Ddl> {
        vec![migration::use_schema_of(table), Ddl::Text(create.to_owned())]
    }

    fn begin(
        table: &str,
        key: Option<(&RecordId, impl FnOnce() -> String)>,
        options: &BeginOptions,
        is_begun: bool,
    ) -> BeginMessages {
        let level = options.isolation.map_or("", level);
        // `NOT DEFERRABLE` is the default, and is set only as a check. Setting it fails in a savepoint or after a
        // query, so it fails if the connection's last user left a transaction open and did anything in it.
        let begin = format!("{} {level} NOT DEFERRABLE", if is_begun { "SET TRANSACTION" } else { "BEGIN" });
        let begin_with_liveness =
            || format!("{begin}; SELECT {}", liveness::for_transaction(format!("{}::bigint", millis(options.lease))));
        let Some((id, lookup)) = key else {
            return BeginMessages {
                begin: format!("{}, {SAVE_SETTINGS}; {SAVEPOINT}", begin_with_liveness()),
                ..BeginMessages::default()
            };
        };
        let lock_number = lock_number(table, id);
        if matches!(options.isolation, None | Some(Isolation::ReadCommitted)) {
            return BeginMessages { begin, lock_number: Some(lock_number), ..BeginMessages::default() };
        }
        // At higher levels a lookup in the transaction would use a snapshot from before the lock,
        // and its predicate lock would make unrelated keys fail each other. So the lookup comes
        // first, and a trial insert, which sees past the snapshot, confirms that the key is free.
        let now = Self::NOW;
        let lock = try_lock(table, &format!("'{lock_number}'::bigint"));
        let id = Self::bytes_literal(&id.to_string());
        let after = format!(
            "SELECT {lock}::int::bigint, {SAVE_SETTINGS}; {SAVEPOINT}; \
             INSERT INTO \"{table}\" AS _old (id, fingerprint, owner, lease_until, expires_at) \
             SELECT {id}, '', '', 0, 0 WHERE {lock} ON CONFLICT (id) DO UPDATE SET lease_until = 0 \
             WHERE _old.expires_at <= {now} OR (_old.record IS NULL AND _old.lease_until <= {now}) RETURNING 1::bigint; \
             ROLLBACK TO {SAVEPOINT}"
        );
        BeginMessages { before: lookup(), begin: begin_with_liveness(), after, checks: 2, lock_number: None }
    }
}

#[cfg(any(feature = "diesel-async", feature = "tokio-postgres"))]
pub(crate) const SELECT_ROLE_AND_PATH: &str =
    "SELECT convert_to(current_setting('role'), 'UTF8'), convert_to(current_setting('search_path'), 'UTF8')";

/// Sets the role and search path that [`SELECT_ROLE_AND_PATH`] gave. A setting that is already right is not set, since
/// behind a pooler other clients would inherit it.
#[cfg(any(feature = "diesel-async", feature = "tokio-postgres"))]
pub(crate) fn use_role_and_path(role: &[u8], search_path: &[u8]) -> String {
    let set = |name: &str, value: &[u8]| {
        let value = format!("convert_from({}, 'UTF8')", Postgres::bytes_literal(&hex::encode(value)));
        format!("SELECT set_config('{name}', {value}, false) WHERE current_setting('{name}') <> {value};")
    };
    set("role", role) + &set("search_path", search_path)
}

/// Divides by zero if the connection was already in a transaction, which its last user left open.
#[cfg(any(feature = "diesel-async", feature = "tokio-postgres"))]
pub(crate) const FAIL_IN_A_TRANSACTION: &str = "SELECT 1 / (statement_timestamp() = transaction_timestamp())::int";

/// Splits text into statements, for libraries that give rows only for a lone statement. No literal of this dialect has
/// a semicolon.
#[cfg(any(feature = "diesel-async", feature = "sea-orm"))]
pub(crate) fn each_statement(text: &str) -> impl Iterator<Item = &str> + Send {
    text.split(';').map(str::trim).filter(|statement| !statement.is_empty())
}

/// Whether to ask for a statement's rows or for its count of changes, in libraries that give only one of them. The
/// store never reads both.
#[cfg(any(feature = "diesel-async", feature = "sea-orm"))]
pub(crate) fn gives_rows(statement: &str) -> bool {
    statement.starts_with("SELECT ") || statement.starts_with("WITH ") || statement.contains(" RETURNING ")
}

/// Earlier releases compute the same number, so that their transactions and this one's keep each other out.
fn lock_number(table: &str, id: &RecordId) -> i64 {
    let digest = FramedHash::default().field(table).fixed(*id.as_bytes()).finish();
    i64::from_be_bytes(std::array::from_fn(|at| digest[at]))
}

/// An expression that tries a key's advisory lock. Advisory locks are shared by the whole database, so the table's
/// OID is mixed in to keep tables of one name in different schemas apart.
fn try_lock(table: &str, lock_number: &str) -> String {
    format!("pg_try_advisory_xact_lock({lock_number} # '\"{table}\"'::regclass::oid::bigint)")
}
