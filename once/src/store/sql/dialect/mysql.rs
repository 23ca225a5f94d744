//! The dialect of MySQL and MariaDB.

use std::fmt::Display;
use std::time::Duration;

use super::params::Param::Id;
use super::statements::IS_UNFINISHED;
use super::{BeginMessages, BeginOptions, Ddl, Dialect, Risk, SAVEPOINT, Values, level, listing};
use crate::format::RecordId;
use crate::store::{Write, millis};

/// A condition that the index has not been hidden from queries. MySQL executes only the first SQL comment, and MariaDB
/// only the second.
const INDEX_IS_VISIBLE: &str = "/*!80000 is_visible = 'YES' */ /*M! ignored = 'NO' */";

#[derive(Debug)]
pub struct MySql;

impl Dialect for MySql {
    const SELECT_IF_NO_AUTOCOMMIT: &str = "SELECT 1 FROM DUAL WHERE @@autocommit = 0";
    const SELECT_MAX_PACKET: &str = "SELECT CAST(@@max_allowed_packet AS SIGNED)";
    // `UNIX_TIMESTAMP(NOW())` would be an hour off while the session's zone repeats an hour.
    const NOW: &str = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)";
    const SELECT_APPLIED: &str = "SELECT CAST(@once_locked AS SIGNED);";
    // Only MariaDB executes this SQL comment.
    const IGNORE_SNAPSHOT: &str = "/*M!101108 SET STATEMENT innodb_snapshot_isolation = OFF FOR */ ";
    const SHARE_LOCK: &str = " LOCK IN SHARE MODE";
    // MariaDB executes only the first SQL comment, and MySQL only the second.
    const SHARE_LOCK_OR_SKIP: &str = " /*M! LOCK IN SHARE MODE */ /*!80000 FOR SHARE */ SKIP LOCKED";
    const ADDED_TYPES: [&str; 3] = ["BIGINT", "VARBINARY(255)", "LONGBLOB"];
    // `wait_timeout` closes the connection of a client that has stopped, which frees the migration lock.
    const KEEP_MIGRATION_LOCK: &str = "SET wait_timeout = 60 /*M! , max_statement_time = 0, idle_transaction_timeout = 0, \
        idle_readonly_transaction_timeout = 0, idle_write_transaction_timeout = 0 */";
    // One second is the shortest timeout that MySQL accepts.
    const LIMIT_TABLE_LOCKS: &str = "SET lock_wait_timeout = 1";
    const MIGRATION_ALTERS_CONNECTION: bool = true;
    const QUOTE: char = '`';
    // `INSERT IGNORE` would also turn other errors into warnings.
    const SKIP_DUPLICATE: &str = "";

    fn schema(table: &str) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS `{table}` (
    id BINARY(32) PRIMARY KEY,
    fingerprint BINARY(32) NOT NULL,
    owner BINARY(16) NOT NULL,
    lease_until BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    record LONGBLOB,
    started_at BIGINT,
    status VARBINARY(255),
    input LONGBLOB,
    KEY `{table}_expires_at` (expires_at),
    KEY `{table}_due` (record(1), lease_until)
) ENGINE = InnoDB;
"
        )
    }

    fn journal_schema(table: &str) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS `{table}` (
    id BINARY(32) NOT NULL,
    owner BINARY(16) NOT NULL,
    entry_number BIGINT NOT NULL,
    entry LONGBLOB NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
) ENGINE = InnoDB;
"
        )
    }

    fn select_column(table: &str, column: &str) -> String {
        format!(
            "SELECT 1 FROM information_schema.columns \
             WHERE table_schema = DATABASE() AND table_name = '{table}' AND column_name = '{column}'"
        )
    }

    fn risks(table: &str) -> Vec<Risk> {
        vec![
            Risk::new(
                "flush",
                "FROM DUAL WHERE @@innodb_flush_log_at_trx_commit NOT IN (1, 3)",
                "a crash loses the latest records; set `innodb_flush_log_at_trx_commit` to 1",
            ),
            Risk::new(
                "sync_binlog",
                "FROM DUAL WHERE @@log_bin AND @@sync_binlog <> 1",
                "a crash can lose the latest records; set `sync_binlog` to 1",
            ),
            Risk::new(
                "binlog_format",
                "FROM DUAL WHERE @@log_bin AND @@binlog_format = 'STATEMENT'",
                "the store's statements skip locked rows, so a replica or a restore that repeats them can get other \
                 records; set `binlog_format` to ROW",
            ),
            Risk::new(
                "replica",
                "FROM DUAL WHERE CAST(@@read_only AS CHAR) NOT IN ('0', 'OFF')",
                "this server is read-only; connect to the primary",
            ),
            Risk::new(
                "engine",
                &format!(
                    "FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = '{table}' AND engine <> 'InnoDB'"
                ),
                "the table has no transactions; use `ALTER TABLE .. ENGINE = InnoDB`",
            ),
        ]
    }

    fn select_due_index(table: &str) -> String {
        format!("SELECT 1 {} AND {INDEX_IS_VISIBLE}", from_due_index(table))
    }

    /// MySQL has no partial indexes. An index that starts with the record's first byte keeps together the unfinished
    /// keys, whose record is null.
    fn add_due_index(table: &str) -> Vec<Ddl> {
        let show = format!("ALTER TABLE `{table}` ALTER INDEX `{table}_due` /*!80000 VISIBLE */ /*M! NOT IGNORED */");
        let add = format!("ALTER TABLE `{table}` ADD KEY `{table}_due` (record(1), lease_until), LOCK = NONE");
        let exists = format!("EXISTS (SELECT 1 {})", from_due_index(table));
        vec![Ddl::Selected(format!("SELECT CAST(IF({exists}, '{show}', '{add}') AS BINARY)"))]
    }

    fn select_if_migrations_are_locked(table: &str) -> String {
        format!("SELECT 1 FROM DUAL WHERE GET_LOCK({}, 0) = 0", lock_name(table, "migration"))
    }

    /// MariaDB reads the index from its start unless the index is forced, and sorts every row if the order names `id`.
    /// InnoDB keeps rows of one due time in order of `id` anyway. The bound is written with `OR`, because neither
    /// server seeks on `(lease_until, id) > (..)`.
    fn page_by_index(table: &str) -> Option<String> {
        let source = format!("`{table}` FORCE INDEX (`{table}_due`)");
        let start = listing::start::<Self>();
        let after_start = format!("(lease_until > {start} OR (lease_until = {start} AND id > {Id}))");
        Some(listing::select::<Self>(&source, &after_start, "lease_until"))
    }

    fn unless_locked(table: &str, change: &str, condition: &str) -> String {
        format!(
            "SELECT COUNT(*) INTO @once_locked FROM {table} FORCE INDEX (PRIMARY) WHERE {condition} FOR UPDATE SKIP LOCKED; \
             {change} WHERE @once_locked AND {condition};"
        )
    }

    fn update_unless_locked(table: &str, assignments: &str, condition: &str) -> String {
        update_locked(
            table,
            &format!("id _id FROM {table} FORCE INDEX (PRIMARY) WHERE {condition} LIMIT 1"),
            assignments,
        )
    }

    /// Reads the variable that `unless_locked` set. The default subquery would wait for the locked row that was
    /// skipped.
    fn was_changed(_: &str, _: &str) -> String {
        "@once_locked".to_owned()
    }

    /// One joined `UPDATE` takes the server a sixth of the time of separate statements for each key.
    fn renew_together(table: &str, writes: &[Write]) -> Option<String> {
        let call = |write| {
            let Values { id, owner, due_in, expires_in, .. } = Values::of(write);
            let [id, owner] = [id, owner].map(|bytes| hex::encode(bytes.unwrap_or_default()));
            format!(r#"["{id}","{owner}",{},{}]"#, millis(due_in), millis(expires_in))
        };
        let now = Self::NOW;
        let count = writes.len();
        let calls = writes.iter().map(call).collect::<Vec<_>>().join(",");
        let table = Self::quoted(table);
        let own = format!(
            "FROM JSON_TABLE(@once_calls, '$[*]' COLUMNS (_place FOR ORDINALITY, _id CHAR(64) PATH '$[0]', \
             _owner CHAR(32) PATH '$[1]', _due_in BIGINT PATH '$[2]', _expires_in BIGINT PATH '$[3]')) _call \
             STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON id = UNHEX(_id) \
             WHERE owner = UNHEX(_owner) AND expires_at > @once_now AND {IS_UNFINISHED}"
        );
        let times = "lease_until = @once_now + _due_in, expires_at = @once_now + _expires_in";
        let update = update_locked(&table, &format!("id _id, _due_in, _expires_in {own} LIMIT {count}"), times);
        Some(format!(
            "SET @once_now = {now}, @once_calls = '[{calls}]'; {update}; \
             SELECT CAST(_place AS SIGNED) {own} AND lease_until = @once_now + _due_in;"
        ))
    }

    fn end_if_idle(lease: Duration) -> String {
        format!("SET @once_wait = @@wait_timeout, wait_timeout = {}", lease.as_secs().clamp(1, 3600))
    }

    fn sweep(table: &str, batch: &str) -> String {
        format!("DELETE FROM {table} WHERE {batch}")
    }

    fn begin(
        table: &str,
        key: Option<(&RecordId, impl FnOnce() -> String)>,
        options: &BeginOptions,
        _: bool,
    ) -> BeginMessages {
        let level =
            options.isolation.map(|isolation| format!("SET TRANSACTION {};", level(isolation))).unwrap_or_default();
        BeginMessages {
            checks: usize::from(key.is_some()),
            // The lookup comes before the transaction. Inside it, the lookup would start the work's snapshot early, or
            // take a gap lock.
            before: key
                .map(|(id, lookup)| format!("SELECT GET_LOCK({}, 0); {}", lock_name(table, id), lookup()))
                .unwrap_or_default(),
            // A deadlock ends the whole transaction. With autocommit off, the work's later writes do not commit either.
            begin: format!("SET autocommit = 0; {level} START TRANSACTION; {SAVEPOINT}"),
            ..BeginMessages::default()
        }
    }

    fn reset(table: &str, id: Option<&RecordId>) -> String {
        let unlock = id.map(|id| format!("; DO RELEASE_LOCK({})", lock_name(table, id))).unwrap_or_default();
        format!(
            "SET autocommit = 1, wait_timeout = CAST(COALESCE(@once_wait, @@wait_timeout) AS UNSIGNED), @once_wait = NULL{unlock}"
        )
    }
}

fn from_due_index(table: &str) -> String {
    format!(
        "FROM information_schema.statistics \
         WHERE table_schema = DATABASE() AND table_name = '{table}' AND index_name = '{table}_due'"
    )
}

/// Lock names are shared by every database on the server and have at most 64 characters, so the name is a hash that
/// includes the database.
fn lock_name(table: &str, id: impl Display) -> String {
    format!("SHA2(CONCAT(DATABASE(), '.{table}.{id}'), 256)")
}

/// Updates the rows whose `_id` is selected, and skips those that are locked. `select` must have a `LIMIT`: the server
/// would otherwise merge the subquery into the update, which waits for a locked row.
fn update_locked(table: &str, select: &str, assignments: &str) -> String {
    // MySQL must be told not to lock a `JSON_TABLE`. MariaDB has no `OF`, and skips the comment.
    format!(
        "UPDATE (SELECT {select} FOR UPDATE /*!80000 OF {table} */ SKIP LOCKED) _locked \
         STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON id = _id SET {assignments}"
    )
}
