//! Checking that the tables have the present schema, before the store uses them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::TableStore;
use super::dialect::{ADDED_COLUMNS, CompleteCall, Dialect, Functions, Statements, journal_table};
use super::driver::{Driver, ResultRow};
use super::error::{ErrorKind, SqlError, SqlResult, failure};
use super::session::{ConnectionState, Session};
use crate::error::{StoreError, StoreResult};

impl<D: Driver> Session<D> {
    pub(super) async fn gives_a_row(&mut self, select: &str) -> SqlResult<bool> {
        Ok(!self.fetch_text(select).await?.is_empty())
    }

    /// What keeps the store from using its tables.
    pub(super) async fn schema_problem(&mut self) -> SqlResult<Option<String>> {
        let table = self.statements.table.clone();
        let [.., last_added] = ADDED_COLUMNS;
        let records = (table.clone(), D::Dialect::select_column(&table, last_added));
        let journal = (journal_table(&table), D::Dialect::select_journal(&table));
        for (table, select) in [records, journal] {
            if !self.gives_a_row(&select).await? {
                return Ok(Some(format!(
                    "the table `{table}` is missing, out of date, or not granted to this user; call `migrate()` on the \
                     store or run `once migrate`, and grant SELECT, INSERT, UPDATE and DELETE"
                )));
            }
        }
        Ok(None)
    }

    /// Fails unless the tables are up to date. Only success is remembered, since another instance may migrate them at
    /// any time.
    pub(super) async fn require_schema(&mut self) -> StoreResult<()> {
        if !self.statements.has_schema.load(Relaxed) {
            if let Some(problem) = self.schema_problem().await.map_err(failure)? {
                // The credentials may have been rotated since this connection was opened.
                self.may_be_stale = true;
                return Err(StoreError::unsupported(problem));
            }
            self.statements.has_schema.store(true, Relaxed);
        }
        Ok(())
    }

    /// Fails unless the functions of `transaction` exist. Like [`require_schema`](Self::require_schema), it remembers success.
    pub(super) async fn require_functions(&mut self, functions: &Functions) -> StoreResult<Arc<CompleteCall>> {
        let Some(row) = self.fetch_text(&functions.select_schema).await.map_err(failure)?.pop() else {
            let table = &self.statements.table;
            return Err(StoreError::unsupported(format!(
                "`transaction` needs the functions of the table `{table}`, which are missing or not granted to this \
                 user; call `migrate()` on the store or run `once migrate`, as a user that may create \
                 functions, and grant EXECUTE"
            )));
        };
        let schema = row.bytes(0).map_err(failure)?.and_then(|name| String::from_utf8(name).ok());
        let statement = functions.complete::<D::Dialect>(schema.as_deref());
        let call = Arc::new(CompleteCall { statement, works_for_any_role: schema.is_some() });
        *self.statements.complete_call.lock() = Some(call.clone());
        Ok(call)
    }

    /// Converts a statement's error. If the server sent it, the schema is checked again, so that a dropped table or a
    /// revoked grant is reported with its fix.
    pub(super) async fn diagnose(&mut self, error: SqlError) -> StoreError {
        if error.is_read_only() {
            return StoreError::not_applied(error.source);
        }
        if error.is_from_server() && self.state == ConnectionState::Ready && !self.in_transaction {
            self.statements.has_schema.store(false, Relaxed);
            if let Err(problem) = self.require_schema().await {
                return problem;
            }
            self.may_be_stale = error.may_be_stale();
        }
        failure(error)
    }
}

impl Statements {
    /// If a table, a function or a grant may have gone, the next transaction looks again, and so reports that with its fix.
    pub(super) fn doubt_schema_after(&self, error: &SqlError) {
        if error.kind == ErrorKind::Denied {
            self.has_schema.store(false, Relaxed);
            *self.complete_call.lock() = None;
            *self.job_call.lock() = None;
        }
    }
}

impl<D: Driver> TableStore<D> {
    pub(super) fn schema(&self) -> String {
        let table = &self.statements.table;
        let functions = self.statements.functions.as_ref().map_or("", |functions| &functions.create);
        let job_function = self.statements.job_function.as_ref().map_or("", |function| &function.create);
        D::Dialect::schema(table) + &D::Dialect::journal_schema(&journal_table(table)) + functions + job_function
    }
}
