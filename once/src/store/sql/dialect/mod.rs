//! The text of every statement, for each database. Nothing here does I/O.

mod listing;
#[cfg(feature = "mysql")]
pub(super) mod mysql;
mod params;
#[cfg(any(feature = "postgres", feature = "diesel-async", feature = "tokio-postgres"))]
pub(super) mod postgres;
#[cfg(feature = "sqlite")]
pub(super) mod sqlite;
mod statements;

use std::time::Duration;

pub(super) use self::listing::{OUTBOX_AGE, PAGE_ROWS};
pub(super) use self::params::{BoundValue, Statement, Values};
pub(super) use self::statements::{
    ADDED_COLUMNS, BatchStatements, CompleteCall, SWEEP_BATCH, SingleStatements, SliceSize, Statements, TableKind,
    WriteStatements, journal_table,
};
use crate::format::RecordId;
use crate::store::Write;
use crate::store::transaction::BeginOptions;

/// Set before the work runs. If the work ends in an error that is recorded, rolling back to it undoes the work's writes
/// and keeps the key's lock.
pub(super) const SAVEPOINT: &str = "SAVEPOINT once_work";

pub(super) fn undo_work() -> String {
    format!("ROLLBACK TO {SAVEPOINT}")
}

/// Releases the savepoint, which keeps the work's writes, and then runs these statements. The release fails if the
/// transaction has ended or been aborted, whereas `COMMIT` would roll back and report success.
pub(super) fn keep_work_and<const N: usize>(statements: [&str; N]) -> String {
    let statements = statements.into_iter().filter(|statement| !statement.is_empty());
    statements.fold(format!("RELEASE {SAVEPOINT}"), |text, statement| text + "; " + statement)
}

/// What differs between the databases. An empty statement is one that a database does not need.
pub trait Dialect {
    /// The server's clock, in milliseconds since 1970.
    const NOW: &str;
    const QUOTE: char = '"';
    const GREATEST: &str = "GREATEST";
    /// Begins a short transaction of the store's own, as opposed to the work's. It does not wait long for a lock.
    const BEGIN_SHORT: &str = "BEGIN";
    /// The text before and after statements that are sent as one message and run as one transaction. Each statement
    /// must see all that was committed before that statement began.
    const ONE_MESSAGE: (&str, &str) = (Self::BEGIN_SHORT, "COMMIT");
    /// Follows [`unless_locked`](Self::unless_locked), and gives 1 if that changed the row. A write that gets no 1
    /// reads its key to learn its answer.
    const SELECT_APPLIED: &str = "";
    /// A prefix that lets a statement lock a row that was renewed after the transaction's snapshot. MariaDB would
    /// refuse that.
    const IGNORE_SNAPSHOT: &str = "";
    /// Ends a `SELECT` with a shared row lock, so that the key cannot get a new owner until the transaction ends.
    const SHARE_LOCK: &str = "";
    /// Like `SHARE_LOCK`, but the `SELECT` gives no row if another transaction has locked the row.
    const SHARE_LOCK_OR_SKIP: &str = "";
    /// The types of `ADDED_COLUMNS`.
    const ADDED_TYPES: [&str; 3];
    /// Whether [`BeginMessages`] fail on a connection that is already inside a transaction. If so, the connection needs
    /// no separate check.
    const BEGIN_CHECKS_CONNECTION: bool = false;
    /// Ends an `INSERT` so that an existing key is no error, where the database can say so.
    const SKIP_DUPLICATE: &str = " ON CONFLICT DO NOTHING";
    /// True for SQLite, which runs in this process and has one writer. Closing its last connection loses an in-memory
    /// database.
    const IS_EMBEDDED: bool = false;
    /// Connections of the store's own, beside those for renewals.
    const CONNECTIONS: u32 = 16;
    /// How many unbatched calls of one kind run at a time. Claims and completions together must leave enough of
    /// `CONNECTIONS` for batches.
    const CONCURRENCY: usize = 8;
    /// Sent after the migration lock is taken. It lifts the server's timeouts, which would otherwise end a pause or a
    /// long change.
    const KEEP_MIGRATION_LOCK: &str = "";
    /// Limits how long a change waits for its table's lock, since every other statement on the table queues behind it.
    const LIMIT_TABLE_LOCKS: &str = "";
    /// Whether the migration lock and the two settings above outlast the transaction. If so, the connection is closed
    /// after a migration.
    const MIGRATION_ALTERS_CONNECTION: bool = false;
    /// Set if building an index without blocking writes must happen outside a transaction. The build then runs on a
    /// second connection, while the first holds the migration lock.
    const CONCURRENT_BUILD: Option<ConcurrentBuild> = None;
    /// Gives a row if statements on this connection do not commit by themselves.
    const SELECT_IF_NO_AUTOCOMMIT: &str = "";
    /// Gives the size of the largest statement that the server takes.
    const SELECT_MAX_PACKET: &str = "";
    /// Gives the database's path, if it is a file.
    const SELECT_FILE: &str = "";
    /// Restores the role and search path that the transaction began with, and gives a row if the work had changed them.
    const USE_STORE_SETTINGS: &str = "";
    /// Undoes `USE_STORE_SETTINGS`, so that deferred triggers run at the commit with the work's role and search path.
    const USE_WORK_SETTINGS: &str = "";

