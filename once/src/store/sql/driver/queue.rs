//! A semaphore in front of a pool, with a permit for each of the pool's connections.
//!
//! A call to the pool is never cancelled, since that could lose a connection that is being opened. Callers beyond the
//! pool's size wait here instead, where cancelling costs nothing.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::background;

#[derive(Debug)]
pub(super) struct PoolQueue(Arc<Semaphore>);

impl PoolQueue {
    pub(super) fn new(pool_size: usize) -> Self {
        Self(Arc::new(Semaphore::new(pool_size.clamp(1, Semaphore::MAX_PERMITS))))
    }

    /// A permit to call the pool's own `acquire`.
    pub(super) async fn permit(&self) -> Option<OwnedSemaphorePermit> {
        self.0.clone().acquire_owned().await.ok()
    }

    /// Runs `acquire` under a permit. If the caller is cancelled meanwhile, `acquire` finishes in the background and
    /// its connection returns to the pool.
    pub(super) async fn acquire<F>(&self, acquire: impl FnOnce() -> F) -> F::Output
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let permit = self.permit().await;
        let acquire = acquire().map(|connection| (connection, drop(permit)).0);
        background::finish_anyway(Duration::MAX, acquire, async |_| ()).await
    }
}
