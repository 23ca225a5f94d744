//! Each shared store, opened from a `Server`'s URL.

use std::time::Duration;

use diesel_async::AsyncPgConnection;
use diesel_async::pooled_connection::{AsyncDieselConnectionManager, bb8, deadpool};
use once::store::{
    Change, DieselStore, MemoryStore, MySqlStore, PostgresStore, RedisStore, SeaOrmStore, SqliteStore, Store,
    TokioPostgresStore,
};
use once::{Once, OnceBuilder, RecordId};
use once_rig::{Kind, Server, eventually};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use sea_orm::{ConnectOptions, DatabaseConnection};
use sqlx::pool::PoolOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{AnyPool, AssertSqlSafe, MySqlPool, PgPool, Row, SqlitePool};

use crate::{Planted, lose};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub enum Opened {
    Redis(RedisStore),
    Cluster(RedisStore<ClusterConnection>),
    Postgres(PostgresStore, PgPool),
    MySql(MySqlStore, MySqlPool),
    Sqlite(SqliteStore, SqlitePool),
    SeaOrm(SeaOrmStore, DatabaseConnection),
    Diesel(DieselStore, deadpool::Pool<AsyncPgConnection>),
    DieselBb8(DieselStore, bb8::Pool<AsyncPgConnection>),
    TokioPostgres(TokioPostgresStore, deadpool_postgres::Pool),
}

/// Evaluates an expression with the store as its own type.
#[macro_export]
macro_rules! with_store {
    ($opened:expr, |$store:ident| $body:expr) => {
        match $opened.clone() {
            $crate::Opened::Redis($store) => $body,
            $crate::Opened::Cluster($store) => $body,
            sql => $crate::with_sql!(sql, |$store, _| $body),
        }
    };
}

/// The same for a SQL store. An expression that names the pool gets sqlx's, so it is only for sqlx's stores.
#[macro_export]
macro_rules! with_sql {
    ($opened:expr, |$store:pat_param, _| $body:expr) => {
        match $opened.clone() {
            $crate::Opened::Postgres($store, _) => $body,
            $crate::Opened::MySql($store, _) => $body,
            $crate::Opened::Sqlite($store, _) => $body,
            $crate::Opened::SeaOrm($store, _) => $body,
            $crate::Opened::Diesel($store, _) | $crate::Opened::DieselBb8($store, _) => $body,
            $crate::Opened::TokioPostgres($store, _) => $body,
            _ => panic!("not a SQL store"),
        }
    };
    ($opened:expr, |$store:pat_param, $pool:pat_param| $body:expr) => {
        match $opened.clone() {
            $crate::Opened::Postgres($store, $pool) => $body,
            $crate::Opened::MySql($store, $pool) => $body,
            $crate::Opened::Sqlite($store, $pool) => $body,
            _ => panic!("not a store on sqlx"),
        }
    };
}

impl Opened {
    /// Opens and migrates. A SQL store gets a pool of `connections`.
    pub async fn new(url: &str, connections: u32) -> Self {
        let opened = Self::unmigrated(url, connections).await;
        if !url.contains("redis://") {
            with_sql!(opened, |store, _| store.migrate().await.unwrap());
        }
        opened
    }

    pub async fn unmigrated(url: &str, connections: u32) -> Self {
        match url.split_once("://").unwrap().0 {
            "redis" => Self::Redis(RedisStore::connect(url).await.unwrap()),
            "cluster+redis" => {
                let client = ClusterClient::new([url.trim_start_matches("cluster+")]).unwrap();
                Self::Cluster(RedisStore::new(client.get_async_connection().await.unwrap()))
            }
            "postgres" => {
                let pool = PoolOptions::new().max_connections(connections).connect(url).await.unwrap();
                Self::Postgres(PostgresStore::new(pool.clone()).prepared_statements(!url.ends_with("/pooled")), pool)
            }
            "sea-orm+postgres" => {
                let options = ConnectOptions::new(without_driver(url)).max_connections(connections).to_owned();
                let pool = sea_orm::Database::connect(options).await.unwrap();
                Self::SeaOrm(SeaOrmStore::new(pool.clone()), pool)
            }
            "diesel+postgres" => {
                let manager = AsyncDieselConnectionManager::new(without_driver(url));
                let pool = deadpool::Pool::builder(manager).max_size(connections as usize).build().unwrap();
                Self::Diesel(DieselStore::new(pool.clone()), pool)
            }
            "diesel-bb8+postgres" => {
                let manager = AsyncDieselConnectionManager::new(without_driver(url));
                let pool = bb8::Pool::builder().max_size(connections).build(manager).await.unwrap();
                Self::DieselBb8(DieselStore::new(pool.clone()), pool)
            }
            "tokio-postgres+postgres" => {
                let config = without_driver(url).parse().unwrap();
                let manager = deadpool_postgres::Manager::new(config, tokio_postgres::NoTls);
                let pool = deadpool_postgres::Pool::builder(manager).max_size(connections as usize).build().unwrap();
                Self::TokioPostgres(TokioPostgresStore::new(pool.clone()), pool)
            }
            "mysql" => {
                let pool = PoolOptions::new().max_connections(connections).connect(url).await.unwrap();
                Self::MySql(MySqlStore::new(pool.clone()), pool)
            }
            _ => {
                let options = url.parse::<SqliteConnectOptions>().unwrap().journal_mode(SqliteJournalMode::Wal);
                let pool = PoolOptions::new().max_connections(connections).connect_with(options).await.unwrap();
                Self::Sqlite(SqliteStore::new(pool.clone()), pool)
            }
        }
    }

