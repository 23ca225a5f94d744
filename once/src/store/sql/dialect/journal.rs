//! The statements of the journal's table.
//!
//! An entry counts only while its `owner` is that of its key's running row. So entries that an
//! earlier use of the key left behind are never read, and a new claim need not delete them.

use super::params::Param::{DeadOwner, Id, Lease, Number, Owner, Record, Retention};
use super::{Dialect, SWEEP_BATCH, Statement};

#[derive(Debug)]
pub(crate) struct JournalStatements {
    /// Gives a row if the table exists, and this user may use it.
    pub(crate) select_table: String,
    pub(crate) append: Statement,
    pub(crate) read: Statement,
    pub(crate) read_own_entry: Statement,
    /// Gives the row of `DeadOwner` to `Owner`, whether or not its lease has lapsed.
    pub(crate) suspend: Statement,
    /// Gives the entries of `DeadOwner` to `Owner`.
    pub(crate) transfer: Statement,
    /// Deletes the entries of `DeadOwner`.
    pub(crate) delete: Statement,
    /// Selects the id and owner of entries that no longer count.
    pub(crate) select_orphans: Statement,
    pub(crate) select_orphans_of_id: Statement,
    /// A batch of completions that also deletes their entries.
    pub(crate) complete_batch: Option<Statement>,
}

pub(crate) fn journal_table(table: &str) -> String {
    format!("{table}_journal")
}

impl JournalStatements {
    pub(super) fn new<D: Dialect>(name: &str) -> Self {
        let (table, journal) = (D::quoted(name), D::quoted(&journal_table(name)));
        let (now, statement) = (D::NOW, Statement::new::<D>);
        let unfinished = format!("id = {Id} AND expires_at > {now} AND record IS NULL");
        let running = format!("FROM {table} WHERE {unfinished} AND owner = {Owner}");
        let read = |owner: &str| {
            format!("SELECT entry_number, entry FROM {journal} WHERE id = {Id} AND owner = (SELECT owner {owner})")
        };
        let orphans = format!(
            "SELECT DISTINCT id, owner FROM {journal} _entry WHERE NOT EXISTS \
             (SELECT 1 FROM {table} _row WHERE _row.id = _entry.id AND _row.owner = _entry.owner AND record IS NULL)"
        );
        Self {
            select_table: D::select_column(&journal_table(name), "entry_number"),
            // The lock makes a takeover wait for this entry, or this entry see the takeover.
            append: statement(format!(
                "INSERT INTO {journal} (id, owner, entry_number, entry) SELECT id, owner, {Number}, {Record} {running}{}{}",
                D::SHARE_LOCK,
                D::SKIP_DUPLICATE
            )),
            read: statement(read(&format!("FROM {table} WHERE {unfinished}")) + " ORDER BY entry_number"),
            read_own_entry: statement(format!("{} AND entry_number = {Number}", read(&running))),
            suspend: statement(format!(
                "UPDATE {table} SET owner = {Owner}, lease_until = {now} + {Lease}, expires_at = {now} + {Retention} \
                 WHERE {unfinished} AND owner = {DeadOwner}"
            )),
            transfer: statement(format!(
                "UPDATE {journal} SET owner = {Owner} WHERE id = {Id} AND owner = {DeadOwner}"
            )),
            delete: statement(format!("DELETE FROM {journal} WHERE id = {Id} AND owner = {DeadOwner}")),
            select_orphans: statement(format!("{orphans} LIMIT {SWEEP_BATCH}")),
            select_orphans_of_id: statement(format!("{orphans} AND id = {Id}")),
            complete_batch: D::complete_batch_with_journal(&table, &journal).map(statement),
        }
    }
}
