//! Finding a missing table or index, and the settings of a database that could lose a record.

use super::dialect::Dialect;
use super::driver::Driver;
use super::error::failure;
use super::session::Session;
use crate::store::{Finding, StoreResult};

impl<D: Driver> Session<D> {
    pub(super) async fn check(&mut self) -> StoreResult<Vec<Finding>> {
        let table = self.statements.table.clone();
        let mut findings = Vec::new();
        if let Some(problem) = self.schema_problem().await.map_err(failure)? {
            findings.push(Finding::new("table", problem));
        } else if !self.gives_a_row(&D::Dialect::select_due_index(&table)).await.map_err(failure)? {
            let problem = format!(
                "the index `{table}_due` is missing or unusable, so each search for unfinished keys reads the whole \
                 table; call `migrate()` on the store or run `once migrate`"
            );
            findings.push(Finding::new("due_index", problem));
        }
        for risk in D::Dialect::risks(&table) {
            if !self.fetch_text(risk.select).await.map_err(failure)?.is_empty() {
                findings.push(Finding::new(risk.code, risk.message));
            }
        }
        Ok(findings)
    }
}
