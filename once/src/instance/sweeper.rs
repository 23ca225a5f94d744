//! Sweeping in the background.

use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::Once;
use crate::engine::check_duration;
use crate::error::ConfigError;

/// Sweeps in the background until it is dropped. Made by [`Once::sweep_every`].
#[derive(Debug)]
#[must_use = "sweeping stops when this is dropped"]
pub struct Sweeper {
    _task: AbortOnDropHandle<()>,
}

impl Once {
    /// Sweeps now and after every `period`, for as long as the [`Sweeper`] is kept.
    ///
    /// It is needed only to shrink a store while it is idle: one that is in use [sweeps itself](crate::OnceBuilder::auto_sweep).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), once::ConfigError> {
    /// let once = once::Once::builder().build()?;
    /// let _sweeper = once.sweep_every(std::time::Duration::from_secs(60))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If `period` is zero, or there is no Tokio runtime.
    pub fn sweep_every(&self, period: Duration) -> Result<Sweeper, ConfigError> {
        check_duration("sweep_every", period)?;
        let runtime = Handle::try_current().map_err(|error| ConfigError::new("sweep_every", error.to_string()))?;
        let once = self.clone();
        let task = runtime.spawn(async move {
            loop {
                // A failure has been logged and observed; the next round tries again.
                let _ = once.sweep().await;
                tokio::time::sleep(period).await;
            }
        });
        Ok(Sweeper { _task: AbortOnDropHandle::new(task) })
    }
}
