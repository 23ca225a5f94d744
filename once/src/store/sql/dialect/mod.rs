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

pub(super) use self::listing::PAGE_ROWS;
pub(super) use self::params::{BoundValue, Statement, Values};
pub(super) use self::statements::{
    ADDED_COLUMNS, BatchStatements, SWEEP_BATCH, SingleStatements, SliceSize, Statements, TableKind, WriteStatements,
    journal_table,
};
use crate::format::RecordId;
use crate::store::Write;
use crate::store::transaction::BeginOptions;

/// Set before the work, so that a final "no" can undo its writes and keep the lock.
const SAVEPOINT: &str = "SAVEPOINT once_work";

pub(super) fn undo_work() -> String {
    format!("ROLLBACK TO {SAVEPOINT}")
}

/// Keeps the work's writes, and then runs these statements. It fails if the transaction has ended or been aborted,
/// where `COMMIT` would roll back and report success.
pub(super) fn keep_work_and(statements: [&str; 2]) -> String {
    let statements = statements.into_iter().filter(|statement| !statement.is_empty());
    statements.fold(format!("RELEASE {SAVEPOINT}"), |text, statement| text + "; " + statement)
}

/// What differs between the databases. An empty statement is one that a database does not need.
pub trait Dialect {
    /// The server's clock, in milliseconds since 1970.
    const NOW: &str;
    const QUOTE: char = '"';
    const GREATEST: &str = "GREATEST";
    /// Begins a transaction of the store's own, which neither waits long for a lock nor holds one for a stopped client.
    const BEGIN_SHORT: &str = "BEGIN";
    /// What stands before and after statements that are one transaction and one message. Each must see what was
    /// committed before it began.
    const ONE_MESSAGE: (&str, &str) = (Self::BEGIN_SHORT, "COMMIT");
    /// Follows [`unless_locked`](Self::unless_locked), and gives 1 if that changed the row. Without it, the key is read.
    const SELECT_APPLIED: &str = "";
    /// Lets the statement that follows lock a row that has been renewed since its transaction began.
    const IGNORE_SNAPSHOT: &str = "";
    /// Ends a `SELECT` so that its key cannot change hands until the transaction ends.
    const SHARE_LOCK: &str = "";
    /// The same, but it gives no row if another session has locked it.
    const SHARE_LOCK_OR_SKIP: &str = "";
    /// The types of `ADDED_COLUMNS`.
    const ADDED_TYPES: [&str; 3];
    /// Whether [`BeginMessages`] fails on a connection that is inside a transaction, which spares asking first.
    const BEGIN_CHECKS_CONNECTION: bool = false;
    /// Ends an `INSERT` so that an existing key is no error, where the database can say so.
    const SKIP_DUPLICATE: &str = " ON CONFLICT DO NOTHING";
    /// The database is in this process and has one writer. Closing a connection may lose it all.
    const IS_EMBEDDED: bool = false;
    /// Connections of the store's own, beside those for renewals.
    const CONNECTIONS: u32 = 16;
    /// Single calls of one kind at a time. Claims and completions together must leave room for batches.
    const CONCURRENCY: usize = 8;
    /// Follows the lock on migrations, so that no timeout of the server's ends a pause or a long change.
    const KEEP_MIGRATION_LOCK: &str = "";
    /// Limits how long a change waits for its table, since every other statement then waits behind it.
    const LIMIT_TABLE_LOCKS: &str = "";
    /// Whether that lock and those settings last as long as the connection, and not only the transaction.
    const MIGRATION_ALTERS_CONNECTION: bool = false;
    /// Set where an index is built beside writes only outside a transaction, and so on a second connection.
    const CONCURRENT_BUILD: Option<ConcurrentBuild> = None;
    /// Gives a row if statements on this connection do not commit by themselves.
    const SELECT_IF_NO_AUTOCOMMIT: &str = "";
    /// Gives the size of the largest statement that the server takes.
    const SELECT_MAX_PACKET: &str = "";
    /// Gives the database's path, if it is a file.
    const SELECT_FILE: &str = "";
    /// Gives a row with the role, and one with the schema. Unlike a `SELECT`, it needs no plan.
    const SHOW_SETTINGS: &str = "";
    /// Returns to the role and schema that the transaction began with, and gives a row if they had changed.
    const USE_STORE_SETTINGS: &str = "";
    /// Undoes that, for the triggers that run at the commit.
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

