//! PostgreSQL's dialect.

use std::time::Duration;

use sqlx::postgres::{PgRow, PgTransactionManager};
use sqlx::{PgConnection, Postgres, Row};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Begun, Dialect, Driver, SAVEPOINT, driver, level, trusted};
use super::session::bytes;
use super::statements::Statements;
use crate::format::FramedHash;
use crate::{Isolation, RecordId};

/// The advisory lock that migrations take turns at: "once" in ASCII.
const MIGRATION_LOCK: i64 = 0x6f6e_6365;

/// The work may change these with `SET LOCAL`, as row-level security does.
const SAVE_SETTINGS: &str = "set_config('once.role', current_setting('role'), true), \
    set_config('once.path', current_setting('search_path'), true)";

driver!(Postgres);

impl Dialect for Postgres {
    const NOW: &'static str = "(date_part('epoch', statement_timestamp()) * 1000)::bigint";

    const USE_STORE_SETTINGS: &'static str = "SELECT set_config('once.work_role', current_setting('role'), true), \
        set_config('once.work_path', current_setting('search_path'), true), \
        set_config('role', current_setting('once.role'), true), \
        set_config('search_path', current_setting('once.path'), true) \
        WHERE current_setting('role') <> current_setting('once.role') \
        OR current_setting('search_path') <> current_setting('once.path')";
    const USE_WORK_SETTINGS: &'static str = "SELECT set_config('role', current_setting('once.work_role'), true), \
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

    async fn create(connection: &mut PgConnection, schema: String) -> sqlx::Result<()> {
        // `IF NOT EXISTS` alone fails when two sessions race. One message is one transaction.
        Self::execute(connection, trusted(format!("SELECT pg_advisory_xact_lock({MIGRATION_LOCK}); {schema}")), &[])
            .await
            .map(drop)
    }

    fn lookup_or_insert(table: &str, lookup: &str, row: &str, columns: &str) -> Option<String> {
        // A replay only reads: the upsert would lock its row even when it changes nothing.
        // No table name starts with an underscore, so these cannot hide it.
        Some(format!(
            "WITH _found AS ({lookup}), _won AS (INSERT INTO {table} AS _old {row} WHERE NOT EXISTS (SELECT FROM _found) \
             ON CONFLICT (id) DO UPDATE SET fingerprint = excluded.fingerprint, owner = excluded.owner, \
             lease_until = excluded.lease_until, expires_at = excluded.expires_at, record = NULL \
             WHERE _old.expires_at <= {now} RETURNING {columns}) \
             SELECT * FROM _found UNION ALL SELECT * FROM _won",
            now = Self::NOW
        ))
    }

    fn sweep(table: &str, batch: &str) -> String {
        format!(
            "DELETE FROM {table} WHERE id = ANY (ARRAY (SELECT id FROM {table} WHERE {batch} FOR UPDATE SKIP LOCKED))"
        )
    }

    async fn begin(
        connection: &mut PgConnection,
        statements: &Statements,
        id: Option<&RecordId>,
        isolation: Option<Isolation>,
        lease: Duration,
    ) -> sqlx::Result<Begun> {
        let begin = format!("BEGIN {}; {}", isolation.map_or("", level), keepalives(lease));
        let Some(id) = id else {
            PgTransactionManager::begin(connection, Some(trusted(format!("{begin}; {SAVEPOINT}")))).await?;
            return Ok(Begun::KEYLESS);
        };
        let lock = lock(&statements.table, id);
        let lookup = statements.lookup.inlined::<Self>(&[bytes(id.as_bytes())]);
        if matches!(isolation, None | Some(Isolation::ReadCommitted)) {
            PgTransactionManager::begin(connection, Some(trusted(begin))).await?;
            // The lookup is a later statement, so that it sees what the lock's last holder committed.
            let rows =
                Self::fetch(connection, trusted(format!("SELECT {lock}, {SAVE_SETTINGS}; {lookup}; {SAVEPOINT}")), &[])
                    .await?;
            return Ok(Begun { locked: is_locked(&rows)?, row: rows.get(1).map(Self::decode).transpose()? });
        }

        // At higher levels a lookup in the transaction would use a snapshot from before the lock,
        // and its predicate lock would make unrelated keys fail each other. So the lookup comes
        // first, and a trial insert, which sees past the snapshot, confirms that the key is free.
        let row = Self::fetch(connection, trusted(lookup), &[]).await?.first().map(Self::decode).transpose()?;
        if row.as_ref().is_some_and(|row| row.record.is_some()) {
            return Ok(Begun { locked: false, row });
        }
        PgTransactionManager::begin(connection, Some(trusted(begin))).await?;
        let (table, now, id) = (&statements.table, Self::NOW, Self::bytes_literal(&id.to_string()));
        let trial = format!(
            "SELECT {lock}, {SAVE_SETTINGS}; {SAVEPOINT}; \
             INSERT INTO \"{table}\" AS _old (id, fingerprint, owner, lease_until, expires_at) \
             SELECT {id}, '', '', 0, 0 WHERE {lock} ON CONFLICT (id) DO UPDATE SET lease_until = 0 \
             WHERE _old.expires_at <= {now} OR (_old.record IS NULL AND _old.lease_until <= {now}) RETURNING true; \
             ROLLBACK TO {SAVEPOINT}"
        );
        match Self::fetch(connection, trusted(trial), &[]).await {
            Ok(rows) => Ok(Begun { locked: is_locked(&rows)? && rows.len() == 2, row }),
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("40001") => {
                Ok(Begun { locked: false, row })
            }
            Err(error) => Err(error),
        }
    }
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

fn is_locked(rows: &[PgRow]) -> sqlx::Result<bool> {
    rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)
}

/// Has the server notice a client that is gone in about a lease. By default it holds the lock for
/// hours after a host vanishes, and to the end of the statement after a process dies.
fn keepalives(lease: Duration) -> String {
    let seconds = (lease.as_secs() / 4).clamp(1, 3600);
    let (check_millis, timeout_millis) = ((lease.as_millis() / 4).clamp(10, 1000), seconds * 4000);
    // Servers before version 14 lack the check, and those on some other systems refuse it.
    format!(
        "SET LOCAL tcp_keepalives_idle = {seconds}; SET LOCAL tcp_keepalives_interval = {seconds}; \
         SET LOCAL tcp_keepalives_count = 3; \
         SELECT set_config('client_connection_check_interval', '{check_millis}', true), \
         set_config('tcp_user_timeout', '{timeout_millis}', true) \
         WHERE current_setting('client_connection_check_interval', true) IS NOT NULL AND version() LIKE '%linux%'"
    )
}
