//! The Redis store.

mod eviction;
mod keys;
mod link;
mod scripts;
mod survey;
mod value;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::{ConnectionLike, ConnectionManager, ConnectionManagerConfig};
use redis::io::tcp::TcpSettings;
use redis::{Client, IntoConnectionInfo};

use self::eviction::Eviction;
use self::keys::Keys;
use self::link::{Reconnecting, failure};
use super::{Bytes, Capabilities, Claim, ClaimOutcome, Entry, Finding, Page, Store, StoreError, millis};
use crate::{ConfigError, OnInterrupt, RecordId};

/// The default of `proto-max-bulk-len`. Past it, the server drops the connection.
const MAX_VALUE: usize = 512 << 20;
/// Commands of one kind in flight. The connection pipelines them: none waits for the reply to another.
const PIPELINE_DEPTH: usize = 1024;
const PREFIX: &str = "once:";
/// How long a renewal waits for its own connection before it tries the main one.
const RENEWAL_CONNECTION_TIMEOUT: Duration = Duration::from_millis(500);

/// Keeps records in Redis 7 or later, or Valkey; on one server or a Cluster.
///
/// A server that can evict records is refused: run it with `maxmemory-policy noeviction`. A restart
/// without persistence or a failover can also lose records, and **a lost key runs again**.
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
    /// Opened by the first renewal, so it is driven by the thread that renews.
    renewals: Option<Arc<Reconnecting<C>>>,
    prefix: Arc<str>,
    /// `None` if eviction is allowed.
    eviction: Option<Arc<Eviction>>,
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
        let (link, eviction) = (Arc::new(link), Arc::<Eviction>::default());
        eviction.refresh(&link).await;
        Ok(Self { link, renewals: Some(Arc::new(renewals)), prefix: PREFIX.into(), eviction: Some(eviction) })
    }
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// Uses a connection that you already have, such as a `ClusterConnection`.
    ///
    /// It should reconnect by itself, and must not read from replicas. Renewals share it, so they
    /// stop while the runtime that opened it is blocked.
    pub fn new(connection: C) -> Self {
        let link = Arc::new(Reconnecting::new(connection, None));
        Self { link, renewals: None, prefix: PREFIX.into(), eviction: Some(Arc::default()) }
    }

    /// Accepts a server that has a `maxmemory` and a policy that evicts. **A retry of an evicted key runs again.**
    ///
    /// Otherwise such a server is a configuration error: from `build` after [`connect`](RedisStore::connect),
    /// and from each call on a connection of your own.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        Self { eviction: None, ..self }
    }

    /// What every key starts with; `once:` by default. The record's id follows, in hex.
    #[must_use]
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.into();
        self
    }

    fn keys(&self, claim: &Claim) -> Keys {
        Keys::new(&self.prefix, &claim.id, claim.has_journal)
    }

    fn keys_with_journal(&self, id: &RecordId) -> Result<Keys, StoreError> {
        let keys = Some(Keys::new(&self.prefix, id, true)).filter(|keys| keys.journal.is_some());
        keys.ok_or_else(|| StoreError::unsupported("steps need a `prefix` whose braces, if any, make a hash tag"))
    }
}

