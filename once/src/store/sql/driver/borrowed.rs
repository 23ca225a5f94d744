//! The connections that the application lends for one statement, inside its own transaction.

use super::{Driver, QueryOutput, ResultRowOf, Sql};
use crate::store::sql::error::SqlResult;

pub trait Borrowed: Send {
    type Driver: Driver;

    fn run(&mut self, sql: Sql<'_>) -> impl Future<Output = SqlResult<QueryOutput<ResultRowOf<Self::Driver>>>> + Send;
}

macro_rules! borrowed {
    ($($feature:literal: [$($type:ty),+], $driver:ty, |$this:ident, $sql:ident| $run:expr;)*) => {$($(
        #[cfg(feature = $feature)]
        impl Borrowed for $type {
            type Driver = $driver;

            async fn run(&mut self, $sql: Sql<'_>) -> SqlResult<QueryOutput<ResultRowOf<$driver>>> {
                let $this = &mut *self;
                $run.await
            }
        }
    )+)*};
}

borrowed! {
    "postgres": [&mut sqlx::PgConnection, &mut sqlx::Transaction<'_, sqlx::Postgres>], super::sqlx::Sqlx<sqlx::Postgres>,
        |connection, sql| <sqlx::Postgres as super::sqlx::SqlxDatabase>::run(connection, sql);
    "sqlite": [&mut sqlx::SqliteConnection, &mut sqlx::Transaction<'_, sqlx::Sqlite>], super::sqlx::Sqlx<sqlx::Sqlite>,
        |connection, sql| <sqlx::Sqlite as super::sqlx::SqlxDatabase>::run(connection, sql);
    "mysql": [&mut sqlx::MySqlConnection, &mut sqlx::Transaction<'_, sqlx::MySql>], super::sqlx::Sqlx<sqlx::MySql>,
        |connection, sql| <sqlx::MySql as super::sqlx::SqlxDatabase>::run(connection, sql);
    "sea-orm": [&sea_orm::DatabaseTransaction, &mut sea_orm::DatabaseTransaction], super::sea_orm::SeaOrm,
        |transaction, sql| futures_util::TryFutureExt::err_into(super::sea_orm::run_in(transaction, sql));
    "diesel-async": [&mut diesel_async::AsyncPgConnection], super::clients::Clients<super::diesel::DieselPool>,
        |connection, sql| super::diesel::run(connection, sql);
    "tokio-postgres": [&tokio_postgres::Transaction<'_>, &mut tokio_postgres::Transaction<'_>],
        super::clients::Clients<deadpool_postgres::Pool>,
        |transaction, sql| super::tokio_postgres::run(transaction.client(), None, sql);
    "tokio-postgres": [&deadpool_postgres::Transaction<'_>, &mut deadpool_postgres::Transaction<'_>],
        super::clients::Clients<deadpool_postgres::Pool>,
        |transaction, sql| super::tokio_postgres::run(transaction.client(), Some(&transaction.statement_cache), sql);
    "tokio-postgres": [&super::tokio_postgres::TokioPostgresTransaction, &mut super::tokio_postgres::TokioPostgresTransaction],
        super::clients::Clients<deadpool_postgres::Pool>,
        |transaction, sql| super::tokio_postgres::run(transaction, Some(&transaction.get().statement_cache), sql);
}
