//! Joins each kind of connection to the store that lends it.

use crate::engine::{StepTransaction, Ticket};

/// A connection that `transaction` can lend: sqlx's `PgConnection`, `SqliteConnection` or
/// `MySqlConnection`, each with its feature. It cannot be implemented elsewhere.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a connection that `transaction` can lend",
    label = "expected `&mut PgConnection`, `&mut SqliteConnection` or `&mut MySqlConnection`",
    note = "each needs its feature of once-idempotency: `postgres`, `sqlite` or `mysql`"
)]
pub trait TransactionConnection {
    #[doc(hidden)]
    type Ticket: StepTransaction;

    #[doc(hidden)]
    fn borrow(lent: &mut <Self::Ticket as Ticket>::Connection) -> &mut Self;
}

macro_rules! sqlx_connections {
    ($($feature:literal: $connection:ident of $database:ident,)*) => {$(
        #[cfg(feature = $feature)]
        #[diagnostic::do_not_recommend]
        impl TransactionConnection for sqlx::$connection {
            type Ticket = crate::__private::Transaction<crate::store::sql::TableStore<crate::store::sql::Sqlx<sqlx::$database>>>;

            fn borrow(lent: &mut <Self::Ticket as Ticket>::Connection) -> &mut Self {
                lent.connection()
            }
        }
    )*};
}

sqlx_connections! {
    "postgres": PgConnection of Postgres,
    "sqlite": SqliteConnection of Sqlite,
    "mysql": MySqlConnection of MySql,
}
