//! What about a database could lose a record.

use super::dialect::Dialect;
use super::driver::Driver;
use super::error::failure;
use super::session::Session;
use crate::store::{Finding, StoreResult};

impl<D: Driver> Session<D> {
    pub(super) async fn check(&mut self) -> StoreResult<Vec<Finding>> {
        let (table, mut findings) = (self.statements.table.clone(), Vec::new());
        if self.fetch_text(D::Dialect::select_column(&table, "lease_until")).await.map_err(failure)?.is_empty() {
            findings.push(Finding::new(
                "table",
                format!("the table `{table}` is missing, or not granted to this user; run `migrate`"),
            ));
        } else if !self.has_journal().await.map_err(failure)? {
            let message = format!("the table `{table}_journal` is missing, so steps are refused; run `migrate`");
            findings.push(Finding::new("journal_table", message));
        }
        for risk in D::Dialect::risks(&table) {
            if !self.fetch_text(risk.select).await.map_err(failure)?.is_empty() {
                findings.push(Finding::new(risk.code, risk.message));
            }
        }
        Ok(findings)
    }
}
