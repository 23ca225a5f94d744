//! What work does with its transaction, in each library's own terms.

use diesel::ExpressionMethods;
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection, TransactionManager,
};
use once::{BoxError, Error, Job, NewJob};
use sea_orm::{ConnectionTrait, DatabaseTransaction, EntityTrait, Set, TransactionTrait};
use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection, SqliteConnection};
use tokio_postgres::{GenericClient, Transaction};

use crate::Opened;

diesel::table! {
    orders (amount) {
        amount -> Integer,
    }
}

mod order {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "orders")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub amount: i32,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

/// Expands `$each!(Variant, Type)` with the variant of [`Tx`] and the type of `tx` that a store of this kind lends.
#[macro_export]
macro_rules! with_tx_type {
    ($kind:expr, $each:ident) => {
        match $kind {
            $crate::Kind::MySql => $each!(MySql, &mut ::sqlx::MySqlConnection),
            $crate::Kind::Sqlite => $each!(Sqlite, &mut ::sqlx::SqliteConnection),
            $crate::Kind::SeaOrm => $each!(SeaOrm, &::sea_orm::DatabaseTransaction),
            $crate::Kind::Diesel | $crate::Kind::DieselBb8 => $each!(Diesel, &mut ::diesel_async::AsyncPgConnection),
            $crate::Kind::TokioPostgres => $each!(TokioPostgres, &mut ::tokio_postgres::Transaction<'_>),
            _ => $each!(Postgres, &mut ::sqlx::PgConnection),
        }
    };
}

pub enum Tx<'a, 'b> {
    Postgres(&'a mut PgConnection),
    MySql(&'a mut MySqlConnection),
    Sqlite(&'a mut SqliteConnection),
    SeaOrm(&'a DatabaseTransaction),
    Diesel(&'a mut AsyncPgConnection),
    TokioPostgres(&'a mut Transaction<'b>),
}

/// What becomes of a transaction.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    Commit,
    Drop,
    Leak,
}

impl Tx<'_, '_> {
    pub async fn run(&mut self, sql: &str) -> Result<(), BoxError> {
        match self {
            Self::Postgres(tx) => _ = tx.execute(AssertSqlSafe(sql)).await?,
            Self::MySql(tx) => _ = tx.execute(AssertSqlSafe(sql)).await?,
            Self::Sqlite(tx) => _ = tx.execute(AssertSqlSafe(sql)).await?,
            Self::SeaOrm(tx) => _ = tx.execute_unprepared(sql).await?,
            Self::Diesel(tx) => tx.batch_execute(sql).await?,
            Self::TokioPostgres(tx) => tx.batch_execute(sql).await?,
        }
        Ok(())
    }

    /// Adds a row to `orders`, through the query builder where there is one.
    pub async fn insert(&mut self, amount: i32) -> Result<(), BoxError> {
        match self {
            Self::SeaOrm(tx) => _ = order::Entity::insert(order::ActiveModel { amount: Set(amount) }).exec(*tx).await?,
            Self::Diesel(tx) => {
                diesel::insert_into(orders::table).values(orders::amount.eq(amount)).execute(*tx).await?;
            }
            Self::TokioPostgres(tx) => _ = insert_with(&**tx, amount).await?,
            _ => self.run(&format!("INSERT INTO orders VALUES ({amount})")).await?,
        }
        Ok(())
    }

    pub async fn save<T: 'static>(&mut self, job: NewJob<T>) -> Result<Job<T>, Error> {
        match self {
            Self::Postgres(tx) => job.in_transaction(&mut **tx).await,
            Self::MySql(tx) => job.in_transaction(&mut **tx).await,
            Self::Sqlite(tx) => job.in_transaction(&mut **tx).await,
            Self::SeaOrm(tx) => job.in_transaction(*tx).await,
            Self::Diesel(tx) => job.in_transaction(&mut **tx).await,
            Self::TokioPostgres(tx) => job.in_transaction(&**tx).await,
        }
    }

    /// Inserts in a nested transaction.
    pub async fn nest(&mut self, amount: i32, ending: Ending) -> Result<(), BoxError> {
        macro_rules! nest {
            ($variant:ident, $begin:expr) => {{
                let mut nested = $begin.await?;
                let borrowed = &mut nested;
                Tx::$variant(borrowed).insert(amount).await?;
                match ending {
                    Ending::Commit => nested.commit().await?,
                    Ending::Drop => drop(nested),
                    Ending::Leak => std::mem::forget(nested),
                }
            }};
        }
        match self {
            Self::Postgres(tx) => nest!(Postgres, tx.begin()),
            Self::MySql(tx) => nest!(MySql, tx.begin()),
            Self::Sqlite(tx) => nest!(Sqlite, tx.begin()),
            Self::SeaOrm(tx) => nest!(SeaOrm, tx.begin()),
            Self::TokioPostgres(tx) => nest!(TokioPostgres, tx.transaction()),
            Self::Diesel(tx) => {
                assert_ne!(ending, Ending::Leak, "Diesel's nested transaction is a closure");
                let commits = ending == Ending::Commit;
                let nested = tx.transaction(async move |nested| {
                    diesel::insert_into(orders::table).values(orders::amount.eq(amount)).execute(nested).await?;
                    if commits { Ok(()) } else { Err(diesel::result::Error::RollbackTransaction) }
                });
                assert_eq!(nested.await.is_ok(), commits);
            }
        }
        Ok(())
    }
}

impl Opened {
    /// Runs `work` in a transaction of the application's own, which the store knows nothing of.
    pub async fn transact<T>(&self, ending: Ending, work: impl AsyncFnOnce(&mut Tx<'_, '_>) -> T) -> T {
        macro_rules! transact {
            ($variant:ident, $begin:expr) => {{
                let mut tx = $begin.await.unwrap();
                let borrowed = &mut tx;
                let output = work(&mut Tx::$variant(borrowed)).await;
                if ending == Ending::Commit {
                    tx.commit().await.unwrap()
                } else {
                    tx.rollback().await.unwrap()
                }
                output
            }};
        }
        match self {
            Self::Postgres(_, pool) => transact!(Postgres, pool.begin()),
            Self::MySql(_, pool) => transact!(MySql, pool.begin()),
            Self::Sqlite(_, pool) => transact!(Sqlite, pool.begin_with("BEGIN IMMEDIATE")),
            Self::SeaOrm(_, pool) => transact!(SeaOrm, pool.begin()),
            Self::TokioPostgres(_, pool) => {
                let mut client = pool.get().await.unwrap();
                transact!(TokioPostgres, client.transaction())
            }
            Self::Diesel(_, pool) => transact_on_diesel(&mut pool.get().await.unwrap(), ending, work).await,
            Self::DieselBb8(_, pool) => transact_on_diesel(&mut pool.get().await.unwrap(), ending, work).await,
            Self::Redis(_) | Self::Cluster(_) => panic!("not a SQL store"),
        }
    }
}

async fn transact_on_diesel<T>(
    connection: &mut AsyncPgConnection,
    ending: Ending,
    work: impl AsyncFnOnce(&mut Tx<'_, '_>) -> T,
) -> T {
    AnsiTransactionManager::begin_transaction(connection).await.unwrap();
    let output = work(&mut Tx::Diesel(connection)).await;
    match ending {
        Ending::Commit => AnsiTransactionManager::commit_transaction(connection).await.unwrap(),
        _ => AnsiTransactionManager::rollback_transaction(connection).await.unwrap(),
    }
    output
}

async fn insert_with(client: &impl GenericClient, amount: i32) -> Result<u64, tokio_postgres::Error> {
    client.execute("INSERT INTO orders VALUES ($1)", &[&amount]).await
}
