//! The index of unfinished keys: one sorted set, by due time on its server's clock.
//!
//! A key with an input gets its entry before its work starts. Any other gets it with its first journal entry or
//! renewal, so short work never touches the index. An entry is removed after its key has ended. One that is left over
//! does no harm, and a listing deletes it.

use std::time::Duration;

use redis::Cmd;
use redis::aio::ConnectionLike;

use super::index_entry::IndexEntry;
use super::link::Reconnecting;
use super::scripts;
use super::store::RedisStore;
use super::value::is_indexed;
use crate::background;
use crate::error::{StoreError, StoreResult};

/// Entries that end within this time are removed by one command.
const REMOVAL_DELAY: Duration = Duration::from_millis(20);
/// A member below every due time, which says that a migration has finished. If the index is lost, so is this.
const MIGRATED: (i64, &str) = (-1, "migrated");

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) fn index_name(&self) -> String {
        [&self.prefix, "unfinished"].concat()
    }

    /// Adds or moves an entry, even on a full server.
    pub(super) async fn index(&self, link: &Reconnecting<C>, entry: IndexEntry, due_in: i64) -> StoreResult<()> {
        scripts::INDEX.run(link, &[&self.index_name()], (entry.to_string(), due_in)).await.map_err(StoreError::new)
    }

    pub(super) fn unindex_soon(&self, entry: IndexEntry) {
        if !is_indexed(entry.start) {
            return;
        }
        let Ok(runtime) = background::runtime() else { return };
        let mut ended = self.ended.lock();
        ended.push(entry);
        if ended.len() == 1 {
            let store = self.clone();
            runtime.spawn(async move {
                tokio::time::sleep(REMOVAL_DELAY).await;
                let ended = std::mem::take(&mut *store.ended.lock());
                // If this fails, the entries are left for a listing or a sweep.
                let _ = store.unindex(&ended).await;
            });
        }
    }

    pub(super) async fn unindex(&self, entries: &[IndexEntry]) -> StoreResult<()> {
        let members: Vec<_> = entries.iter().map(IndexEntry::to_string).collect();
        self.link.send(&Cmd::zrem(self.index_name(), members)).await.map_err(StoreError::new)
    }

    pub(super) async fn mark_migrated(&self) -> StoreResult<()> {
        let command = ("ZADD", MIGRATED);
        scripts::EVEN_IF_FULL.run(&self.link, &[&self.index_name()], command).await.map_err(StoreError::new)
    }

    pub(super) async fn is_migrated(&self) -> StoreResult<bool> {
        let score = self.link.send::<Option<f64>>(&Cmd::zscore(self.index_name(), MIGRATED.1)).await;
        Ok(score.map_err(StoreError::new)?.is_some())
    }
}