    fn placeholder(_position: usize) -> String {
        "?".to_owned()
    }

    fn bytes_literal(hex: &str) -> String {
        format!("X'{hex}'")
    }

    fn quoted(name: &str) -> String {
        format!("{0}{name}{0}", Self::QUOTE)
    }

    fn schema(table: &str) -> String;

    fn journal_schema(table: &str) -> String;

    /// Gives a row if the table has this column, and this user may use it. A missing table is no error.
    fn select_column(table: &str, column: &str) -> String;

    /// The settings that could lose a record.
    fn risks(table: &str) -> Vec<Risk>;

    /// Gives a row if `table` has its journal, and this user may use it.
    fn select_journal(table: &str) -> String {
        Self::select_column(&journal_table(table), "entry_number")
    }

    fn add_journal(table: &str) -> Vec<Ddl> {
        vec![Ddl::Text(Self::journal_schema(&journal_table(table)))]
    }

    /// Gives a row if the table has its index of unfinished keys, and queries can use it.
    fn select_due_index(table: &str) -> String;

    fn add_due_index(table: &str) -> Vec<Ddl>;

    /// Tries to take the migration lock, and gives a row if another instance has it. Once taken, it is held at least
    /// until this transaction ends.
    fn select_if_migrations_are_locked(_table: &str) -> String {
        String::new()
    }

    /// Describes each transaction that a change to the table is waiting for. `None` unless the database shows that to
    /// every user.
    fn select_blockers(_table: &str) -> Option<String> {
        None
    }

    /// Ends a `SELECT` that should read an index in order, and stop after this many rows.
    fn limit(rows: usize) -> String {
        format!("LIMIT {rows}")
    }

    /// Selects a page of unfinished keys, for a server that must be told to use their index. The statement fails if the
    /// index is missing.
    fn page_by_index(_table: &str) -> Option<String> {
        None
    }

    /// Makes `change`, an `UPDATE` or a `DELETE`, to the row that meets `condition`, unless another transaction has
    /// locked the row. It may be several statements.
    fn unless_locked(_table: &str, change: &str, condition: &str) -> String {
        format!("{change} WHERE {condition};")
    }

    /// Like [`unless_locked`](Self::unless_locked) for an `UPDATE`, but always one statement, so that it can be
    /// prepared.
    fn update_unless_locked(table: &str, assignments: &str, condition: &str) -> String {
        format!("UPDATE {table} SET {assignments} WHERE {condition}")
    }

    /// A condition for a later statement of the same message: whether [`unless_locked`](Self::unless_locked) changed
    /// its row. `condition` describes the row after the change.
    fn was_changed(table: &str, condition: &str) -> String {
        format!("EXISTS (SELECT 1 FROM {table} WHERE {condition})")
    }

    /// Statements for [`ONE_MESSAGE`](Self::ONE_MESSAGE) that make all these renewals, and give the position in the
    /// slice of each that applied.
    fn renew_together(_table: &str, _writes: &[Write]) -> Option<String> {
        None
    }

    /// Has the server end this transaction if its client is silent for `lease`.
    fn end_if_idle(_lease: Duration) -> String {
        String::new()
    }

    fn batches(_table: &str, _journal: &str) -> Option<[BatchStatements; 2]> {
        None
    }

    /// Deletes the rows that `batch`, a `WHERE` clause with an order and a limit, selects.
    fn sweep(table: &str, batch: &str) -> String;

    fn functions(_table: &str) -> Option<Functions> {
        None
    }

    fn job_function(_table: &str) -> Option<JobFunction> {
        None
    }

    fn add_functions(_table: &str, _create: &str) -> Vec<Ddl> {
        Vec::new()
    }

    /// The messages that begin the work's transaction. `key` has the id, and a closure that writes the statement to
    /// look it up. `is_begun` says that the library has just sent a plain `BEGIN`, which happens only on PostgreSQL.
    fn begin(
        table: &str,
        key: Option<(&RecordId, impl FnOnce() -> String)>,
        options: &BeginOptions,
        is_begun: bool,
    ) -> BeginMessages;

