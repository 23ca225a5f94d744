//! The application's sqlx pool, and the store's own pools with its settings.

use std::sync::OnceLock;

use futures_util::FutureExt;
use sqlx::pool::PoolConnection;
use sqlx::{Database, Pool};

use super::IDLE_TIMEOUT;
use super::queue::Queue;
use crate::background;

#[derive(Debug)]
pub(super) struct QueuedPool<DB: Database> {
    pub(super) pool: Pool<DB>,
    pub(super) queue: Queue,
}

impl<DB: Database> QueuedPool<DB> {
    pub(super) fn new(pool: Pool<DB>) -> Self {
        Self { queue: Queue::new(pool.options().get_max_connections() as usize), pool }
    }

    pub(super) async fn acquire(&self) -> sqlx::Result<PoolConnection<DB>> {
        self.queue.acquire(|| self.pool.acquire()).await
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
