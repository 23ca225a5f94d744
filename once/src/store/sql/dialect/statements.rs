//! The statements that all three databases understand. Times are milliseconds since 1970.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use super::journal::{JournalStatements, journal_table};
use super::params::Param::{After, DeadOwner, Fingerprint, Id, Lease, Owner, Record, Retention, Ttl, Until};
use super::{Dialect, Statement};
use crate::store::batch::{Call, CallKind};

/// Rows that one statement of a sweep deletes.
pub(crate) const SWEEP_BATCH: u64 = 1000;
/// Rows that one page of a listing looks through. No index leads to the unfinished ones.
const PAGE_ROWS: u64 = 5000;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Table {
    Records,
    Journal,
}

#[derive(Debug)]
pub(crate) struct Statements {
    /// Validated, and not yet quoted.
    pub(crate) table: String,
    /// Whether statements are prepared, or sent with their values written out.
    pub(crate) prepared: bool,
    pub(crate) lookup: Statement,
    /// Like `lookup`, with the time left and the id.
    pub(crate) inspect: Statement,
    pub(crate) select_page_end: Statement,
    /// The columns of `inspect`, for a range of ids.
    pub(crate) select_unfinished: Statement,
    pub(crate) lookup_or_insert: Option<Statement>,
    pub(crate) select_after_lock: Option<Statement>,
    pub(crate) insert: Statement,
    /// Overwrites a row that has expired, or whose owner is dead.
    pub(crate) replace: Statement,
    pub(crate) renew: Statement,
    pub(crate) complete: Statement,
    /// Overwrites the record that `DeadOwner` completed.
    pub(crate) replace_record: Statement,
    pub(crate) release: Statement,
    pub(crate) remove: Statement,
    pub(crate) sweep: Statement,
    /// By `CallKind`.
    pub(crate) batches: [Option<Statement>; CallKind::ALL.len()],
    pub(crate) journal: JournalStatements,
    /// Whether the journal's table has been seen.
    pub(crate) has_journal: AtomicBool,
    /// By [`Table`].
    size_classes: [AtomicU32; 2],
    /// How often a size class has changed.
    plan_generation: AtomicU32,
}

impl Statements {
    pub(crate) fn new<D: Dialect>(name: &str, prepared: bool) -> Self {
        let (table, now, statement) = (D::quoted(name), D::NOW, Statement::new::<D>);
        let journal = D::quoted(&journal_table(name));
        let live = format!("id = {Id} AND expires_at > {now}");
        let running = format!("{live} AND owner = {Owner} AND record IS NULL");
        let read = format!("fingerprint, owner, lease_until - {now}, record");
        let lookup = format!("SELECT {read} FROM {table} WHERE {live}");
        let inspect = format!("SELECT {read}, expires_at - {now}, id FROM {table}");
        let written = "(fingerprint, owner, lease_until, expires_at, record, id)";
        let values = format!("{Fingerprint}, {Owner}, {now} + {Lease}, {now} + {Retention}, {Record}, {Id}");
        let new_lease = format!("lease_until = {now} + {Lease}, expires_at = {now} + {Retention}");
        Self {
            table: name.to_owned(),
            prepared,
            lookup_or_insert: D::lookup_or_insert(&table, &lookup, &format!("{written} SELECT {values}"), &read)
                .map(statement),
            batches: CallKind::ALL.map(|kind| D::batch(&table, &journal, kind).map(statement)),
            journal: JournalStatements::new::<D>(name),
            has_journal: AtomicBool::new(false),
            size_classes: Default::default(),
            plan_generation: AtomicU32::new(0),
            select_after_lock: D::select_after_lock(&table, &lookup).map(statement),
            lookup: statement(lookup),
            inspect: statement(format!("{inspect} WHERE {live}")),
            select_page_end: statement(format!(
                "SELECT id FROM {table} WHERE id > {After} ORDER BY id LIMIT 1 OFFSET {PAGE_ROWS}"
            )),
            // Expiry is left to the reader, or the server might choose the index on it.
            select_unfinished: statement(format!("{inspect} WHERE id > {After} AND id <= {Until} AND record IS NULL")),
            insert: statement(format!("INSERT INTO {table} {written} VALUES ({values}){}", D::SKIP_DUPLICATE)),
            replace: statement(format!(
                "UPDATE {table} SET fingerprint = {Fingerprint}, owner = {Owner}, {new_lease}, record = {Record} WHERE id = {Id} \
                 AND (expires_at <= {now} OR (owner = {DeadOwner} AND record IS NULL AND lease_until <= {now}))"
            )),
            renew: statement(format!("UPDATE {table} SET {new_lease} WHERE {running}")),
            complete: statement(format!(
                "UPDATE {table} SET record = {Record}, expires_at = {now} + {Ttl} WHERE {running}"
            )),
            replace_record: statement(format!(
                "UPDATE {table} SET owner = {Owner}, record = {Record}, expires_at = {now} + {Ttl} \
                 WHERE {live} AND owner = {DeadOwner} AND fingerprint = {Fingerprint} AND record IS NOT NULL"
            )),
            release: statement(format!("DELETE FROM {table} WHERE {running}")),
            remove: statement(format!("DELETE FROM {table} WHERE {live}")),
            sweep: statement(D::sweep(&table, &format!("expires_at <= {now} ORDER BY expires_at LIMIT {SWEEP_BATCH}"))),
        }
    }

    /// Selects the id and owner of each running entry that `calls` name.
    pub(crate) fn select_running<D: Dialect>(&self, calls: &[Call], lock: bool) -> String {
        let ids: Vec<_> = calls.iter().map(|call| D::bytes_literal(&call.claim.id.to_string())).collect();
        let (table, now, lock) = (D::quoted(&self.table), D::NOW, if lock { D::LOCK_OR_SKIP } else { "" });
        format!(
            "SELECT id, owner FROM {table} WHERE id IN ({}) AND record IS NULL AND expires_at > {now}{lock}",
            ids.join(",")
        )
    }

    /// PostgreSQL keeps a plan that it made for an empty table, which scans every row, until the
    /// next `ANALYZE`. So statements are prepared anew whenever the table has grown fourfold, up to 16 MiB.
    pub(crate) fn note_table_size(&self, table: Table, bytes: i64) {
        let class = bytes.clamp(16 << 10, 16 << 20).ilog(4);
        if self.size_classes[table as usize].swap(class, Relaxed) != class {
            self.plan_generation.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn text_to_prepare(&self, statement: &Statement) -> Arc<str> {
        match self.plan_generation.load(Relaxed) {
            0 => statement.prepared.clone(),
            generation => format!("{} -- plan {generation}", statement.prepared).into(),
        }
    }
}
