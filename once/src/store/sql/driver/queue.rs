//! A queue before a pool, which callers can leave at no cost.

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

    /// The right to wait for the pool itself.
    pub(super) async fn permit(&self) -> Option<OwnedSemaphorePermit> {
        self.0.clone().acquire_owned().await.ok()
    }

    /// A caller that leaves while a connection is being opened for it leaves that connection to the pool.
    pub(super) async fn acquire<F>(&self, acquire: impl FnOnce() -> F) -> F::Output
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let permit = self.permit().await;
        let acquire = acquire().map(|connection| (connection, drop(permit)).0);
        background::finish_anyway(Duration::MAX, acquire, async |_| ()).await
    }
}
