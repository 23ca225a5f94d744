//! Joins each kind of connection to the store that lends it.

use crate::engine::{StepTransaction, Ticket};

/// A connection that `transaction` can lend, each with its feature: sqlx's `PgConnection`,
/// `SqliteConnection` or `MySqlConnection`, SeaORM's `DatabaseTransaction`, Diesel's
/// `AsyncPgConnection`, or `TokioPostgresTransaction`. It cannot be implemented elsewhere.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a connection that `transaction` can lend",
    label = "expected the store's connection, such as `&mut PgConnection` or `&DatabaseTransaction`",
    note = "each needs its feature of once-idempotency: `postgres`, `sqlite`, `mysql`, `sea-orm`, `diesel-async` or `tokio-postgres`"
)]
pub trait TransactionConnection {
    #[doc(hidden)]
    type Ticket: StepTransaction;

    #[doc(hidden)]
    fn borrow(lent: &mut <Self::Ticket as Ticket>::Connection) -> &mut Self;
}

/// What the attribute can lend: a [`TransactionConnection`], or a transaction that borrows its client for `'a`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a connection that `transaction` can lend",
    label = "expected the store's connection, such as `&mut PgConnection` or `&DatabaseTransaction`",
    note = "each needs its feature of once-idempotency: `postgres`, `sqlite`, `mysql`, `sea-orm`, `diesel-async` or `tokio-postgres`"
)]
#[allow(missing_docs)]
pub trait Lend<'a> {
    type Ticket: StepTransaction;
    type Loan;

    fn lend(lent: &'a mut <Self::Ticket as Ticket>::Connection) -> Self::Loan;

    fn borrow(loan: &mut Self::Loan) -> &mut Self;
}

#[diagnostic::do_not_recommend]
impl<'a, X: TransactionConnection + 'a> Lend<'a> for X {
    type Ticket = X::Ticket;
    type Loan = &'a mut X;

    fn lend(lent: &'a mut <Self::Ticket as Ticket>::Connection) -> &'a mut X {
        TransactionConnection::borrow(lent)
    }

    fn borrow(loan: &mut Self::Loan) -> &mut Self {
        loan
    }
}

macro_rules! connections {
    ($($feature:literal: $connection:ty, $driver:ty, |$session:ident| $borrow:expr;)*) => {$(
        #[cfg(feature = $feature)]
        const _: () = {
            use crate::store::sql::{TableStore, driver};

            #[diagnostic::do_not_recommend]
            impl TransactionConnection for $connection {
                type Ticket = crate::engine::Transaction<TableStore<$driver>>;

                fn borrow($session: &mut <Self::Ticket as Ticket>::Connection) -> &mut Self {
                    $borrow
                }
            }
        };
    )*};
}

connections! {
    "postgres": sqlx::PgConnection, driver::sqlx::Sqlx<sqlx::Postgres>, |session| session.connection();
    "sqlite": sqlx::SqliteConnection, driver::sqlx::Sqlx<sqlx::Sqlite>, |session| session.connection();
    "mysql": sqlx::MySqlConnection, driver::sqlx::Sqlx<sqlx::MySql>, |session| session.connection();
    "sea-orm": sea_orm::DatabaseTransaction, driver::sea_orm::SeaOrm, |session| session.connection().transaction();
    "diesel-async": diesel_async::AsyncPgConnection, driver::clients::Clients<driver::diesel::DieselPool>,
        |session| session.connection().client();
    "tokio-postgres": crate::store::TokioPostgresTransaction, driver::clients::Clients<deadpool_postgres::Pool>,
        |session| session.connection().transaction();
}

macro_rules! borrowing_transactions {
    ($($library:ident),*) => {$(
        #[cfg(feature = "tokio-postgres")]
        #[diagnostic::do_not_recommend]
        impl<'a> Lend<'a> for $library::Transaction<'a> {
            type Ticket = <crate::store::TokioPostgresTransaction as TransactionConnection>::Ticket;
            type Loan = crate::store::sql::driver::tokio_postgres_loan::Loan<'a>;

            fn lend(session: &'a mut <Self::Ticket as Ticket>::Connection) -> Self::Loan {
                session.connection().transaction().lend()
            }

            fn borrow(loan: &mut Self::Loan) -> &mut Self {
                loan
            }
        }
    )*};
}

borrowing_transactions!(tokio_postgres, deadpool_postgres);
