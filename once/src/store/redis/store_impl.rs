//! [`Store`] on Redis. Each method hands its work to the file for that job.

use futures_util::TryFutureExt;
use futures_util::future::join_all;
use redis::aio::ConnectionLike;

use super::keys;
use super::link::failure;
use super::store::RedisStore;
use crate::error::{ConfigError, StoreError};
use crate::format::RecordId;
use crate::store::{Capabilities, Finding, Listing, Page, Store, Stored, Write, WriteKind, Written};

/// Commands of one kind in flight. The connection pipelines them: none waits for the reply to another.
const PIPELINE_DEPTH: usize = 1024;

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
