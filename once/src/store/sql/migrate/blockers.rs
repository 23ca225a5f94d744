//! Logs the transactions that a change to the table is waiting for.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};

use crate::error::StoreResult;
use crate::store::sql::TableStore;
use crate::store::sql::dialect::Dialect;
use crate::store::sql::driver::{Driver, ResultRow, Source};
use crate::store::sql::error::failure;
use crate::store::sql::session::Session;

const POLL: Duration = Duration::from_millis(250);

impl<D: Driver> TableStore<D> {
    /// Runs `change`, and also returns whether it was seen to wait for another transaction.
    pub(super) async fn logging_blockers<T>(&self, change: impl Future<Output = T>) -> (T, bool) {
        let Some(query) = D::Dialect::select_blockers(&self.statements.table) else { return (change.await, false) };
        let mut logged = None;
        let output = match select(pin!(change), pin!(self.log_blockers(&query, &mut logged))).await {
            Either::Left((output, _)) => output,
            Either::Right((never, _)) => match never {},
        };
        (output, logged.is_some())
    }

    async fn log_blockers(&self, query: &str, logged: &mut Option<String>) -> Infallible {
        let table = &self.statements.table;
        loop {
            tokio::time::sleep(POLL).await;
            match self.blockers(query).await {
                Ok(blockers) if blockers.is_empty() || logged.as_ref() == Some(&blockers) => {}
                Ok(blockers) => {
                    tracing::warn!(table, blockers, "the migration waits for other transactions to end");
                    *logged = Some(blockers);
                }
                Err(error) => tracing::debug!(table, ?error, "cannot see what the migration waits for"),
            }
        }
    }

    /// This uses another connection. In the transaction that holds the migration lock the query would take a snapshot,
    /// and a concurrent index build would then wait for that transaction to end.
    async fn blockers(&self, query: &str) -> StoreResult<String> {
        let mut session = Session::own(&self.local.driver, Source::Own, &self.statements).await?;
        let mut blockers = Vec::new();
        for row in session.fetch_text(query).await.map_err(failure)? {
            blockers.push(String::from_utf8_lossy(&row.bytes(0).map_err(failure)?.unwrap_or_default()).into_owned());
        }
        Ok(blockers.join(", "))
    }
}
