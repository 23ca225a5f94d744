//! The application's sqlx pool, and the store's own pools with its settings.

use std::pin::pin;
use std::sync::OnceLock;

use futures_util::FutureExt;
use sqlx::pool::PoolConnection;
use sqlx::{Database, Pool};

use super::queue::PoolQueue;
use super::sqlx::SqlxDatabase;
use super::{CONNECT_TIMEOUT, Connection, IDLE_TIMEOUT, Sql};
use crate::background;
use crate::store::sql::error::{SqlError, SqlResult};

#[derive(Debug)]
pub(super) struct QueuedPool<DB: Database> {
    pub(super) pool: Pool<DB>,
    pub(super) queue: PoolQueue,
}

impl<DB: Database> QueuedPool<DB> {
    pub(super) fn new(pool: Pool<DB>) -> Self {
        Self { queue: PoolQueue::new(pool.options().get_max_connections() as usize), pool }
    }

    pub(super) async fn acquire(&self) -> sqlx::Result<PoolConnection<DB>> {
        self.queue.acquire(|| self.pool.acquire()).await
    }
}

/// A pool with the application's settings and hooks, made at its first use.
#[derive(Debug)]
pub(super) struct OwnSqlxPool<DB: Database> {
    size: u32,
    pool: OnceLock<QueuedPool<DB>>,
}

impl<DB: SqlxDatabase> OwnSqlxPool<DB> {
    pub(super) fn new(size: u32) -> Self {
        Self { size, pool: OnceLock::new() }
    }

    pub(super) fn open_connections(&self) -> u32 {
        self.pool.get().map_or(0, |own| own.pool.size())
    }

    pub(super) async fn acquire(&self, application: &Pool<DB>) -> SqlResult<PoolConnection<DB>> {
        let own = self.get(application);
        own.queue.acquire(|| acquire_responsive(own.pool.clone())).await
    }

    fn get(&self, application: &Pool<DB>) -> &QueuedPool<DB> {
        let options = || (*application.connect_options()).clone();
        let own = self.pool.get_or_init(|| {
            // No ping: a call that meets a dead connection is repeated instead.
            let settings = application.options().clone().test_before_acquire(false).idle_timeout(IDLE_TIMEOUT);
            let pool = settings.min_connections(0).max_connections(self.size).connect_lazy_with(options());
            let closed = application.close_event();
            let own = pool.clone();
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

/// Takes a connection, and checks that a new one answers within `CONNECT_TIMEOUT`. sqlx does not say which are new, so
/// every connection that was not available at once is checked.
async fn acquire_responsive<DB: SqlxDatabase>(pool: Pool<DB>) -> SqlResult<PoolConnection<DB>> {
    let mut acquire = pin!(pool.acquire());
    if pool.num_idle() > 0
        && let Some(idle) = acquire.as_mut().now_or_never()
    {
        return Ok(idle?);
    }
    let mut connection = acquire.await?;
    let answer = tokio::time::timeout(CONNECT_TIMEOUT, connection.run(Sql::Text("SELECT 1".into()))).await;
    if let Err(error) = answer.unwrap_or_else(|elapsed| Err(SqlError::other(elapsed))) {
        connection.discard();
        return Err(error);
    }
    Ok(connection)
}
