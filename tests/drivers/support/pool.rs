//! An application's pool, in each library.

use std::any::Any;

use diesel_async::pooled_connection::{AsyncDieselConnectionManager, bb8, deadpool};
use diesel_async::{AsyncPgConnection, SimpleAsyncConnection};
use sea_orm::{ConnectOptions, ConnectionTrait, DatabaseConnection, TransactionTrait};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, PgPool};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Driver {
    Sqlx,
    SeaOrm,
    Diesel,
    DieselBb8,
    TokioPostgres,
}

impl Driver {
    pub const ALL: [Self; 5] = [Self::Sqlx, Self::SeaOrm, Self::Diesel, Self::DieselBb8, Self::TokioPostgres];
}

#[derive(Clone)]
pub enum Pool {
    Sqlx(PgPool),
    SeaOrm(DatabaseConnection),
    Diesel(deadpool::Pool<AsyncPgConnection>),
    DieselBb8(bb8::Pool<AsyncPgConnection>),
    TokioPostgres(deadpool_postgres::Pool),
}

/// Evaluates `$body` with a new store on the pool.
#[macro_export]
macro_rules! with_store {
    ($pool:expr, |$store:ident| $body:expr) => {
        $crate::with_store!($pool, $store, $body, Sqlx PostgresStore, SeaOrm SeaOrmStore, Diesel DieselStore,
            DieselBb8 DieselStore, TokioPostgres TokioPostgresStore)
    };
    ($pool:expr, $store:ident, $body:expr, $($variant:ident $type:ident),*) => {
        match $pool.clone() {$(
            $crate::Pool::$variant(pool) => {
                let $store = once::store::$type::new(pool);
                $body
            }
        )*}
    };
}

impl Pool {
    pub async fn open(driver: Driver, url: &str, size: u32) -> Self {
        let diesel = AsyncDieselConnectionManager::new(url);
        match driver {
            Driver::Sqlx => Self::Sqlx(PgPoolOptions::new().max_connections(size).connect(url).await.unwrap()),
            Driver::SeaOrm => {
                let options = ConnectOptions::new(url).max_connections(size).to_owned();
                Self::SeaOrm(sea_orm::Database::connect(options).await.unwrap())
            }
            Driver::Diesel => Self::Diesel(deadpool::Pool::builder(diesel).max_size(size as usize).build().unwrap()),
            Driver::DieselBb8 => Self::DieselBb8(bb8::Pool::builder().max_size(size).build(diesel).await.unwrap()),
            Driver::TokioPostgres => {
                let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), tokio_postgres::NoTls);
                Self::TokioPostgres(deadpool_postgres::Pool::builder(manager).max_size(size as usize).build().unwrap())
            }
        }
    }

    /// Runs statements on a pooled connection, as the rest of an application would.
    pub async fn run(&self, sql: &str) {
        match self {
            Self::Sqlx(pool) => _ = sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.unwrap(),
            Self::SeaOrm(pool) => _ = pool.execute_unprepared(sql).await.unwrap(),
            Self::Diesel(pool) => pool.get().await.unwrap().batch_execute(sql).await.unwrap(),
            Self::DieselBb8(pool) => pool.get().await.unwrap().batch_execute(sql).await.unwrap(),
            Self::TokioPostgres(pool) => pool.get().await.unwrap().batch_execute(sql).await.unwrap(),
        }
    }

    /// Holds a connection until the result is dropped.
    pub async fn take(&self) -> Box<dyn Any + Send> {
        match self {
            Self::Sqlx(pool) => Box::new(pool.acquire().await.unwrap()),
            Self::SeaOrm(pool) => Box::new(pool.begin().await.unwrap()),
            Self::Diesel(pool) => Box::new(pool.get().await.unwrap()),
            Self::DieselBb8(pool) => Box::new(pool.get_owned().await.unwrap()),
            Self::TokioPostgres(pool) => Box::new(pool.get().await.unwrap()),
        }
    }
}
