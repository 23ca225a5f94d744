//! For whoever is on call: finding the keys that nobody finished, and settling them.
//!
//! The methods are on [`Once`]. `docs/operations.md` is the runbook.

mod report;
mod resolve;

use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};

pub use self::report::{KeyReport, StepReport, StepState, StoredResult};
pub use self::resolve::Resolution;
use crate::engine::within;
use crate::store::{Bytes, Finding, StoreResult};
use crate::{Error, Once};

/// A page of a listing may read thousands of rows, so it gets longer than `store_timeout`.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(30);

impl Once {
    /// Lists every key that is not complete, page by page and in no order. It ends after an error.
    ///
    /// On Redis a key can be listed twice if the server resizes its table meanwhile.
    ///
    /// ```
    /// use futures_util::TryStreamExt;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), once::Error> {
    /// # let once = once::Once::builder().build()?;
    /// let mut keys = once.unfinished();
    /// while let Some(key) = keys.try_next().await? {
    ///     println!("{} {:?} {:?}", key.id, key.state, key.operation);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn unfinished(&self) -> BoxStream<'static, Result<KeyReport, Error>> {
        let start = (self.clone(), Vec::new().into_iter(), Some(Bytes::new()));
        stream::try_unfold(start, async |(once, mut entries, mut cursor)| {
            loop {
                if let Some((id, entry)) = entries.next() {
                    return Ok(Some((once.report(id, entry).await?, (once, entries, cursor))));
                }
                let Some(next) = cursor else { return Ok(None) };
                let page = once.survey("unfinished", once.engine().store.unfinished(&next)).await?;
                (entries, cursor) = (page.entries.into_iter(), page.next);
            }
        })
        .boxed()
    }

    /// Says what about the store's set-up could lose a record. An empty list means that it found nothing.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn check(&self) -> Result<Vec<Finding>, Error> {
        self.survey("check", self.engine().store.check()).await
    }

    async fn survey<T>(&self, name: &'static str, call: impl Future<Output = StoreResult<T>>) -> Result<T, Error> {
        let monitor = &self.engine().monitor;
        Ok(monitor.timed(name, within(SURVEY_TIMEOUT.max(monitor.store_timeout), call)).await?)
    }
}
