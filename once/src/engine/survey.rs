//! The store calls that concern no single key.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};

use super::core::Engine;
use crate::error::{Error, StoreResult};
use crate::store::{Finding, Listed, Listing, Owner, Page, within};

/// A first listing may have to index what an earlier release stored, so it gets longer than `store_timeout`.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(30);

impl Engine {
    pub(crate) async fn page(&self, listing: &Listing) -> Result<Page, Error> {
        let mut page = self.survey("unfinished", self.store.unfinished(listing)).await?;
        page.keys.retain(|key| key.found.as_ref().is_none_or(|found| found.row.owner != Owner::OF_FAILURES));
        Ok(page)
    }

    /// Every page of a listing.
    pub(crate) fn list(self: &Arc<Self>, listing: Listing) -> impl Stream<Item = Result<Listed, Error>> + use<> {
        let pages = stream::try_unfold((self.clone(), Some(listing)), async |(engine, listing)| {
            let Some(listing) = listing else { return Ok::<_, Error>(None) };
            let Page { keys, next } = engine.page(&listing).await?;
            Ok(Some((stream::iter(keys).map(Ok), (engine, next.map(|cursor| Listing { cursor, ..listing })))))
        });
        pages.try_flatten()
    }

    /// Logs the work with `recover` that ends with this process. A failure of the store is logged too.
    #[cfg(feature = "recovery")]
    pub(crate) async fn log_lost_work(self: &Arc<Self>) {
        let mut keys = std::pin::pin!(self.list(Listing::default()));
        while let Ok(Some(Listed { id, .. })) = keys.try_next().await {
            if let Ok(Some((key, journal))) = self.read(id).await
                && key.found.record.is_none()
                && key.status.recovers()
            {
                let name = journal.ok().and_then(|journal| journal.header).map(|header| header.operation);
                tracing::error!(%id, name, attempts = key.status.attempts, "unfinished work is lost with this process");
            }
        }
    }

    pub(crate) async fn check(&self) -> Result<Vec<Finding>, Error> {
        self.survey("check", self.store.check()).await
    }

    async fn survey<T>(&self, name: &'static str, call: impl Future<Output = StoreResult<T>>) -> Result<T, Error> {
        Ok(self.monitor.timed(name, within(SURVEY_TIMEOUT.max(self.monitor.store_timeout), call)).await?)
    }
}
