//! For whoever is on call: finding the keys that nobody finished, and settling them.
//!
//! The methods are on [`Once`]. `docs/reference/runbook.md` is the runbook.

pub(crate) mod backlog;
mod report;
mod resolve;

use std::collections::HashSet;
use std::future::ready;
use std::mem::replace;

use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};

pub use self::report::{KeyReport, SavedValues, StepReport, StepState, StoredResult};
pub use self::resolve::Resolution;
use crate::error::Error;
pub use crate::format::failure::Failure;
use crate::instance::Once;
use crate::store::{Finding, Listing, State};

const READS_AT_A_TIME: usize = 4;

impl Once {
    /// Lists every key that is not complete, those that have been due longest first, and parked ones last. It ends after an error.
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
        let ids = self.engine().list(Listing::default()).map_ok(|key| key.id);
        let (once, mut listed) = (self.clone(), HashSet::new());
        let reports = ids.try_filter(move |id| ready(listed.insert(*id))).map_ok(move |id| {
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
        self.engine().check().await
    }
}
