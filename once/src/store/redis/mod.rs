//! The Redis store.

mod eviction;
mod heads;
mod index;
mod keys;
mod link;
mod listing;
mod migrate;
mod permissions;
mod replays;
mod requirement;
mod scripts;
mod slots;
mod survey;
mod sweep;
mod value;
mod writes;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::{join, join_all};
use parking_lot::Mutex;
use redis::aio::{ConnectionLike, ConnectionManager, ConnectionManagerConfig};
use redis::io::tcp::TcpSettings;
use redis::{Client, IntoConnectionInfo};

use self::index::IndexEntry;
use self::keys::Keys;
use self::link::{Reconnecting, failure};
use self::replays::Replays;
use self::requirement::Requirement;
use self::slots::RecentSlots;
use self::value::Key;
use super::{Capabilities, Finding, Listing, Page, Store, Stored, Write, WriteKind, Written};
use crate::error::{ConfigError, StoreError, StoreResult};
use crate::format::RecordId;

/// Commands of one kind in flight. The connection pipelines them: none waits for the reply to another.
const PIPELINE_DEPTH: usize = 1024;
const PREFIX: &str = "once:";

type Journal = Vec<(u32, Bytes)>;
type HashFields = Vec<(String, Vec<u8>)>;

/// Keeps records in Redis 7 or later, or Valkey; on one server or a Cluster.
///
/// A server that can evict records is refused: run it with `maxmemory-policy noeviction`. A restart
/// without persistence or a failover can also lose records, and **a lost key runs again**.
///
/// A user whose ACL lacks a command that the store needs is refused too. `docs/stores.md` has the rule.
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
    link: Arc<Reconnecting<C>>,
    /// Opened by its first use, so it is driven by the thread that renews.
    renewals: Option<Arc<Reconnecting<C>>>,
    prefix: Arc<str>,
    /// `None` if eviction is allowed.
    no_eviction: Option<Arc<Requirement>>,
    permissions: Arc<Requirement>,
    /// Entries that wait to be removed from the index.
    ended: Arc<Mutex<Vec<IndexEntry>>>,
    replays: Arc<Replays>,
    slots: Arc<RecentSlots>,
}

impl RedisStore {
    /// Connects to one server, and reconnects whenever it must. The URL's path is the database.
    ///
    /// # Errors
    /// If the URL is malformed, or the server cannot be reached now.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        let tcp = TcpSettings::default().set_nodelay(true);
        // Without this, a peer that vanishes holds the connection for a quarter of an hour.
        #[cfg(target_os = "linux")]
        let tcp = tcp.set_user_timeout(Duration::from_secs(15));
        let client = Client::open(url.into_connection_info().map_err(StoreError::new)?.set_tcp_settings(tcp))
            .map_err(StoreError::new)?;
        // `store_timeout` is the one deadline, and a long back-off would outlast the outage.
        let config = ConnectionManagerConfig::new()
            .set_response_timeout(None)
            .set_connection_timeout(Some(Duration::from_secs(5)))
            .set_max_delay(Duration::from_millis(250));
        let connection =
            ConnectionManager::new_with_config(client.clone(), config.clone()).await.map_err(StoreError::new)?;
        let dial = move || ConnectionManager::new_lazy_with_config(client.clone(), config.clone());
        let renewals = Reconnecting::new(dial().map_err(StoreError::new)?, Some(Box::new(dial.clone())));
        let link = Reconnecting::new(connection, Some(Box::new(dial)));
        let store = Self { renewals: Some(Arc::new(renewals)), ..Self::on(link) };
        join(store.refresh_eviction(), store.refresh_permissions()).await;
        Ok(store)
    }
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// Uses a connection that you already have, such as a `ClusterConnection`.
    ///
    /// It should reconnect by itself, and must not read from replicas. Renewals share it, so they
    /// stop while the runtime that opened it is blocked.
    pub fn new(connection: C) -> Self {
        Self::on(Reconnecting::new(connection, None))
    }

    fn on(link: Reconnecting<C>) -> Self {
        Self {
            link: Arc::new(link),
            renewals: None,
            prefix: PREFIX.into(),
            no_eviction: Some(Arc::default()),
            permissions: Arc::default(),
            ended: Arc::default(),
            replays: Arc::default(),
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

    /// A key up to its byte `last`, or to its end for -1. The journal is empty unless it is asked for.
    async fn read_key(&self, id: &RecordId, with_journal: bool, last: i64) -> StoreResult<Option<(Key, Journal)>> {
        let keys = Keys::of(&self.prefix, id, with_journal);
        let found: Option<(_, _, _, HashFields)> =
            scripts::READ.run(&self.link, keys.names(), last).await.map_err(failure)?;
        let Some((value, ttl, now, fields)) = found else { return Ok(None) };
        let entries = fields.into_iter().filter_map(|(field, entry)| Some((field.parse().ok()?, entry.into())));
        Ok(Some((Key::decode(value, ttl, now)?, entries.collect())))
    }

    /// A key whose input or record may be cut short.
    async fn read_head(&self, id: &RecordId) -> StoreResult<Option<Key>> {
        Ok(self.read_key(id, false, value::MAX_HEAD as i64).await?.map(|(key, _)| key))
    }
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Store for RedisStore<C> {
    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>, StoreError> {
        // A lone write's future is large, and `join_all` would copy it several times.
        if let [write] = writes {
            return Ok(vec![self.apply(write).await.unwrap_or_else(Written::Failed)]);
        }
        Ok(join_all(writes.iter().map(|write| self.apply(write).unwrap_or_else(Written::Failed))).await)
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        let with_journal = self.link.is_one_server();
        let mut found = self.read_key(id, with_journal, -1).await?;
        if !with_journal && found.as_ref().is_some_and(|(key, _)| key.has_journal) {
            found = self.read_key(id, true, -1).await?;
        }
        Ok(found.map(|(key, journal)| Stored { found: key.found, input: key.input, journal }))
    }

    async fn unfinished(&self, listing: &Listing) -> Result<Page, StoreError> {
        self.list(listing).await
    }

    /// Keys expire by themselves, but their entries in the index do not.
    async fn sweep(&self) -> Result<u64, StoreError> {
        self.sweep_index().await.map(|()| 0)
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        self.findings().await.map_err(failure)
    }

    fn capabilities(&self) -> Capabilities {
        let problem = || self.permissions_problem().or_else(|| self.eviction_problem());
        Capabilities {
            // A batch is sent from the thread that renews, which must be the one that opens their connection.
            batched: if self.renewals.is_some() { &[WriteKind::Renew] } else { &[] },
            concurrency: Some(PIPELINE_DEPTH),
            config_error: keys::prefix_error(&self.prefix).or_else(|| Some(ConfigError::new("store", problem()?))),
            ..Capabilities::default()
        }
    }
}

impl<C> fmt::Debug for RedisStore<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
