//! PostgreSQL's dialect.

use super::params::Param::{Fingerprint, Id, Lease, Number, Owner, Record, Retention, Ttl};
use super::{Begin, BeginOptions, Dialect, Risk, SAVEPOINT, level};
use crate::format::FramedHash;
use crate::store::batch::CallKind;
use crate::store::millis;
use crate::{Isolation, RecordId};

/// The work may change these with `SET LOCAL`, as row-level security does.
const SAVE_SETTINGS: &str = "set_config('once.role', current_setting('role'), true), \
    set_config('once.path', current_setting('search_path'), true)";

/// A condition that is always true. An insert cannot skip a row that another session is writing, so it gives up soon.
const SHORT_LOCK_WAIT: &str = "(SELECT set_config('lock_timeout', '200ms', true)) IS NOT NULL";

/// Divides by zero if the connection was already in a transaction, which its last user left open.
const FAIL_UNLESS_NEW: &str = "1 / (statement_timestamp() = transaction_timestamp())::int";

#[derive(Debug)]
pub struct Postgres;

impl Dialect for Postgres {
    // `IF NOT EXISTS` alone fails when two sessions race. The number is "once" in ASCII.
    const LOCK_MIGRATIONS: &str = "SELECT pg_advisory_xact_lock(1869505381);";
    const BEGIN_TRANSFER: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '200ms'";
    const SHARE_LOCK: &str = " FOR SHARE";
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
    record BYTEA
);
CREATE INDEX IF NOT EXISTS "{table}_expires_at" ON "{table}" (expires_at);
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

    fn lookup_or_insert(table: &str, lookup: &str, row: &str, columns: &str) -> Option<String> {
        // A replay only reads: the upsert would lock its row even when it changes nothing.
        // No table name starts with an underscore, so these cannot hide it.
        Some(format!(
            "WITH _found AS ({lookup}), _won AS (INSERT INTO {table} AS _old {row} WHERE NOT EXISTS (SELECT FROM _found) AND {SHORT_LOCK_WAIT} \
             ON CONFLICT (id) DO UPDATE SET fingerprint = excluded.fingerprint, owner = excluded.owner, \
             lease_until = excluded.lease_until, expires_at = excluded.expires_at, record = NULL \
             WHERE _old.expires_at <= {now} RETURNING {columns}) \
             SELECT * FROM _found UNION ALL SELECT * FROM _won",
            now = Self::NOW
        ))
    }

    fn batch(table: &str, journal: &str, kind: CallKind) -> Option<String> {
        let (now, running, locked) = (Self::NOW, running_row_of_call(table), locked_rows(table));
        let leases = [format!("{Lease}"), format!("{Retention}")];
        Some(match kind {
            CallKind::Renew => format!(
                "{} UPDATE {table} _row SET lease_until = {now} + lease, expires_at = {now} + retention FROM {locked}",
                calls(", lease, retention", &leases)
            ),
            CallKind::Complete => format!("{} {}", completion_calls(), complete_rows(table)),
            // Two entries of one key can share a batch, so the answer has the number too.
            CallKind::Append => format!(
                "{}, _added AS (INSERT INTO {journal} (id, owner, entry_number, entry) SELECT id, owner, number, bytes \
                 FROM _call, LATERAL (SELECT {running} FOR SHARE SKIP LOCKED) _locked WHERE {SHORT_LOCK_WAIT} \
                 ON CONFLICT DO NOTHING RETURNING id, owner, entry_number) \
                 SELECT * FROM _added UNION ALL SELECT NULL, NULL, pg_relation_size('{journal}')",
                calls(", number, bytes", &[format!("{Number}"), format!("{Record}")])
            ),
            CallKind::Release => format!(
                "{}, _gone AS (DELETE FROM {table} _row USING {locked}) \
                 SELECT * FROM _gone UNION ALL SELECT id, owner FROM _call WHERE (SELECT 1 {running}) IS NULL",
                calls("", &[])
            ),
            // Inserts go in order of id, so that two instances cannot deadlock. The last row has the table's size.
            CallKind::Claim => format!(
                "{}, _won AS (INSERT INTO {table} (id, owner, fingerprint, lease_until, expires_at) \
                 SELECT id, owner, fingerprint, {now} + lease, {now} + retention FROM _call WHERE {SHORT_LOCK_WAIT} \
                 ORDER BY id ON CONFLICT (id) DO NOTHING RETURNING fingerprint, owner, lease_until - {now}, record, id) \
                 SELECT * FROM _won \
                 UNION ALL SELECT fingerprint, owner, lease_until - {now}, record, id FROM {table} \
                 WHERE id = ANY (ARRAY (SELECT id FROM _call EXCEPT SELECT id FROM _won)) AND expires_at > {now} \
                 UNION ALL SELECT NULL, NULL, pg_relation_size('{table}'), NULL, NULL",
                calls(", lease, retention, fingerprint", &[&leases[..], &[format!("{Fingerprint}")]].concat())
            ),
        })
    }

    fn complete_batch_with_journal(table: &str, journal: &str) -> Option<String> {
        Some(format!(
            "{}, _done AS ({}), _gone AS (DELETE FROM {journal} \
             WHERE id = ANY (ARRAY (SELECT id FROM _done))) SELECT * FROM _done",
            completion_calls(),
            complete_rows(table)
        ))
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

    fn select_after_lock(table: &str, lookup: &str) -> Option<String> {
        Some(format!(
            "SELECT _entry.*, current_setting('once.locked')::bool::int::bigint, pg_relation_size('{table}'), {SAVE_SETTINGS}, {} \
             FROM (SELECT) _one LEFT JOIN ({lookup}) _entry ON true",
            watch_client(&Lease.to_string())
        ))
    }

    fn begin(table: &str, key: Option<(&RecordId, String)>, options: &BeginOptions, is_begun: bool) -> Begin {
        let level = options.isolation.map_or("", level);
        let begin = match is_begun {
            // `NOT DEFERRABLE` is the default. Setting it fails in a savepoint or after a query, and so in
            // a transaction that the connection's last user left open.
            true => format!("SET TRANSACTION {level} NOT DEFERRABLE; SELECT 1"),
            false => format!("BEGIN {level}; SELECT {FAIL_UNLESS_NEW}"),
        };
        let watching = || format!("{begin}, {}", watch_client(&format!("{}::bigint", millis(options.lease))));
        let Some((id, lookup)) = key else {
            return Begin { begin: format!("{}, {SAVE_SETTINGS}; {SAVEPOINT}", watching()), ..Begin::default() };
        };
        let lock = lock(table, id);
        if matches!(options.isolation, None | Some(Isolation::ReadCommitted)) {
            // The lookup is a later statement, so that it sees what the lock's last holder committed.
            let begin = format!("{begin}, set_config('once.locked', {lock}::text, true); {SAVEPOINT}");
            return Begin { begin, selects_after_lock: true, ..Begin::default() };
        }
        // At higher levels a lookup in the transaction would use a snapshot from before the lock,
        // and its predicate lock would make unrelated keys fail each other. So the lookup comes
        // first, and a trial insert, which sees past the snapshot, confirms that the key is free.
        let (now, id) = (Self::NOW, Self::bytes_literal(&id.to_string()));
        let after = format!(
            "SELECT {lock}::int::bigint, {SAVE_SETTINGS}; {SAVEPOINT}; \
             INSERT INTO \"{table}\" AS _old (id, fingerprint, owner, lease_until, expires_at) \
             SELECT {id}, '', '', 0, 0 WHERE {lock} ON CONFLICT (id) DO UPDATE SET lease_until = 0 \
             WHERE _old.expires_at <= {now} OR (_old.record IS NULL AND _old.lease_until <= {now}) RETURNING 1::bigint; \
             ROLLBACK TO {SAVEPOINT}"
        );
        Begin { before: lookup, begin: watching(), after, checks: 2, selects_after_lock: false }
    }
}

