//! The statements that all three databases understand. Times are milliseconds since 1970.

use super::params::Param::{DeadOwner, Fingerprint, Id, Lease, Owner, Record, Retention, Ttl};
use super::{Dialect, Statement};

/// Rows that one statement of a sweep deletes.
pub(crate) const SWEEP_BATCH: u64 = 1000;

#[derive(Debug)]
pub(crate) struct Statements {
    /// Validated, and not yet quoted.
    pub(crate) table: String,
    /// Whether statements are prepared, or sent with their values written out.
    pub(crate) prepared: bool,
    pub(crate) lookup: Statement,
    pub(crate) lookup_or_insert: Option<Statement>,
    pub(crate) insert: Statement,
    /// Overwrites a row that has expired, or whose owner is dead.
    pub(crate) replace: Statement,
    pub(crate) renew: Statement,
    pub(crate) complete: Statement,
    pub(crate) release: Statement,
    pub(crate) remove: Statement,
    pub(crate) sweep: Statement,
}

impl Statements {
    pub(crate) fn new<D: Dialect>(name: &str, prepared: bool) -> Self {
        let (table, now, statement) = (format!("{0}{name}{0}", D::QUOTE), D::NOW, Statement::new::<D>);
        let live = format!("id = {Id} AND expires_at > {now}");
        let running = format!("{live} AND owner = {Owner} AND record IS NULL");
        let read = format!("fingerprint, owner, lease_until - {now}, record");
        let lookup = format!("SELECT {read} FROM {table} WHERE {live}");
        let written = "(fingerprint, owner, lease_until, expires_at, record, id)";
        let values = format!("{Fingerprint}, {Owner}, {now} + {Lease}, {now} + {Retention}, {Record}, {Id}");
        let new_lease = format!("lease_until = {now} + {Lease}, expires_at = {now} + {Retention}");
        Self {
            table: name.to_owned(),
            prepared,
            lookup_or_insert: D::lookup_or_insert(&table, &lookup, &format!("{written} SELECT {values}"), &read)
                .map(statement),
            lookup: statement(lookup),
            insert: statement(format!("INSERT INTO {table} {written} VALUES ({values}){}", D::SKIP_DUPLICATE)),
            replace: statement(format!(
                "UPDATE {table} SET fingerprint = {Fingerprint}, owner = {Owner}, {new_lease}, record = {Record} WHERE id = {Id} \
                 AND (expires_at <= {now} OR (owner = {DeadOwner} AND record IS NULL AND lease_until <= {now}))"
            )),
            renew: statement(format!("UPDATE {table} SET {new_lease} WHERE {running}")),
            complete: statement(format!(
                "UPDATE {table} SET record = {Record}, expires_at = {now} + {Ttl} WHERE {running}"
            )),
            release: statement(format!("DELETE FROM {table} WHERE {running}")),
            remove: statement(format!("DELETE FROM {table} WHERE {live}")),
            sweep: statement(D::sweep(&table, &format!("expires_at <= {now} ORDER BY expires_at LIMIT {SWEEP_BATCH}"))),
        }
    }
}
