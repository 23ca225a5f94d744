//! Exactly once: the work's writes and its record in one database transaction.

#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
mod open;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
mod ticket;

use crate::engine::Ticket;

/// A connection that `transaction` can lend: sqlx's `PgConnection`, `SqliteConnection` or
/// `MySqlConnection`, each with its feature. It cannot be implemented elsewhere.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a connection that `transaction` can lend",
    label = "expected `&mut PgConnection`, `&mut SqliteConnection` or `&mut MySqlConnection`",
    note = "each needs its feature of once-idempotency: `postgres`, `sqlite` or `mysql`"
)]
pub trait TransactionConnection {
    #[doc(hidden)]
    type Ticket: Ticket;

    #[doc(hidden)]
    fn borrow(connection: &mut <Self::Ticket as Ticket>::Connection) -> &mut Self;
}