/// A lease longer than the record's, in case a renewal that was sent before the journal began arrives after it.
fn journal_retention(claim: &Claim) -> i64 {
    millis(claim.retention().saturating_add(claim.lease))
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Store for RedisStore<C> {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        if let Some(eviction) = &self.eviction {
            eviction.refresh(&self.link).await;
            eviction.problem().map(StoreError::unsupported).map_or(Ok(()), Err)?;
        }
        let (key, running, retention) = (self.keys(claim).record, value::running(claim), millis(claim.retention()));
        let mut set = redis::Cmd::with_capacity(7, 256);
        set.arg("SET").arg(&key).arg(&running).arg("NX").arg("GET").arg("PX").arg(retention);
        let found = match self.link.send(&set).await {
            Ok(Some(found)) => found,
            Ok(None) => return Ok(ClaimOutcome::Acquired),
            // A full server refuses every `SET`, but the keys that it has must still replay.
            Err(error) if error.code() == Some("OOM") => {
                let outcome = self.lookup(&claim.id).await?.map(|entry| claim.judge(entry));
                return outcome.filter(|outcome| !outcome.replaces_an_owner()).ok_or_else(|| failure(error));
            }
            Err(error) => return Err(failure(error)),
        };
        match claim.judge(value::decode(found, i64::MAX)?) {
            ClaimOutcome::InProgress | ClaimOutcome::Resumed => {}
            outcome => return Ok(outcome),
        }
        // Another owner has the key. A script checks whether its lease has lapsed, and takes over if so.
        let takes_over = claim.on_interrupt == OnInterrupt::Retry;
        let arguments = (running, retention, takes_over, claim.resumes, journal_retention(claim));
        let found = scripts::CLAIM.run(&self.link, &self.keys(&claim.with_journal()), arguments).await?;
        Ok(match entry(found)?.map(|entry| claim.judge(entry)) {
            // The script found this claim's own entry, so it was sent twice, and the first took over.
            Some(ClaimOutcome::Acquired) => ClaimOutcome::TakenOver,
            outcome => outcome.unwrap_or(ClaimOutcome::Acquired),
        })
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        let arguments = (value::running_head(claim), millis(claim.retention()), journal_retention(claim));
        let keys = self.keys(claim);
        if let Some(link) = &self.renewals
            && let Ok(Ok(true)) =
                tokio::time::timeout(RENEWAL_CONNECTION_TIMEOUT, scripts::RENEW.run(link, &keys, &arguments)).await
        {
            return Ok(true);
        }
        // The server may take no new connection, or the two may lead to different servers after a failover.
        scripts::RENEW.run(&self.link, &keys, arguments).await
    }

    async fn complete(&self, claim: &Claim, record: &[u8]) -> Result<bool, StoreError> {
        if record.len() > MAX_VALUE - value::HEAD {
            return Err(StoreError::too_large("Redis holds at most 512 MiB in a value"));
        }
        if claim.replaces_resolution {
            let arguments = (value::completed(claim, record), millis(claim.ttl));
            return scripts::REPLACE_RESOLUTION.run(&self.link, &self.keys(claim), arguments).await;
        }
        let arguments = (value::running_head(claim), value::completed(claim, record), millis(claim.ttl));
        scripts::COMPLETE.run(&self.link, &self.keys(claim), arguments).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        let head = value::running_head(claim);
        scripts::RELEASE.run(&self.link, &self.keys(claim), head).await
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        entry(scripts::LOOKUP.run(&self.link, &Keys::new(&self.prefix, id, false), None::<&str>).await?)
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        // A repeated `DEL` could delete a later claim, so it is the `EXISTS` that finds a stale connection.
        let Keys { record, journal } = Keys::new(&self.prefix, id, true);
        let exists = self.link.send::<bool>(&redis::Cmd::exists(&record)).await.map_err(failure)?;
        Ok(exists && self.link.send_once(redis::Cmd::del(record).arg(journal)).await.map_err(failure)?)
    }

    async fn append(&self, claim: &Claim, number: u32, entry: &[u8]) -> Result<bool, StoreError> {
        let arguments = (value::running_head(claim), number, entry, journal_retention(claim));
        scripts::APPEND.run(&self.link, &self.keys_with_journal(&claim.id)?, arguments).await
    }

    async fn journal(&self, id: &RecordId) -> Result<Vec<(u32, Bytes)>, StoreError> {
        let fields: Vec<(String, Vec<u8>)> =
            scripts::JOURNAL.run(&self.link, &self.keys_with_journal(id)?, None::<&str>).await?;
        let mut entries: Vec<_> =
            fields.into_iter().filter_map(|(field, entry)| Some((field.parse().ok()?, entry.into()))).collect();
        entries.sort_unstable_by_key(|(number, _)| *number);
        Ok(entries)
    }

    async fn suspend(&self, claim: &Claim) -> Result<(), StoreError> {
        let arguments = (value::running_head(claim), value::running(&claim.suspended()), millis(claim.ttl));
        scripts::SUSPEND.run(&self.link, &self.keys_with_journal(&claim.id)?, arguments).await
    }

    async fn unfinished(&self, cursor: &[u8]) -> Result<Page, StoreError> {
        self.scan(cursor).await
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        self.findings().await.map_err(failure)
    }

    fn capabilities(&self) -> Capabilities {
        let problem = self.eviction.as_ref().and_then(|eviction| eviction.problem());
        let config_error = problem.map(|problem| ConfigError::new("store", problem));
        Capabilities { concurrency: Some(PIPELINE_DEPTH), config_error, ..Capabilities::default() }
    }
}

impl<C> fmt::Debug for RedisStore<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

fn entry((found, millis_left): (Option<Vec<u8>>, i64)) -> Result<Option<Entry>, StoreError> {
    found.map(|found| value::decode(found, millis_left)).transpose()
}
