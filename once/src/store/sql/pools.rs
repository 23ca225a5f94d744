//! Where connections come from.
//!
//! Leases use a few connections of the store's own, so that they never wait behind handlers that
//! hold the application's pool, and never meet a transaction that one left open.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use sqlx::pool::PoolConnection;
use sqlx::{Database, Pool};
use tokio::sync::Semaphore;

use crate::background;

/// Batches of renewals have their own, which only the background runtime opens. They go on while
/// the application's threads are blocked.
pub(super) const RENEWAL_CONNECTIONS: u32 = 2;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A pool, with a queue before it that callers can leave at no cost.
#[derive(Debug)]
pub(super) struct QueuedPool<DB: Database> {
    pub(super) pool: Pool<DB>,
    turns: Arc<Semaphore>,
}

impl<DB: Database> QueuedPool<DB> {
    pub(super) fn new(pool: Pool<DB>) -> Self {
        let turns = (pool.options().get_max_connections() as usize).min(Semaphore::MAX_PERMITS);
        Self { pool, turns: Arc::new(Semaphore::new(turns)) }
    }

    /// A caller that leaves while a connection is being opened for it leaves that connection to the pool.
    pub(super) async fn acquire(&self) -> sqlx::Result<PoolConnection<DB>> {
        let turn = self.turns.clone().acquire_owned().await;
        let acquire = self.pool.acquire().map(|connection| (connection, drop(turn)).0);
        background::finish_anyway(Duration::MAX, acquire, async |_| ()).await
    }
}

/// A pool with the application's settings and hooks, made at its first use.
#[derive(Debug)]
pub(super) struct OwnPool<DB: Database> {
    size: u32,
    pool: OnceLock<QueuedPool<DB>>,
}

impl<DB: Database> OwnPool<DB> {
    pub(super) fn new(size: u32) -> Self {
        Self { size, pool: OnceLock::new() }
    }

    pub(super) fn get(&self, application: &Pool<DB>) -> &QueuedPool<DB> {
        let options = || (*application.connect_options()).clone();
        let own = self.pool.get_or_init(|| {
            // No ping: a call that meets a dead connection is repeated instead.
            let settings = application.options().clone().test_before_acquire(false).idle_timeout(IDLE_TIMEOUT);
            let pool = settings.min_connections(0).max_connections(self.size).connect_lazy_with(options());
            let (closed, own) = (application.close_event(), pool.clone());
            drop(background::runtime().map(|runtime| runtime.spawn(closed.then(async move |()| own.close().await))));
            QueuedPool::new(pool)
        });
        if own.pool.num_idle() == 0 {
            // A connection may be opened now, and the application may have rotated its credentials.
            own.pool.set_connect_options(options());
        }
        own
    }
}
