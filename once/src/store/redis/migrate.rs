//! Finding the unfinished keys that are not in the index.

use futures_util::future::try_join_all;
use redis::aio::ConnectionLike;

use super::index_entry::IndexEntry;
use super::link::failure;
use super::scripts;
use super::store::RedisStore;
use super::value::is_indexed;
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;

const MAX_INDEXINGS: usize = 4;
/// In milliseconds. It allows for the time between two reads.
const SAME_DUE_TIME: u64 = 1000;

/// The primaries that are left to scan: a key that leads to each, and its `SCAN` cursor.
pub(super) type Scan = Vec<(String, String)>;

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// Adds the unfinished keys that earlier releases wrote to the index, by scanning every primary.
    ///
    /// It is safe to interrupt, to repeat, and to run twice at once. The first listing does it if no one has.
    /// Run it again once the last instance of an earlier release has stopped, at a time when no slot is migrating.
    ///
    /// # Errors
    /// If a primary cannot be reached.
    pub async fn migrate(&self) -> Result<(), StoreError> {
        let mut scan = self.new_scan().await?;
        while !scan.is_empty() {
            self.migrate_some(&mut scan).await?;
        }
        Ok(())
    }

    pub(super) async fn new_scan(&self) -> StoreResult<Scan> {
        Ok(self.key_of_each_primary().await.map_err(failure)?.into_iter().map(|key| (key, "0".into())).collect())
    }

    pub(super) async fn migrate_some(&self, scan: &mut Scan) -> StoreResult<()> {
        let Some((route, cursor)) = scan.pop() else { return Ok(()) };
        let pattern: String = self.prefix.chars().flat_map(|letter| ['\\', letter]).chain(['?'; 64]).collect();
        let (cursor, names): (String, Vec<Vec<u8>>) =
            scripts::SCAN.run(&self.link, &[&route], (cursor, pattern)).await.map_err(failure)?;
        let ids = names.iter().filter_map(|name| str::from_utf8(name.get(self.prefix.len()..)?).ok()?.parse().ok());
        try_join_all(ids.map(|id| self.index_if_unfinished(id))).await?;
        if cursor != "0" {
            scan.push((route, cursor));
        }
        if scan.is_empty() { self.mark_migrated().await } else { Ok(()) }
    }

    /// A write may move the key and its entry between the read and the indexing, which then puts the old due time back. So
    /// the key is read again until it is as it was indexed.
    async fn index_if_unfinished(&self, id: RecordId) -> StoreResult<()> {
        let mut indexed_due_in = None;
        for _ in 0..MAX_INDEXINGS {
            let key = match self.read_head(&id).await {
                Ok(Some(key)) if key.is_unfinished() && is_indexed(key.start) => key,
                Err(error) if error.is_corrupt() => {
                    tracing::warn!(%id, "an unreadable key is left out of the index");
                    break;
                }
                other => return other.map(drop),
            };
            if indexed_due_in.replace(key.due_in).is_some_and(|due_in| due_in.abs_diff(key.due_in) < SAME_DUE_TIME) {
                break;
            }
            self.index(&self.link, IndexEntry { id, start: key.start }, key.due_in).await?;
        }
        Ok(())
    }
}
