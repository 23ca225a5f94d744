//! The statements that all three databases understand. Times are milliseconds since 1970.
//!
//! A journal entry counts only while its `owner` is that of its key's unfinished row. So entries that an
//! earlier use of the key left behind are never read, and a new claim need not delete them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::params::Param::{DueIn, ExpiresIn, Fingerprint, Id, Input, NewOwner, Number, Owner, Record, Status};
use super::{Dialect, Functions, JobFunction, Statement, listing};

/// Rows that one statement of a sweep deletes.
pub(crate) const SWEEP_BATCH: u64 = 1000;
/// The columns that format 3 added, in the order in which they are added.
pub(crate) const ADDED_COLUMNS: [&str; 3] = ["started_at", "status", "input"];

/// Means `record IS NULL`, in a statement that finds its row by id. The plain form would let PostgreSQL choose the
/// partial index of unfinished keys, which looks empty in its statistics, and scan that whole index for each key.
pub(super) const IS_UNFINISHED: &str = "length(record) IS NULL";

pub(crate) fn journal_table(table: &str) -> String {
    format!("{table}_journal")
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum TableKind {
    Records,
    Journal,
}

/// How many writes a statement is for. A lone write has a statement without arrays, since arrays would double the
/// server's time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum SliceSize {
    One,
    Many,
}

/// A statement for a whole slice of writes, where the database has arrays.
///
/// `insert` gives each key as `lookup` does. The others give the position in the slice, from 1, of each write that was
/// applied. `append`, and `insert` for many writes, end with a row that has only the size of their table.
#[derive(Debug)]
pub struct BatchStatements {
    pub(crate) insert: Statement,
    /// Two statements for `Dialect::ONE_MESSAGE`, which give nothing. `select_replaced` then says which writes applied.
    pub(crate) replace: Statement,
    pub(crate) select_replaced: Statement,
    pub(crate) replace_without_journal: Statement,
    /// Gives each key that is small and has no journal as `Statements::read` does, only the id of any other, and then the
    /// table's size.
    pub(crate) read: Statement,
    pub(crate) renew: Statement,
    pub(crate) append: Statement,
    pub(crate) complete: Statement,
    pub(crate) complete_with_journal: Statement,
    pub(crate) delete: Statement,
}

/// Statements for one write each, where the database has no arrays.
#[derive(Debug)]
pub(crate) struct SingleStatements {
    pub(crate) complete: Statement,
    pub(crate) append: Statement,
    /// These three are several statements each, for `Dialect::ONE_MESSAGE`. They end with `Dialect::SELECT_APPLIED`.
    pub(crate) renew: Statement,
    pub(crate) replace: Statement,
    pub(crate) delete: Statement,
}

#[derive(Debug)]
pub(crate) enum WriteStatements {
    /// Indexed by [`SliceSize`].
    Batches(Box<[BatchStatements; 2]>),
    Singles(Box<SingleStatements>),
}

/// How a transaction calls [`Functions::complete`].
#[derive(Debug)]
pub(crate) struct CompleteCall {
    pub(crate) statement: Statement,
    /// Whether it names the function's schema, and every role may call it. If not, the work's role and search path
    /// must be undone first.
    pub(crate) works_for_any_role: bool,
}

#[derive(Debug)]
pub(crate) struct Statements {
    /// Validated, and not yet quoted.
    pub(crate) table: String,
    /// Whether statements are prepared, or sent with their values written out.
    pub(crate) are_prepared: bool,
    /// Gives the key's row, if it has one.
    pub(crate) lookup: Statement,
    /// Gives the columns of `lookup` and the input, and then a row with the number and bytes of each journal entry.
    pub(crate) read: Statement,
    /// Gives a page of the keys that are due within `DueIn`, each as `lookup` does and with its due time.
    pub(crate) select_unfinished: Statement,
    /// See `Dialect::page_by_index`.
    pub(crate) select_unfinished_by_index: Option<Statement>,
    pub(crate) functions: Option<Functions>,
    pub(crate) job_function: Option<JobFunction>,
    pub(crate) insert: Statement,
    /// Replaces a row that has expired, or an unfinished one of `Owner` that is due.
    pub(crate) overwrite: Statement,
    pub(crate) writes: WriteStatements,
    /// Appends a journal entry inside the work's transaction. Unlike other appends, it waits if the key's row is
    /// locked.
    pub(crate) append_in_work: Statement,
    pub(crate) remove: Statement,
    pub(crate) sweep: Statement,
    pub(crate) delete_journal: Statement,
    /// Gives the id and owner of journal entries whose key has gone, has finished or has another owner.
    pub(crate) select_orphans: Statement,
    pub(crate) select_orphans_of_id: Statement,
    /// Whether the tables have been seen to be up to date.
    pub(crate) has_schema: AtomicBool,
    /// Set once the functions have been seen.
    pub(crate) complete_call: Mutex<Option<Arc<CompleteCall>>>,
    /// Set once the job function has been seen.
    pub(crate) job_call: Mutex<Option<Arc<Statement>>>,
    /// The size class of each table, indexed by [`TableKind`]. See `note_table_size`.
    size_classes: [AtomicU32; 2],
}

/// What `Statements::lookup` selects.
pub(super) fn found_columns(now: &str) -> String {
    format!("fingerprint, owner, lease_until - {now}, record, id, expires_at - {now}, {now} - started_at, status")
}

/// SQL for the `Condition` whose discriminant is `number`: 0 for unfinished, 1 for unfinished and due, 2 for finished.
pub(super) fn condition(number: impl std::fmt::Display, now: &str) -> String {
    format!("({IS_UNFINISHED}) = ({number} <> 2) AND ({number} <> 1 OR lease_until <= {now})")
}

