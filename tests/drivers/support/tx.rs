//! What work does with its transaction, in each library's own terms.

use diesel::ExpressionMethods;
use diesel_async::{AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection};
use once::BoxError;
use sea_orm::{ConnectionTrait, DatabaseTransaction, EntityTrait, Set, TransactionTrait};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio_postgres::{GenericClient, Transaction};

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

pub(crate) enum Tx<'a, 'b> {
    Sqlx(&'a mut PgConnection),
    SeaOrm(&'a DatabaseTransaction),
    Diesel(&'a mut AsyncPgConnection),
    TokioPostgres(&'a mut Transaction<'b>),
}

impl Tx<'_, '_> {
    pub(crate) async fn run(&mut self, sql: &str) -> Result<(), BoxError> {
        match self {
            Self::Sqlx(tx) => _ = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut **tx).await?,
            Self::SeaOrm(tx) => _ = tx.execute_unprepared(sql).await?,
            Self::Diesel(tx) => tx.batch_execute(sql).await?,
            Self::TokioPostgres(tx) => tx.batch_execute(sql).await?,
        }
        Ok(())
    }

    /// Through the query builder, where there is one.
    pub(crate) async fn insert(&mut self, amount: i32) -> Result<(), BoxError> {
        match self {
            Self::Sqlx(tx) => _ = sqlx::query("INSERT INTO orders VALUES ($1)").bind(amount).execute(&mut **tx).await?,
            Self::SeaOrm(tx) => _ = order::Entity::insert(order::ActiveModel { amount: Set(amount) }).exec(*tx).await?,
            Self::Diesel(tx) => {
                diesel::insert_into(orders::table).values(orders::amount.eq(amount)).execute(*tx).await?;
            }
            Self::TokioPostgres(tx) => _ = insert_with(&**tx, amount).await?,
        }
        Ok(())
    }

    /// Inserts in a nested transaction, and commits that or drops it.
    pub(crate) async fn nest(&mut self, amount: i32, commits: bool) -> Result<(), BoxError> {
        macro_rules! nest {
            ($begin:expr, |$nested:pat_param| $tx:expr, $name:ident) => {{
                let $nested = $begin.await?;
                $tx.insert(amount).await?;
                if commits {
                    $name.commit().await?;
                }
            }};
        }
        match self {
            Self::Sqlx(tx) => nest!(tx.begin(), |mut nested| Tx::Sqlx(&mut nested), nested),
            Self::SeaOrm(tx) => nest!(tx.begin(), |nested| Tx::SeaOrm(&nested), nested),
            Self::TokioPostgres(tx) => nest!(tx.transaction(), |mut nested| Tx::TokioPostgres(&mut nested), nested),
            Self::Diesel(tx) => {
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

async fn insert_with(client: &impl GenericClient, amount: i32) -> Result<u64, tokio_postgres::Error> {
    client.execute("INSERT INTO orders VALUES ($1)", &[&amount]).await
}
