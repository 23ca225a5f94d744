//! For whoever is on call: finding the keys that nobody finished, and settling them.
//!
//! The methods are on [`Once`]. `docs/operations.md` is the runbook.

mod report;
mod resolve;

use std::collections::HashSet;
use std::future::ready;
use std::mem::replace;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};

pub use self::report::{KeyReport, StepReport, StepState, StoredResult};
pub use self::resolve::Resolution;
use crate::engine::within;
use crate::error::Error;
use crate::instance::Once;
use crate::store::{Bytes, Finding, Page, State, StoreResult};

/// A first listing may have to index what an earlier release stored, so it gets longer than `store_timeout`.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(30);
const READS_AT_A_TIME: usize = 4;

impl Once {
    /// Lists every key that is not complete, those that were left longest ago first. It ends after an error.
    ///
    /// A key whose state changes meanwhile may be missed.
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
        let pages = stream::try_unfold((self.clone(), Some(Bytes::new())), async |(once, cursor)| {
            let Some(cursor) = cursor else { return Ok::<_, Error>(None) };
            let Page { ids, next } = once.survey("unfinished", once.engine().store.unfinished(&cursor)).await?;
            Ok(Some((stream::iter(ids).map(Ok), (once, next))))
        });
        let (once, mut listed) = (self.clone(), HashSet::new());
        let reports = pages.try_flatten().try_filter(move |id| ready(listed.insert(*id))).map_ok(move |id| {
            let once = once.clone();
            async move {
                match once.describe(id).await {
                    Err(Error::RecordUnreadable) => tracing::warn!(%id, "an unreadable key is left out of the list"),
                    report => return Ok(report?.filter(|key| !matches!(key.state, State::Completed(_)))),
                }
                Ok(None)
            }
        });
        let reports = reports.try_buffered(READS_AT_A_TIME).try_filter_map(|report| ready(Ok(report)));
        reports
            .scan(false, |has_failed, report| ready((!replace(has_failed, report.is_err())).then_some(report)))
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
