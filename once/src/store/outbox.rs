//! What the engine needs of a store to save a job in a transaction of the application's.
//!
//! Such a job appears at the commit, which may come long after its due time, when every search has passed that time. So
//! it is saved as due decades ago. That stretch of the index is the *outbox*: searches list it apart, and move each key
//! in it to the present.

use std::time::Duration;

use bytes::Bytes;

use super::transaction::TransactionStore;
use super::{Found, Owner, Row, StoreResult};
use crate::error::ConfigError;
use crate::format::RecordId;

#[allow(missing_debug_implementations)]
pub struct JobRow {
    pub id: RecordId,
    pub row: Row,
    pub input: Bytes,
    /// The owner of an unfinished key that counts as expired, and may be overwritten if it is due.
    pub replaces: Option<Owner>,
    /// The deadline of each call on the store's own connections. The application's has none, since a statement that is
    /// cancelled may still be applied and committed.
    pub timeout: Duration,
}

#[allow(missing_debug_implementations)]
pub enum Saved {
    Inserted,
    /// This key is in the way. `None` if it has gone since.
    Exists(Option<Found>),
    Misconfigured(ConfigError),
}

/// A store that can write through a connection of type `C`.
pub trait Outbox<C>: TransactionStore {
    /// A key that is in the way must not fail the transaction. One that was committed before the call must not stay locked by it.
    fn save_job(&self, transaction: &mut C, job: &JobRow) -> impl Future<Output = StoreResult<Saved>> + Send;
}

/// What [`NewJob::in_transaction`](crate::NewJob::in_transaction) takes. It cannot be implemented elsewhere.
///
/// | Store | Transaction |
/// |---|---|
/// | On sqlx | `&mut Transaction`, or `&mut` to its `PgConnection`, `SqliteConnection` or `MySqlConnection` |
/// | `SeaOrmStore` | `&DatabaseTransaction` |
/// | `DieselStore` | `&mut AsyncPgConnection` |
/// | `TokioPostgresStore` | A reference to tokio-postgres's or deadpool's `Transaction`, or to a `TokioPostgresTransaction` |
#[diagnostic::on_unimplemented(
    message = "a job cannot be saved in `{Self}`",
    label = "expected a reference to a transaction, such as `&mut *tx`, or `&tx` with SeaORM",
    note = "to save the job at once, leave out `in_transaction` and await the call",
    note = "each kind of transaction needs its feature of once-idempotency: `postgres`, `sqlite`, `mysql`, `sea-orm`, `diesel-async` or `tokio-postgres`"
)]
pub trait JobTransaction: Send + Sized {
    #[doc(hidden)]
    type Store: Outbox<Self>;
}