#[cfg(any(feature = "diesel-async", feature = "tokio-postgres"))]
pub(crate) const SELECT_SESSION_SETTINGS: &str =
    "SELECT convert_to(current_setting('role'), 'UTF8'), convert_to(current_setting('search_path'), 'UTF8')";

/// Sets what [`SELECT_SESSION_SETTINGS`] gave. Only what differs is set, since behind a pooler others would inherit it.
#[cfg(any(feature = "diesel-async", feature = "tokio-postgres"))]
pub(crate) fn use_session_settings(role: &[u8], search_path: &[u8]) -> String {
    let set = |name: &str, value: &[u8]| {
        let value = format!("convert_from({}, 'UTF8')", Postgres::bytes_literal(&hex::encode(value)));
        format!("SELECT set_config('{name}', {value}, false) WHERE current_setting('{name}') <> {value};")
    };
    set("role", role) + &set("search_path", search_path)
}

#[cfg(any(feature = "diesel-async", feature = "tokio-postgres"))]
pub(crate) fn fail_in_a_transaction() -> String {
    format!("SELECT {FAIL_UNLESS_NEW}")
}

/// For libraries that give rows only for a lone statement. No literal of this dialect has a semicolon.
#[cfg(any(feature = "diesel-async", feature = "sea-orm"))]
pub(crate) fn each_statement(text: &str) -> impl Iterator<Item = &str> + Send {
    text.split(';').map(str::trim).filter(|statement| !statement.is_empty())
}

