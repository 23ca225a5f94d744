//! The statements that all three databases understand. Times are milliseconds since 1970.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::dialect::Dialect;

/// Rows that one statement of a sweep deletes.
pub(super) const SWEEP_BATCH: u64 = 1000;

/// A statement's parameter. None is ever a caller's text.
#[derive(Debug, Clone, Copy)]
pub enum Param<'a> {
    Bytes(Option<&'a [u8]>),
    /// Never written into a statement's text, which sqlx logs.
    Record(&'a [u8]),
    Millis(i64),
}

#[derive(Debug)]
pub(super) struct Statement {
    /// With a `?` for each parameter.
    template: String,
    pub(super) prepared: SqlStr,
}

impl Statement {
    fn new<DB: Dialect>(template: String) -> Self {
        let prepared = Arc::<str>::from(fill(&template, (1..).map(DB::placeholder)));
        Self { template, prepared: AssertSqlSafe(prepared).into_sql_str() }
    }

    /// The statement with its parameters written out, as numbers and hex digits. It must have no record.
    pub(super) fn inlined<DB: Dialect>(&self, params: &[Param<'_>]) -> String {
        let literals = params.iter().map(|param| match param {
            Param::Bytes(Some(bytes)) => DB::bytes_literal(&hex::encode(bytes)),
            Param::Bytes(None) | Param::Record(_) => "NULL".to_owned(),
            Param::Millis(millis) => millis.to_string(),
        });
        fill(&self.template, literals)
    }
}

fn fill(template: &str, mut values: impl Iterator<Item = String>) -> String {
    let mut pieces = template.split('?');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |text, piece| text + &values.next().unwrap_or_default() + piece)
}

#[derive(Debug)]
pub struct Statements {
    /// Validated, and not yet quoted.
    pub(super) table: String,
    pub(super) prepared: bool,
    /// `id`
    pub(super) lookup: Statement,
    /// The parameters of `lookup`, then those of `insert`.
    pub(super) lookup_or_insert: Option<Statement>,
    /// `fingerprint, owner, lease, retention, record, id`
    pub(super) insert: Statement,
    /// Those of `insert`, then the owner whose lapsed lease may be taken over.
    pub(super) replace: Statement,
    /// `lease, retention, id, owner`
    pub(super) renew: Statement,
    /// `record, ttl, id, owner`
    pub(super) complete: Statement,
    /// `id, owner`
    pub(super) release: Statement,
    /// `id`
    pub(super) remove: Statement,
    pub(super) sweep: Statement,
}

impl Statements {
    pub(super) fn new<DB: Dialect>(name: &str, prepared: bool) -> Self {
        let (table, now, statement) = (format!("{0}{name}{0}", DB::QUOTE), DB::NOW, Statement::new::<DB>);
        let live = format!("id = ? AND expires_at > {now}");
        let running = format!("{live} AND owner = ? AND record IS NULL");
        let columns = format!("fingerprint, owner, lease_until - {now}, record");
        let lookup = format!("SELECT {columns} FROM {table} WHERE {live}");
        let written = "(fingerprint, owner, lease_until, expires_at, record, id)";
        let values = format!("?, ?, {now} + ?, {now} + ?, ?, ?");
        Self {
            table: name.to_owned(),
            prepared,
            lookup_or_insert: DB::lookup_or_insert(&table, &lookup, &format!("{written} SELECT {values}"), &columns)
                .map(statement),
            lookup: statement(lookup),
            insert: statement(format!("INSERT INTO {table} {written} VALUES ({values}){}", DB::SKIP_DUPLICATE)),
            replace: statement(format!(
                "UPDATE {table} SET fingerprint = ?, owner = ?, lease_until = {now} + ?, expires_at = {now} + ?, record = ? \
                 WHERE id = ? AND (expires_at <= {now} OR (owner = ? AND record IS NULL AND lease_until <= {now}))"
            )),
            renew: statement(format!(
                "UPDATE {table} SET lease_until = {now} + ?, expires_at = {now} + ? WHERE {running}"
            )),
            complete: statement(format!("UPDATE {table} SET record = ?, expires_at = {now} + ? WHERE {running}")),
            release: statement(format!("DELETE FROM {table} WHERE {running}")),
            remove: statement(format!("DELETE FROM {table} WHERE {live}")),
            sweep: statement(DB::sweep(
                &table,
                &format!("expires_at <= {now} ORDER BY expires_at LIMIT {SWEEP_BATCH}"),
            )),
        }
    }
}
