//! Counting the keys that wait.

use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;

use crate::engine::state::Key;
use crate::error::Error;
use crate::instance::Once;
use crate::observe::Backlog;
use crate::store::{Listing, State};

impl Once {
    /// Counts the keys that are due for recovery, and those that are parked. It leaves out any that it cannot read.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn backlog(&self) -> Result<Backlog, Error> {
        let (engine, mut backlog) = (self.engine(), Backlog::default());
        let mut keys = pin!(engine.list(Listing { only_due: true, ..Listing::default() }));
        while let Some(listed) = keys.try_next().await? {
            let mut key = listed.found.and_then(|found| engine.key(found, None).ok());
            if key.as_ref().is_some_and(may_be_parked_by_its_journal) {
                key = engine.read(listed.id).await?.map(|(key, _)| key);
            }
            let Some(key) = key else { continue };
            match key.state() {
                Some(State::Parked(_)) => backlog.parked += 1,
                _ if key.recovered_in() == Some(Duration::ZERO) => backlog.due += 1,
                _ => continue,
            }
            backlog.oldest_age = backlog.oldest_age.max(key.found.age);
        }
        Ok(backlog)
    }
}

/// A listing has no journals. Few keys need theirs, so a large backlog is counted with a call for each page.
fn may_be_parked_by_its_journal(key: &Key) -> bool {
    let is_of_an_earlier_release = key.found.row.status.is_empty();
    let is_old = key.found.age >= key.status.parks_at || is_of_an_earlier_release;
    key.is_left() && key.park_reason().is_none() && (is_old || key.status.retries.deaths > 0)
}