    /// A store behind PgBouncer has the kind of its driver.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Redis(_) => Kind::Redis,
            Self::Cluster(_) => Kind::Cluster,
            Self::Postgres(..) => Kind::Postgres,
            Self::MySql(..) => Kind::MySql,
            Self::Sqlite(..) => Kind::Sqlite,
            Self::SeaOrm(..) => Kind::SeaOrm,
            Self::Diesel(..) => Kind::Diesel,
            Self::DieselBb8(..) => Kind::DieselBb8,
            Self::TokioPostgres(..) => Kind::TokioPostgres,
        }
    }

    /// With a deadline that a busy test machine does not miss.
    pub fn builder(&self) -> OnceBuilder {
        with_store!(self, |store| Once::builder().store(store)).store_timeout(Duration::from_secs(20))
    }
}

/// Turns `diesel+postgres://` into `postgres://`.
fn without_driver(url: &str) -> &str {
    url.find("+postgres://").map_or(url, |plus| &url[plus + 1..])
}

/// The test's own way into a database, beside the store's.
pub struct Sql(pub AnyPool);

impl Sql {
    pub async fn connect(url: &str) -> Self {
        sqlx::any::install_default_drivers();
        Self(AnyPool::connect(without_driver(url)).await.unwrap())
    }

    pub async fn run(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.0).await.unwrap();
    }

    pub async fn number(&self, sql: &str) -> i64 {
        sqlx::raw_sql(AssertSqlSafe(sql)).fetch_one(&self.0).await.unwrap().get(0)
    }

    pub async fn numbers(&self, sql: &str) -> Vec<i64> {
        sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&self.0).await.unwrap().iter().map(|row| row.get(0)).collect()
    }

    /// Waits until every other session of PostgreSQL is idle.
    pub async fn no_transaction_stays_open(&self) {
        let open = "SELECT COUNT(*) FROM pg_stat_activity WHERE backend_type = 'client backend' \
            AND state <> 'idle' AND pid <> pg_backend_pid()";
        eventually("no transaction is open", async || (self.number(open).await == 0).then_some(())).await;
    }
}

/// A store of any kind, for tests that only build instances on it.
pub struct AnyStore {
    memory: MemoryStore,
    pub shared: Option<(Opened, Server)>,
}

impl AnyStore {
    /// The memory store for `None`.
    pub async fn start(kind: Option<Kind>) -> Self {
        let mut shared = None;
        if let Some(kind) = kind {
            let server = Server::start(kind).await;
            shared = Some((Opened::new(&server.url(), 8).await, server));
        }
        Self { memory: MemoryStore::new(), shared }
    }

    pub fn builder(&self) -> OnceBuilder {
        self.shared.as_ref().map_or_else(|| Once::builder().store(self.memory.clone()), |(store, _)| store.builder())
    }

    /// Deletes a key behind the engine's back.
    pub async fn lose(&self, id: RecordId) {
        match &self.shared {
            Some((opened, _)) => with_store!(opened, |store| Box::pin(lose(&store, id)).await),
            None => lose(&self.memory, id).await,
        }
    }

    /// Ends a running key's lease now, as if its owner had stopped renewing it.
    pub async fn lapse(&self, id: RecordId) {
        async fn lapse(store: impl Store, id: RecordId) {
            let row = store.read(&id).await.unwrap().unwrap().found.row;
            let (key, expires_in) = (Planted { id, fingerprint: row.fingerprint, owner: row.owner }, 30 * DAY);
            key.write(&store, Change::Renew { owner: row.owner, due_in: Duration::ZERO, expires_in }).await;
        }
        match &self.shared {
            Some((opened, _)) => with_store!(opened, |store| lapse(store, id).await),
            None => lapse(self.memory.clone(), id).await,
        }
    }
}