/// For libraries that give either a statement's rows or its count. The store never reads both.
#[cfg(any(feature = "diesel-async", feature = "sea-orm"))]
pub(crate) fn gives_rows(statement: &str) -> bool {
    statement.starts_with("SELECT ") || statement.starts_with("WITH ") || statement.contains(" RETURNING ")
}

/// Names a batch's arrays `_call`. Subqueries hide their lengths, so that the server settles on one plan for all.
fn calls(columns: &str, arrays: &[String]) -> String {
    let arrays: String = arrays.iter().map(|array| format!(", (SELECT {array})")).collect();
    format!("WITH _call (id, owner{columns}) AS (SELECT * FROM unnest((SELECT {Id}), (SELECT {Owner}){arrays}))")
}

fn running_row_of_call(table: &str) -> String {
    let now = Postgres::NOW;
    format!("FROM {table} WHERE id = _call.id AND owner = _call.owner AND record IS NULL AND expires_at > {now}")
}

/// Ends an update or a delete of `_row`. Skipping locked rows means that no batch waits for another
/// session, so none can deadlock.
fn locked_rows(table: &str) -> String {
    let running = running_row_of_call(table);
    format!(
        "_call, LATERAL (SELECT {running} FOR UPDATE SKIP LOCKED) _locked WHERE _row.id = _call.id RETURNING _row.id, _row.owner"
    )
}

fn completion_calls() -> String {
    calls(", result, ttl", &[format!("{Record}"), format!("{Ttl}")])
}

fn complete_rows(table: &str) -> String {
    let (now, locked) = (Postgres::NOW, locked_rows(table));
    format!("UPDATE {table} _row SET record = result, expires_at = {now} + ttl FROM {locked}")
}

/// Tries the key's lock. Advisory locks hold for the whole database, so the table's OID is mixed in.
///
/// The first release left the OID out and took that lock exclusively. Sharing it excludes
/// instances of that release, and no table in another schema.
fn lock(table: &str, id: &RecordId) -> String {
    let digest = FramedHash::default().field(table).fixed(*id.as_bytes()).finish();
    let key = format!("'{}'::bigint", i64::from_be_bytes(std::array::from_fn(|at| digest[at])));
    format!(
        "(pg_try_advisory_xact_lock_shared({key}) AND pg_try_advisory_xact_lock({key} # '\"{table}\"'::regclass::oid::bigint))"
    )
}

/// Has the server notice a client that is gone in about a lease. By default it holds the lock for
/// hours after a host vanishes, and to the end of the statement after a process dies.
fn watch_client(lease_millis: &str) -> String {
    let seconds = format!("least(greatest({lease_millis} / 4000, 1), 3600)");
    // Servers before version 14 lack the check, and those on some other systems refuse it.
    format!(
        "set_config('tcp_keepalives_idle', {seconds}::text, true), set_config('tcp_keepalives_interval', {seconds}::text, true), \
         set_config('tcp_keepalives_count', '3', true), \
         CASE WHEN current_setting('client_connection_check_interval', true) IS NOT NULL AND strpos(version(), 'linux') > 0 \
         THEN set_config('client_connection_check_interval', least(greatest({lease_millis} / 4, 10), 1000)::text, true) \
         || set_config('tcp_user_timeout', ({seconds} * 4000)::text, true) END"
    )
}
