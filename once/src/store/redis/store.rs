//! The store's type and its settings.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use redis::aio::{ConnectionLike, ConnectionManager};

use super::index_entry::IndexEntry;
use super::link::Reconnecting;
use super::requirement::Requirement;
use super::slots::RecentSlots;

const PREFIX: &str = "once:";

/// Keeps records in Redis 7 or later, or Valkey; on one server or a Cluster.
///
/// A server that can evict records is refused: run it with `maxmemory-policy noeviction`. A restart
/// without persistence or a failover can also lose records, and **a lost key runs again**.
///
/// A user whose ACL lacks a command that the store needs is refused too. `docs/reference/stores.md` has the rule.
///
/// ```no_run
/// use once::{Once, store::RedisStore};
///
/// # async fn start() -> Result<(), once::BoxError> {
/// let store = RedisStore::connect("redis://127.0.0.1/2").await?.prefix("shop:once:");
/// Once::builder().store(store).build()?.install()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore<C = ConnectionManager> {
    pub(super) link: Arc<Reconnecting<C>>,
    /// Opened by its first use, so it is driven by the thread that renews.
    pub(super) renewals: Option<Arc<Reconnecting<C>>>,
    pub(super) prefix: Arc<str>,
    /// `None` if eviction is allowed.
    pub(super) no_eviction: Option<Arc<Requirement>>,
    pub(super) permissions: Arc<Requirement>,
    /// Entries that wait to be removed from the index.
    pub(super) ended: Arc<Mutex<Vec<IndexEntry>>>,
    pub(super) slots: Arc<RecentSlots>,
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// Uses a connection that you already have, such as a `ClusterConnection`.
    ///
    /// It should reconnect by itself, and must not read from replicas. Renewals share it, so they
    /// stop while the runtime that opened it is blocked.
    pub fn new(connection: C) -> Self {
        Self::on(Reconnecting::new(connection, None))
    }

    pub(super) fn on(link: Reconnecting<C>) -> Self {
        Self {
            link: Arc::new(link),
            renewals: None,
            prefix: PREFIX.into(),
            no_eviction: Some(Arc::default()),
            permissions: Arc::default(),
            ended: Arc::default(),
            slots: Arc::default(),
        }
    }

    /// Accepts a server that has a `maxmemory` and a policy that evicts. **A retry of an evicted key runs again.**
    ///
    /// Otherwise such a server is a configuration error: from `build` after [`connect`](RedisStore::connect),
    /// and from each call on a connection of your own.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        Self { no_eviction: None, ..self }
    }

    /// What every key starts with; `once:` by default. The record's id follows, in hex.
    ///
    /// Braces must make a Cluster hash tag, as in `{shop}:once:`. Any other is a configuration error from `build`.
    ///
    /// After [`connect`](RedisStore::connect), giving the store to a builder then blocks for up to a second, to ask
    /// whether the user's ACL covers this prefix.
    #[must_use]
    pub fn prefix(self, prefix: &str) -> Self {
        // A clone with the old prefix has another index, and the ACL may treat its keys differently.
        Self { prefix: prefix.into(), permissions: Arc::default(), ended: Arc::default(), ..self }
    }
}

impl<C> fmt::Debug for RedisStore<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