impl Statements {
    pub(crate) fn new<D: Dialect>(name: &str, prepared: bool) -> Self {
        let table = D::quoted(name);
        let journal = D::quoted(&journal_table(name));
        let now = D::NOW;
        let statement = Statement::new::<D>;
        let found = found_columns(D::NOW);
        let live = format!("id = {Id} AND expires_at > {now}");
        let is_owned = format!("{live} AND owner = {Owner} AND {IS_UNFINISHED}");
        let meets_condition = format!("{live} AND owner = {Owner} AND {}", condition(Number, now));
        let entries = format!("{journal} WHERE id = {Id} AND owner = {Owner}");
        let times = format!("lease_until = {now} + {DueIn}, expires_at = {now} + {ExpiresIn}");
        let row = format!("owner = {NewOwner}, status = {Status}, {times}");
        let orphans = format!(
            "SELECT DISTINCT id, owner FROM {journal} _entry WHERE NOT EXISTS \
             (SELECT 1 FROM {table} _row WHERE _row.id = _entry.id AND _row.owner = _entry.owner AND {IS_UNFINISHED})"
        );
        let append = |lock: &str| {
            format!(
                "INSERT INTO {journal} (id, owner, entry_number, entry) SELECT id, owner, {Number}, {Record} FROM {table} \
                 WHERE {is_owned}{lock}{}",
                D::SKIP_DUPLICATE
            )
        };
        let unless_locked = |change: &str, condition: &str| D::unless_locked(&table, change, condition);
        let has_new_owner = D::was_changed(&table, &format!("id = {Id} AND owner = {NewOwner}"));
        let applied = D::SELECT_APPLIED;
        let singles = || SingleStatements {
            complete: statement(D::update_unless_locked(
                &table,
                &format!("{row}, record = {Record}, input = NULL"),
                &meets_condition,
            )),
            append: statement(append(D::SHARE_LOCK_OR_SKIP)),
            renew: statement(unless_locked(&format!("UPDATE {table} SET {times}"), &is_owned) + applied),
            // The first statement locks the key's row, which stops appends. So the second sees every journal entry of
            // the old owner, and moves them all to the new one.
            replace: statement(format!(
                "{}{applied}UPDATE {journal} SET owner = {NewOwner} \
                 WHERE id = {Id} AND owner = {Owner} AND owner <> {NewOwner} AND {has_new_owner};",
                unless_locked(
                    &format!("UPDATE {table} SET {row}, started_at = COALESCE(started_at, {now})"),
                    &meets_condition
                ),
            )),
            delete: statement(
                unless_locked(
                    &format!("DELETE FROM {table}"),
                    &format!("{meets_condition} AND NOT EXISTS (SELECT 1 FROM {entries})"),
                ) + applied,
            ),
        };
        Self {
            table: name.to_owned(),
            are_prepared: prepared,
            functions: D::functions(name),
            job_function: D::job_function(name),
            lookup: statement(format!("SELECT {found} FROM {table} WHERE {live}")),
            read: statement(format!(
                "SELECT {found}, input FROM {table} WHERE {live} UNION ALL \
                 SELECT NULL, NULL, entry_number, entry, NULL, NULL, NULL, NULL, NULL FROM {journal} \
                 WHERE id = {Id} AND owner = (SELECT owner FROM {table} WHERE {live} AND {IS_UNFINISHED})"
            )),
            select_unfinished: statement(listing::page::<D>(&table)),
            select_unfinished_by_index: D::page_by_index(name).map(statement),
            insert: statement(format!(
                "INSERT INTO {table} (id, fingerprint, owner, lease_until, expires_at, record, started_at, status, input) \
                 VALUES ({Id}, {Fingerprint}, {NewOwner}, {now} + {DueIn}, {now} + {ExpiresIn}, {Record}, {now}, {Status}, {Input}){}",
                D::SKIP_DUPLICATE
            )),
            overwrite: statement(format!(
                "UPDATE {table} SET fingerprint = {Fingerprint}, {row}, record = {Record}, started_at = {now}, input = {Input} \
                 WHERE id = {Id} AND (expires_at <= {now} OR (owner = {Owner} AND {IS_UNFINISHED} AND lease_until <= {now}))"
            )),
            writes: D::batches(&table, &journal)
                .map(Box::new)
                .map_or_else(|| WriteStatements::Singles(Box::new(singles())), WriteStatements::Batches),
            append_in_work: statement(D::IGNORE_SNAPSHOT.to_owned() + &append(D::SHARE_LOCK)),
            remove: statement(format!("DELETE FROM {table} WHERE {live}")),
            sweep: statement(D::sweep(&table, &format!("expires_at <= {now} ORDER BY expires_at LIMIT {SWEEP_BATCH}"))),
            delete_journal: statement(format!("DELETE FROM {entries}")),
            select_orphans: statement(format!("{orphans} LIMIT {SWEEP_BATCH}")),
            select_orphans_of_id: statement(format!("{orphans} AND id = {Id}")),
            has_schema: AtomicBool::new(false),
            complete_call: Mutex::default(),
            job_call: Mutex::default(),
            size_classes: Default::default(),
        }
    }

    /// PostgreSQL keeps a plan that it made for an empty table, which scans every row, until the next `ANALYZE`.
    /// So a statement is prepared anew for each class of size of its tables, from 16 KiB to 16 MiB in steps of four.
    pub(crate) fn note_table_size(&self, table: TableKind, bytes: i64) {
        self.size_classes[table as usize].store((bytes.clamp(16 << 10, 16 << 20) >> 14).ilog(4), Relaxed);
    }

    pub(crate) fn text_to_prepare(&self, statement: &Statement) -> Arc<str> {
        statement.text_to_prepare(self.size_classes.each_ref().map(|class| class.load(Relaxed)))
    }
}
