//! The Redis store.

mod link;
mod scripts;
mod value;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::{ConnectionLike, ConnectionManager, ConnectionManagerConfig};
use redis::io::tcp::TcpSettings;
use redis::{Client, IntoConnectionInfo};

use self::link::{Reconnecting, failure};
use super::{Capabilities, Claim, ClaimOutcome, Entry, Store, StoreError, millis};
use crate::{OnInterrupt, RecordId};

/// The default of `proto-max-bulk-len`. Past it, the server drops the connection.
const MAX_VALUE: usize = 512 << 20;
/// Commands of one kind in flight. The connection pipelines them: none waits for the reply to another.
const PIPELINE_DEPTH: usize = 1024;
const PREFIX: &str = "once:";
/// How long a renewal waits for its own connection before it tries the main one.
const RENEWAL_CONNECTION_TIMEOUT: Duration = Duration::from_millis(500);

/// Keeps records in Redis 7 or later, or Valkey; on one server or a Cluster.
///
/// Run the server with `maxmemory-policy noeviction`. Any other policy, a restart without
/// persistence, or a failover can lose records, and **a lost key runs again**.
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
        Ok(Self { link: Arc::new(link), renewals: Some(Arc::new(renewals)), prefix: PREFIX.into() })
    }
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// Uses a connection that you already have, such as a `ClusterConnection`.
    ///
    /// It should reconnect by itself, and must not read from replicas. Renewals share it, so they
    /// stop while the runtime that opened it is blocked.
    pub fn new(connection: C) -> Self {
        Self { link: Arc::new(Reconnecting::new(connection, None)), renewals: None, prefix: PREFIX.into() }
    }

    /// What every key starts with; `once:` by default. The record's id follows, in hex.
    #[must_use]
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.into();
        self
    }

    fn key(&self, id: &RecordId) -> Vec<u8> {
        [self.prefix.as_bytes(), hex::encode(id.as_bytes()).as_bytes()].concat()
    }
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Store for RedisStore<C> {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        let (key, running, retention) = (self.key(&claim.id), value::running(claim), millis(claim.retention()));
        let mut set = redis::Cmd::with_capacity(7, 256);
        set.arg("SET").arg(&key).arg(&running).arg("NX").arg("GET").arg("PX").arg(retention);
        let found = match self.link.send(&set).await {
            Ok(Some(found)) => found,
            Ok(None) => return Ok(ClaimOutcome::Acquired),
            // A full server refuses every `SET`, but the keys that it has must still replay.
            Err(error) if error.code() == Some("OOM") => {
                let outcome = self.lookup(&claim.id).await?.map(|entry| claim.judge(entry));
                return outcome.filter(|outcome| *outcome != ClaimOutcome::TakenOver).ok_or_else(|| failure(error));
            }
            Err(error) => return Err(failure(error)),
        };
        match claim.judge(value::decode(found, i64::MAX)?) {
            ClaimOutcome::InProgress => {}
            outcome => return Ok(outcome),
        }
        // Another owner has the key. A script checks whether its lease has lapsed, and takes over if so.
        let arguments = (running, retention, claim.on_interrupt == OnInterrupt::Retry);
        let found = scripts::CLAIM.run(&self.link, &key, arguments).await?;
        Ok(entry(found)?.map_or(ClaimOutcome::Acquired, |entry| claim.judge(entry)))
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        let arguments = (value::running_head(claim), millis(claim.retention()));
        let key = self.key(&claim.id);
        if let Some(link) = &self.renewals
            && let Ok(Ok(true)) =
                tokio::time::timeout(RENEWAL_CONNECTION_TIMEOUT, scripts::RENEW.run(link, &key, &arguments)).await
        {
            return Ok(true);
        }
        // The server may take no new connection, or the two may lead to different servers after a failover.
        scripts::RENEW.run(&self.link, &key, arguments).await
    }

    async fn complete(&self, claim: &Claim, record: &[u8]) -> Result<bool, StoreError> {
        if record.len() > MAX_VALUE - value::HEAD {
            return Err(StoreError::too_large("Redis holds at most 512 MiB in a value"));
        }
        let arguments = (value::running_head(claim), value::completed(claim, record), millis(claim.ttl));
        scripts::COMPLETE.run(&self.link, &self.key(&claim.id), arguments).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        let head = value::running_head(claim);
        scripts::RELEASE.run(&self.link, &self.key(&claim.id), head).await
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        entry(scripts::LOOKUP.run(&self.link, &self.key(id), None::<&str>).await?)
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        // A repeated `DEL` could delete a later claim, so it is the `EXISTS` that finds a stale connection.
        self.link.send::<bool>(&redis::Cmd::exists(self.key(id))).await.map_err(failure)?;
        self.link.send_once(&redis::Cmd::del(self.key(id))).await.map_err(failure)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { concurrency: Some(PIPELINE_DEPTH), ..Capabilities::default() }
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
