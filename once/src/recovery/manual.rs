//! Recovery that runs only when a test says so.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryStreamExt};
use tokio::sync::Semaphore;

use super::builder::Recovery;
use super::slots::Slots;
use super::takeover;
use crate::error::{ConfigError, Error};
use crate::format::RecordId;
use crate::instance::Once;
use crate::store::Listing;

/// Recovery with no task of its own, for tests. Made by [`Recovery::manual`].
#[derive(Debug, Clone)]
pub struct ManualRecovery {
    once: Once,
}

impl Recovery {
    /// Like [`start`](Self::start), but nothing is recovered, and no `background` work runs, until a test calls
    /// [`run_due`](ManualRecovery::run_due).
    ///
    /// # Errors
    /// As for [`start`](Self::start).
    pub fn manual(self) -> Result<ManualRecovery, ConfigError> {
        let once = self.once.clone();
        self.register(true, Slots::new(0, None)).map(|()| ManualRecovery { once })
    }
}

impl ManualRecovery {
    /// [Drains](Once::drain) the instance, and then makes one attempt at each key that is due, one after another in
    /// this task. Returns how many it made.
    ///
    /// A [`ManualClock`](crate::store::ManualClock) makes keys due without sleeping. A panic ends only its own attempt.
    ///
    /// # Errors
    /// If the store fails to list its keys.
    pub async fn run_due(&self) -> Result<usize, Error> {
        self.run_within(Duration::ZERO, |_| true).await
    }

    /// The same for the wanted keys that are due within `horizon`.
    pub(crate) async fn run_within(
        &self,
        horizon: Duration,
        is_wanted: impl Fn(&RecordId) -> bool,
    ) -> Result<usize, Error> {
        let (engine, suspects, mut attempts) = (self.once.engine(), Arc::new(Semaphore::new(1)), 0);
        self.once.drain().await;
        let keys: Vec<_> =
            engine.list(Listing { only_due: horizon.is_zero(), ..Listing::default() }).try_collect().await?;
        for key in keys.into_iter().filter(|key| is_wanted(&key.id)) {
            if let Ok((attempt, _)) = takeover::take(&self.once, key.id, None, horizon, &suspects).await {
                let _ = AssertUnwindSafe(attempt).catch_unwind().await;
                attempts += 1;
            }
        }
        Ok(attempts)
    }
}