    /// Gives a row if another instance is migrating. If not, none can at least until this transaction ends.
    fn select_if_migrations_are_locked(_table: &str) -> String {
        String::new()
    }

    /// Describes each session that a change to the table is waiting for, where any user may see that.
    fn select_blockers(_table: &str) -> Option<String> {
        None
    }

    /// Ends a `SELECT` that should read an index in order, and stop after this many rows.
    fn limit(rows: usize) -> String {
        format!("LIMIT {rows}")
    }

    /// A page of unfinished keys, where the server must be told to use their index. It fails if there is none.
    fn page_by_index(_table: &str) -> Option<String> {
        None
    }

    /// Makes `change`, an `UPDATE` or a `DELETE`, to the row that meets `condition`, unless another session has locked it.
    fn unless_locked(_table: &str, change: &str, condition: &str) -> String {
        format!("{change} WHERE {condition};")
    }

    /// An `UPDATE` like that in one statement, which can be prepared.
    fn update_unless_locked(table: &str, assignments: &str, condition: &str) -> String {
        format!("UPDATE {table} SET {assignments} WHERE {condition}")
    }

    /// A condition that holds if [`unless_locked`](Self::unless_locked) has left a row that meets `condition`.
    fn was_changed(table: &str, condition: &str) -> String {
        format!("EXISTS (SELECT 1 FROM {table} WHERE {condition})")
    }

    /// Statements for [`ONE_MESSAGE`](Self::ONE_MESSAGE) that make all these renewals, and give the place of each that applied.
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

    fn after_lock(_table: &str, _lookup: &str) -> Option<AfterLock> {
        None
    }

    /// `key` is the id, and what writes the statement that looks it up. If `is_begun`, the library has just sent a
    /// plain `BEGIN`, which only those for PostgreSQL do.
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

/// What follows a [`BeginMessages`] that has only tried the lock. Each gives one row.
#[derive(Debug)]
pub struct AfterLock {
    /// 1 if the key is locked and has no row, and the connection is watched; then the role and the schema.
    /// It is all that a first call runs, so it is kept short: the server sets up each expression anew for every call.
    pub(crate) is_new_key: Statement,
    /// The key's columns, null if there is none; 1 if it is locked; and the table's size. It has the connection watched.
    pub(crate) full_lookup: Statement,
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
    /// Gives a row if the session has a timeout that could stop the statement.
    pub select_if_timeouts: &'static str,
    /// Turns them off for the rest of the session.
    pub lift_timeouts: &'static str,
    /// Gives the id of the server's session.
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
/// Among the rows of `before` and `after`, one with several columns of a key is that key. Each other
/// row is a check, which passes if it starts with 1. The key is locked if `checks` of them pass.
#[derive(Debug, Default)]
pub struct BeginMessages {
    pub before: String,
    pub begin: String,
    pub after: String,
    pub checks: usize,
    /// Whether the statements of [`AfterLock`] stand in for `after`.
    pub selects_after_lock: bool,
}

#[cfg(any(feature = "postgres", feature = "mysql", feature = "diesel-async", feature = "tokio-postgres"))]
fn level(isolation: crate::store::transaction::Isolation) -> &'static str {
    match isolation {
        crate::store::transaction::Isolation::ReadCommitted => "ISOLATION LEVEL READ COMMITTED",
        crate::store::transaction::Isolation::RepeatableRead => "ISOLATION LEVEL REPEATABLE READ",
        crate::store::transaction::Isolation::Serializable => "ISOLATION LEVEL SERIALIZABLE",
    }
}
