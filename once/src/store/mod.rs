//! Where records live, and the trait for keeping them elsewhere.
//!
//! [`MemoryStore`] is the default, and serves one process. The features `redis`, `postgres`,
//! `sqlite`, `mysql`, `sea-orm`, `diesel-async` and `tokio-postgres` each add a store that many
//! processes can share.

pub(crate) mod batch;
mod capabilities;
pub(crate) mod claim;
mod entry;
mod memory;
#[cfg(feature = "redis")]
mod redis;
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

use std::sync::Arc;

pub use bytes::Bytes;

pub use self::batch::Batch;
pub use self::capabilities::Capabilities;
pub use self::claim::{Claim, ClaimOutcome, Owner};
pub use self::entry::{Entry, State};
pub use self::memory::{Clock, ManualClock, MemoryStore, MemoryStoreBuilder};
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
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
pub use self::survey::{Finding, Page};
use crate::RecordId;
pub use crate::error::StoreError;
pub(crate) use crate::error::StoreResult;

/// Keeps one [`Entry`] for each [`RecordId`].
///
/// Each method is one atomic step, and may be sent twice with the same [`Claim`]. An entry past
/// its retention counts as absent, whether or not it has been swept. Time is the store's own.
/// The engine applies deadlines and retries, and may call from a runtime of its own.
///
/// Implement the methods as `async fn`, and check the result with the contract suite of the
/// `testing` feature. `docs/writing-a-store.md` has a whole example.
pub trait Store: Send + Sync + 'static {
    /// Takes the key if it is free, and otherwise says why not.
    ///
    /// With no entry, writes a running one that is leased for [`Claim::lease`] and kept for
    /// [`Claim::retention`]. With one, answers [`Claim::judge`]; if that is
    /// [`ClaimOutcome::TakenOver`], it first replaces the entry as if there were none.
    fn claim(&self, claim: &Claim) -> impl Future<Output = Result<ClaimOutcome, StoreError>> + Send;

    /// Restarts the lease and retention of a running entry of this owner, even if the lease has
    /// lapsed. Returns whether there was one. A lease of zero lapses at once.
    fn renew(&self, claim: &Claim) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Stores `record` for [`Claim::ttl`] in this owner's entry, keeping its fingerprint.
    /// Returns whether the entry is this owner's, also when it was already complete.
    fn complete(&self, claim: &Claim, record: &[u8]) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Deletes the entry if it is this owner's and is not complete.
    fn release(&self, claim: &Claim) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Reads an entry without changing it.
    fn lookup(&self, id: &RecordId) -> impl Future<Output = Result<Option<Entry>, StoreError>> + Send;

    /// Deletes an entry in any state. Returns whether there was one.
    fn remove(&self, id: &RecordId) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Deletes expired entries and counts them. A store that expires by itself keeps the default.
    fn sweep(&self) -> impl Future<Output = Result<u64, StoreError>> + Send {
        async { Ok(0) }
    }

    /// Adds `entry` to the journal of this owner's running key, even if the lease has lapsed. Returns
    /// false if the key is not that, or if `number` has other bytes. Numbers may come in any order.
    ///
    /// A journal passes to the owner that takes the key over, and ends when the key is completed,
    /// released or removed, or expires. Steps need this method and the next two.
    fn append(
        &self,
        _claim: &Claim,
        _number: u32,
        _entry: &[u8],
    ) -> impl Future<Output = Result<bool, StoreError>> + Send {
        async { Err(not_implemented("append")) }
    }

    /// Reads a key's journal, in order of number. It is empty if the key has none.
    fn journal(&self, _id: &RecordId) -> impl Future<Output = Result<Vec<(u32, Bytes)>, StoreError>> + Send {
        async { Err(not_implemented("journal")) }
    }

    /// Makes this owner's running entry [`State::Suspended`] for [`Claim::ttl`], with its fingerprint
    /// and journal. The owner can change it no further. A claim judged [`ClaimOutcome::Resumed`] takes it over.
    fn suspend(&self, _claim: &Claim) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Err(not_implemented("suspend")) }
    }

    /// Lists entries that are not complete, with a bounded amount of work for each page. `cursor` is
    /// empty for the first page, and then the last one's [`Page::next`].
    ///
    /// An entry that is unfinished throughout must be listed. One that changes meanwhile may be.
    fn unfinished(&self, _cursor: &[u8]) -> impl Future<Output = Result<Page, StoreError>> + Send {
        async { Err(not_implemented("unfinished")) }
    }

    /// Says what about this store's set-up could lose a record.
    fn check(&self) -> impl Future<Output = Result<Vec<Finding>, StoreError>> + Send {
        async { Err(not_implemented("check")) }
    }

    /// Makes what it can of several calls at once. The engine makes the rest one at a time, so
    /// only a wrapper around a built-in store has a reason to implement this.
    fn batch(&self, _batch: &mut Batch) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }

    /// Whether other processes see these records. Once a process has such a store, falling back
    /// to the default memory store is an error.
    fn is_shared(&self) -> bool {
        true
    }

    /// What a built-in store can do beyond these methods. A wrapper returns its inner store's, which
    /// keeps `transaction`. Around a [`MemoryStore`] it may do so only if its own methods never wait.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }
}

fn not_implemented(method: &str) -> StoreError {
    StoreError::unsupported(format!("this needs `Store::{method}`, which the store does not implement"))
}

macro_rules! forward {
    ($($method:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $method(&self, $($argument: $type),*) -> impl Future<Output = Result<$output, StoreError>> + Send {
            S::$method(self, $($argument),*)
        }
    )*};
}

impl<S: Store> Store for Arc<S> {
    forward! {
        claim(claim: &Claim) -> ClaimOutcome;
        renew(claim: &Claim) -> bool;
        complete(claim: &Claim, record: &[u8]) -> bool;
        release(claim: &Claim) -> ();
        lookup(id: &RecordId) -> Option<Entry>;
        remove(id: &RecordId) -> bool;
        sweep() -> u64;
        append(claim: &Claim, number: u32, entry: &[u8]) -> bool;
        journal(id: &RecordId) -> Vec<(u32, Bytes)>;
        suspend(claim: &Claim) -> ();
        unfinished(cursor: &[u8]) -> Page;
        check() -> Vec<Finding>;
        batch(batch: &mut Batch) -> ();
    }

    fn is_shared(&self) -> bool {
        S::is_shared(self)
    }

    fn capabilities(&self) -> Capabilities {
        S::capabilities(self)
    }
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
