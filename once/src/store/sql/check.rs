//! What about a database could lose a record.

use super::dialect::Dialect;
use super::driver::Driver;
use super::error::failure;
use super::session::Session;
use crate::store::{Finding, StoreResult};

impl<D: Driver> Session<D> {
    pub(super) async fn check(&mut self) -> StoreResult<Vec<Finding>> {
        let (table, mut findings) = (self.statements.table.clone(), Vec::new());
        findings.extend(self.schema_problem().await.map_err(failure)?.map(|problem| Finding::new("table", problem)));
        for risk in D::Dialect::risks(&table) {
            if !self.fetch_text(risk.select).await.map_err(failure)?.is_empty() {
                findings.push(Finding::new(risk.code, risk.message));
            }
        }
        Ok(findings)
    }
}
