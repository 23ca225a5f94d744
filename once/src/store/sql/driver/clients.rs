//! The driver for pools other than sqlx's, whose settings cannot be copied into a second pool.
//!
//! The store's own connections are opened by the application's manager instead, and kept here.

use std::ops::DerefMut;
use std::sync::OnceLock;
use std::time::Duration;

use deadpool::managed::{Manager, Metrics, Object, Pool, PoolError, RecycleError, RecycleResult};
use tokio::sync::OnceCell;

use super::queue::PoolQueue;
use super::spares::Spares;
use super::{CONNECT_TIMEOUT, Connection, Driver, IDLE_TIMEOUT, RENEWAL_CONNECTIONS, ResultRow, Source, Sql};
use crate::background;
use crate::store::sql::dialect::Dialect;
use crate::store::sql::dialect::postgres::{Postgres, SELECT_ROLE_AND_PATH, use_role_and_path};
use crate::store::sql::error::{SqlError, SqlResult};

/// A connection is replaced at this age, as in a sqlx pool, so that it does not long outlast rotated credentials.
const MAX_AGE: Duration = Duration::from_secs(30 * 60);
const IDLE_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// The application's pool of PostgreSQL clients.
pub trait ClientPool: Clone + Send + Sync + 'static {
    const NAME: &'static str;
    const LIBRARY_SENDS_BEGIN: bool;
    type Client: Send + Sync;
    type Connection: Connection + From<Box<dyn Pooled<Self::Client>>>;

    fn get(&self) -> impl Future<Output = SqlResult<Box<dyn Pooled<Self::Client>>>> + Send;

    /// Opens a client that the pool does not count, and runs `setup` on it.
    fn connect(&self, setup: &str) -> impl Future<Output = SqlResult<Self::Client>> + Send;

    /// Called before a client from `connect` is dropped.
    fn detach(&self, _: &mut Self::Client) {}

    fn max_size(&self) -> usize;

    fn is_closed(&self) -> bool;
}

/// A client that returns to its pool when it is dropped.
pub trait Pooled<C>: DerefMut<Target = C> + Send + Sync {
    fn discard(self: Box<Self>);
}

impl<M: Manager<Type: Sync>> Pooled<M::Type> for Object<M> {
    fn discard(self: Box<Self>) {
        drop(Self::take(*self));
    }
}

#[allow(missing_debug_implementations)]
pub struct Clients<P: ClientPool> {
    application: P,
    queue: PoolQueue,
    /// SQL that gives one of the store's own connections the role and search path of the application's connections. A
    /// hook of the application's pool may have set those, and does not run for the store's.
    setup: OnceCell<String>,
    own: OnceLock<OwnClientPool<P>>,
    renewals: OnceLock<OwnClientPool<P>>,
    spares: Spares<P::Connection>,
}

impl<P: ClientPool> Clients<P> {
    pub(crate) fn new(application: P) -> Self {
        let queue = PoolQueue::new(application.max_size());
        Self {
            application,
            queue,
            setup: OnceCell::new(),
            own: OnceLock::new(),
            renewals: OnceLock::new(),
            spares: Spares::default(),
        }
    }

    async fn pooled(&self) -> SqlResult<P::Connection> {
        let pool = self.application.clone();
        self.queue.acquire(|| async move { pool.get().await.map(Into::into) }).await
    }

    async fn read_setup(&self) -> SqlResult<String> {
        let mut discards_left = self.size();
        loop {
            let mut connection = self.pooled().await?;
            // `end_foreign_transaction` leaves a transaction that it finds open or aborted, so after an error the
            // connection must not return to the pool.
            let read = async move {
                let setup = read_setup(&mut connection).await;
                if setup.is_err() {
                    connection.discard();
                }
                setup
            };
            match background::finish_anyway(CONNECT_TIMEOUT, read, async |_| ()).await {
                Err(_) if discards_left > 0 => discards_left -= 1,
                setup => return setup,
            }
        }
    }
}

