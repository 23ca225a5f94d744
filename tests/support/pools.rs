//! What the rest of an application does with the pool that it shares with a store.

use std::any::Any;

use diesel_async::SimpleAsyncConnection;
use sea_orm::{ConnectionTrait, TransactionTrait};
use sqlx::{AssertSqlSafe, Executor};

use crate::{Opened, with_sql};

impl Opened {
    pub async fn run_on_pool(&self, sql: &str) {
        match self {
            Self::SeaOrm(_, pool) => _ = pool.execute_unprepared(sql).await.unwrap(),
            Self::Diesel(_, pool) => pool.get().await.unwrap().batch_execute(sql).await.unwrap(),
            Self::DieselBb8(_, pool) => pool.get().await.unwrap().batch_execute(sql).await.unwrap(),
            Self::TokioPostgres(_, pool) => pool.get().await.unwrap().batch_execute(sql).await.unwrap(),
            _ => with_sql!(self, |_, pool| _ = pool.execute(AssertSqlSafe(sql)).await.unwrap()),
        }
    }

    /// Holds a connection of the pool until the result is dropped.
    pub async fn take_connection(&self) -> Box<dyn Any + Send> {
        match self {
            Self::SeaOrm(_, pool) => Box::new(pool.begin().await.unwrap()),
            Self::Diesel(_, pool) => Box::new(pool.get().await.unwrap()),
            Self::DieselBb8(_, pool) => Box::new(pool.get_owned().await.unwrap()),
            Self::TokioPostgres(_, pool) => Box::new(pool.get().await.unwrap()),
            _ => with_sql!(self, |_, pool| Box::new(pool.acquire().await.unwrap())),
        }
    }
}
