//! Where records live, and the trait for keeping them elsewhere.
//!
//! [`MemoryStore`] is the default, and serves one process. The features `redis`, `postgres`,
//! `sqlite`, `mysql`, `sea-orm`, `diesel-async` and `tokio-postgres` each add a store that many
//! processes can share.

mod capabilities;
mod entry;
mod erased;
mod memory;
#[cfg(feature = "recovery")]
pub(crate) mod outbox;
#[cfg(feature = "redis")]
mod redis;
mod row;
#[cfg(any(
    feature = "postgres",
    feature = "sqlite",
    feature = "mysql",
    feature = "diesel-async",
    feature = "tokio-postgres"
))]
pub(crate) mod sql;
mod survey;
pub(crate) mod transaction;
mod write;

use std::sync::Arc;

pub use bytes::Bytes;
use futures_util::FutureExt;

pub use self::capabilities::Capabilities;
pub use self::entry::{Entry, State};
pub(crate) use self::erased::ErasedStore;
pub use self::memory::{ManualClock, MemoryStore, MemoryStoreBuilder};
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
pub use self::row::{Found, Owner, Row, Stored};
#[cfg(feature = "diesel-async")]
pub use self::sql::DieselStore;
#[cfg(feature = "mysql")]
pub use self::sql::MySqlStore;
#[cfg(feature = "postgres")]
pub use self::sql::PostgresStore;
#[cfg(feature = "sea-orm")]
pub use self::sql::SeaOrmStore;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
pub use self::sql::SqlStore;
#[cfg(feature = "sqlite")]
pub use self::sql::SqliteStore;
#[cfg(feature = "tokio-postgres")]
pub use self::sql::{TokioPostgresStore, TokioPostgresTransaction};
pub use self::survey::{Finding, Listed, Listing, Page};
pub(crate) use self::write::WriteKind;
pub use self::write::{Change, Condition, Write, Written};
pub use crate::error::StoreError;
pub(crate) use crate::error::StoreResult;
use crate::format::RecordId;

/// Keeps keys, and applies conditional writes to them. What a key's state means is the engine's concern.
///
/// Time is the store's own. The engine applies deadlines and retries, and may call from a runtime of its own.
///
/// Implement the methods as `async fn`, and check the result with the contract suite of the
/// `testing` feature. `docs/reference/writing-a-store.md` has a whole example.
pub trait Store: Send + Sync + 'static {
    /// Applies each write whose [condition holds](Write::applies_to), and answers each in order.
    ///
    /// The writes do not depend on each other, and may be applied in any order. Any may arrive twice, or late.
    fn write(&self, writes: &[Write]) -> impl Future<Output = Result<Vec<Written>, StoreError>> + Send;

    /// Reads a key with its input and journal, all as of one moment.
    fn read(&self, id: &RecordId) -> impl Future<Output = Result<Option<Stored>, StoreError>> + Send;

    /// Reads those of these keys that are cheap to read together, each as [`read`](Self::read) would.
    ///
    /// Recovery calls it for a backlog, if the store [takes batches](Capabilities::with_batches). It may leave out any
    /// key, which is then read alone, and by default it leaves out all.
    fn read_many(&self, _ids: &[RecordId]) -> impl Future<Output = Result<Vec<(RecordId, Stored)>, StoreError>> + Send {
        async { Ok(Vec::new()) }
    }

    /// Lists the keys that have no record, in order of due time.
    ///
    /// It does no harm to list more than was asked for, a key twice, or one that has ended or expired.
    /// It may leave out a key that was inserted with no input and a due time in the future, and has had no write since.
    fn unfinished(&self, listing: &Listing) -> impl Future<Output = Result<Page, StoreError>> + Send;

    /// Deletes expired keys and counts them. A store that expires them by itself returns 0.
    fn sweep(&self) -> impl Future<Output = Result<u64, StoreError>> + Send;

    /// Says what about this store's set-up could lose a record.
    fn check(&self) -> impl Future<Output = Result<Vec<Finding>, StoreError>> + Send;

    /// How the engine should call this store. A wrapper returns its inner store's, which keeps `transaction`.
    /// Around a [`MemoryStore`] it may do so only if its own methods never wait.
    fn capabilities(&self) -> Capabilities;
}

/// Implements [`Store`] by passing each call to `$inner`.
macro_rules! forward_store {
    (|$this:ident| $inner:expr) => {
        $crate::store::forward_store! {
            $this $inner;
            write(writes: &[$crate::store::Write]) -> Vec<$crate::store::Written>;
            read(id: &$crate::format::RecordId) -> Option<$crate::store::Stored>;
            read_many(ids: &[$crate::format::RecordId]) -> Vec<($crate::format::RecordId, $crate::store::Stored)>;
            unfinished(listing: &$crate::store::Listing) -> $crate::store::Page;
            sweep() -> u64;
            check() -> Vec<$crate::store::Finding>;
        }

        fn capabilities(&self) -> $crate::store::Capabilities {
            let $this = self;
            $inner.capabilities()
        }
    };
    ($this:ident $inner:expr; $($method:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        fn $method(&self, $($argument: $type),*) -> impl Future<Output = Result<$output, $crate::store::StoreError>> + Send {
            let $this = self;
            $inner.$method($($argument),*)
        }
    )+};
}
use forward_store;

impl<S: Store> Store for Arc<S> {
    forward_store!(|store| **store);
}

/// Gives a store call a deadline.
pub(crate) fn within<T>(
    deadline: std::time::Duration,
    call: impl Future<Output = StoreResult<T>>,
) -> impl Future<Output = StoreResult<T>> {
    tokio::time::timeout(deadline, call).map(|reply| reply.map_err(StoreError::new)?)
}

/// Whole milliseconds, the unit of the shared stores.
#[cfg(any(
    feature = "redis",
    feature = "postgres",
    feature = "sqlite",
    feature = "mysql",
    feature = "diesel-async",
    feature = "tokio-postgres"
))]
fn millis(duration: std::time::Duration) -> i64 {
    // The cap leaves room to add the time of day, and is exact in a Lua number.
    duration.as_millis().min(1 << 46) as i64
}