async fn read_setup(connection: &mut impl Connection) -> SqlResult<String> {
    connection.end_foreign_transaction().await?;
    let row = connection.run(Sql::Text(SELECT_ROLE_AND_PATH.to_owned())).await?.rows.pop();
    let row = row.ok_or_else(|| SqlError::other("the server gave no role and search path"))?;
    Ok(use_role_and_path(&row.bytes(0)?.unwrap_or_default(), &row.bytes(1)?.unwrap_or_default()))
}

impl<P: ClientPool> Driver for Clients<P> {
    const NAME: &'static str = P::NAME;
    const LIBRARY_SENDS_BEGIN: bool = P::LIBRARY_SENDS_BEGIN;
    type Dialect = Postgres;
    type Connection = P::Connection;

    fn on_same_pool(&self) -> Self {
        Self { setup: self.setup.clone(), ..Self::new(self.application.clone()) }
    }

    async fn acquire(&self, source: Source) -> SqlResult<P::Connection> {
        // The first call, usually from `migrate`, reads `setup` even if it needs none. Reading it takes a connection
        // from the application's pool, which may be full later.
        let setup = self.setup.get_or_try_init(|| Box::pin(self.read_setup())).await?;
        let (own, size) = match source {
            Source::Application | Source::Work => return self.pooled().await,
            Source::Own => (&self.own, Postgres::CONNECTIONS),
            Source::Renewals => (&self.renewals, RENEWAL_CONNECTIONS),
        };
        if let Some(own) = own.get() {
            return own.acquire().await;
        }
        let new = OwnClientPool::new(OwnManager { application: self.application.clone(), setup: setup.clone() }, size)?;
        own.get_or_init(|| new).acquire().await
    }

    fn spares(&self) -> &Spares<P::Connection> {
        &self.spares
    }

    fn size(&self) -> u32 {
        self.application.max_size().try_into().unwrap_or(u32::MAX)
    }

    fn max_size(&self) -> usize {
        self.application.max_size()
    }

    fn own_size(&self) -> u32 {
        [&self.own, &self.renewals].into_iter().filter_map(OnceLock::get).map(|own| own.pool.status().size as u32).sum()
    }

    fn is_closed(&self) -> bool {
        self.application.is_closed()
    }
}

struct OwnClientPool<P: ClientPool> {
    pool: Pool<OwnManager<P>>,
    queue: PoolQueue,
}

impl<P: ClientPool> OwnClientPool<P> {
    fn new(manager: OwnManager<P>, size: u32) -> SqlResult<Self> {
        let pool: Pool<_> = Pool::builder(manager).max_size(size as usize).build().map_err(SqlError::other)?;
        let weak = pool.weak();
        let close_idle = async move {
            loop {
                tokio::time::sleep(IDLE_CHECK_PERIOD).await;
                let Some(pool) = weak.upgrade() else { return };
                let is_open = !pool.manager().application.is_closed();
                drop(pool.retain(|_, metrics| is_open && metrics.last_used() < IDLE_TIMEOUT));
            }
        };
        drop(background::runtime().map(|runtime| runtime.spawn(close_idle)));
        Ok(Self { pool, queue: PoolQueue::new(size as usize) })
    }

    async fn acquire(&self) -> SqlResult<P::Connection> {
        let pool = self.pool.clone();
        match self.queue.acquire(|| async move { pool.get().await }).await {
            Ok(client) => Ok(P::Connection::from(Box::new(client))),
            Err(PoolError::Backend(error)) => Err(error),
            Err(_) => Err(SqlError::other("the store's own pool gave no connection")),
        }
    }
}

struct OwnManager<P> {
    application: P,
    setup: String,
}

impl<P: ClientPool> Manager for OwnManager<P> {
    type Type = P::Client;
    type Error = SqlError;

    async fn create(&self) -> SqlResult<P::Client> {
        tokio::time::timeout(CONNECT_TIMEOUT, self.application.connect(&self.setup)).await.map_err(SqlError::other)?
    }

    /// No ping: a call that meets a dead connection is repeated instead.
    async fn recycle(&self, _: &mut P::Client, metrics: &Metrics) -> RecycleResult<SqlError> {
        if metrics.age() < MAX_AGE { Ok(()) } else { Err(RecycleError::message("too old")) }
    }

    fn detach(&self, client: &mut P::Client) {
        self.application.detach(client);
    }
}