    /// Undoes what `begin` did to the connection, after its transaction has ended.
    fn reset(_table: &str, _id: Option<&RecordId>) -> String {
        String::new()
    }
}

/// The server-side functions that lock and complete a transaction's key, and the statements that call them.
#[derive(Debug)]
pub struct Functions {
    pub(crate) create: String,
    /// Gives a row if the functions exist, and this user may call them. It has the name of their schema if every role may.
    pub(crate) select_schema: String,
    /// Takes the lock's number as `Number`, and the lease as `DueIn`. It tries the lock, notes the role and the search
    /// path, and says whether the key has a row.
    pub(crate) lock: Statement,
    /// Gives the key as `Statements::lookup` does, and then the table's size.
    pub(crate) lookup: Statement,
    complete_call: String,
}

impl Functions {
    /// Writes the key's record, and gives 1 if it did. `Number` is 1 if the key may have a row, which is then replaced
    /// on the terms of `Statements::overwrite`.
    pub(crate) fn complete<D: Dialect>(&self, schema: Option<&str>) -> Statement {
        Statement::new::<D>(format!("SELECT {}{}", schema_prefix::<D>(schema), self.complete_call))
    }
}

/// The server-side function that saves a job in a transaction of the application's.
#[derive(Debug)]
pub struct JobFunction {
    pub(crate) create: String,
    /// Gives a row if the function exists, and this user may call it. It has the name of the function's schema if that is
    /// plain, and the role and the search path of this connection.
    pub(crate) select_settings: String,
    /// The function's name and its first arguments.
    #[cfg_attr(not(feature = "recovery"), allow(dead_code))]
    call: String,
}

impl JobFunction {
    /// Inserts the key or overwrites it as `Statements::overwrite` does, under this role and search path. Gives the key
    /// as `Statements::lookup` does, or no row if the transaction cannot see it.
    #[cfg(feature = "recovery")]
    pub(crate) fn call<D: Dialect>(&self, schema: Option<&str>, role: &[u8], search_path: &[u8]) -> Statement {
        let [role, search_path] = [role, search_path].map(|setting| D::bytes_literal(&hex::encode(setting)));
        Statement::new::<D>(format!(
            "SELECT * FROM {}{}, {role}, {search_path})",
            schema_prefix::<D>(schema),
            self.call
        ))
    }
}

fn schema_prefix<D: Dialect>(schema: Option<&str>) -> String {
    schema.map(|schema| D::quoted(schema) + ".").unwrap_or_default()
}

/// A part of a change to the tables.
#[derive(Debug)]
pub enum Ddl {
    Text(String),
    /// A query whose rows are the statements to run, for what only the catalog can tell.
    Selected(String),
}

/// What prepares a connection for a long statement outside a transaction.
#[derive(Debug)]
pub struct ConcurrentBuild {
    /// Gives a row if the connection has a timeout that could stop the statement.
    pub select_if_timeouts: &'static str,
    /// Turns those timeouts off for as long as the connection lasts.
    pub lift_timeouts: &'static str,
    /// Gives the id of the server process behind the connection.
    pub select_backend_pid: &'static str,
}

/// A finding, which holds if `select` gives a row.
#[derive(Debug)]
pub struct Risk {
    pub code: &'static str,
    pub select: String,
    pub message: &'static str,
}

impl Risk {
    fn new(code: &'static str, from_or_where: &str, message: &'static str) -> Self {
        Self { code, select: format!("SELECT 1 {from_or_where}"), message }
    }
}

/// The messages that lock a key, look it up, and leave a transaction open at [`SAVEPOINT`].
///
/// Among the rows that `before` and `after` give, one that has a lookup's columns is the stored key. Every other row is
/// a check, which passes if its first column is 1. The transaction has the key's lock if `checks` of them pass.
#[derive(Debug, Default)]
pub struct BeginMessages {
    pub before: String,
    pub begin: String,
    pub after: String,
    pub checks: usize,
    /// Set if [`Functions::lock`] and the savepoint follow `begin`, in place of `after`.
    pub lock_number: Option<i64>,
}

#[cfg(any(feature = "postgres", feature = "mysql", feature = "diesel-async", feature = "tokio-postgres"))]
fn level(isolation: crate::store::transaction::Isolation) -> &'static str {
    match isolation {
        crate::store::transaction::Isolation::ReadCommitted => "ISOLATION LEVEL READ COMMITTED",
        crate::store::transaction::Isolation::RepeatableRead => "ISOLATION LEVEL REPEATABLE READ",
        crate::store::transaction::Isolation::Serializable => "ISOLATION LEVEL SERIALIZABLE",
    }
}
