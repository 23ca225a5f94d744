//! The index of unfinished keys: one sorted set, by due time.
//!
//! An entry is added after its key is written and before its work starts, and is removed after the key has ended.
//! One that is left over does no harm, and a listing deletes it.

use std::fmt;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use redis::Cmd;
use redis::aio::ConnectionLike;

use super::link::Reconnecting;
use super::migrate::Scan;
use super::value::{self, NO_START, Start};
use super::{RedisStore, scripts};
use crate::background;
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;
use crate::store::{Listed, Listing, Page};

/// Entries that end within this time are removed by one command.
const REMOVAL_DELAY: Duration = Duration::from_millis(20);
/// How long one call of `unfinished` goes on with a migration, so that the engine's deadline does not undo it.
const MIGRATION_TURN: Duration = Duration::from_millis(100);
const PAGE_SIZE: usize = 256;
/// A member below every due time, which says that a migration has finished. If the index is lost, so is this.
const MIGRATED: (i64, &str) = (-1, "migrated");
const FIRST_SCORE: &str = "0";
const LAST_SCORE: &str = "+inf";

/// Stands for one use of a key, so that removing it can never hide the next.
#[derive(Clone, Copy)]
pub(super) struct IndexEntry {
    pub(super) id: RecordId,
    pub(super) start: Start,
}

impl IndexEntry {
    /// Its score and member, as `ZADD` takes them.
    pub(super) fn due_in(self, millis: i64) -> (i64, String) {
        (millis.saturating_add((value::now() / 1000) as i64).max(0), self.to_string())
    }

    fn parse(member: &str) -> Option<Self> {
        let (id, start) = member.split_once(':')?;
        Some(Self { id: id.parse().ok()?, start: start.parse().ok()? })
    }
}

// With members over 64 bytes Redis keeps a skip list. It would search its compact form from end to end.
impl fmt::Display for IndexEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.id, self.start)
    }
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) fn index_name(&self) -> String {
        [&self.prefix, "unfinished"].concat()
    }

    /// Adds or moves an entry, even on a full server.
    pub(super) async fn index(&self, link: &Reconnecting<C>, entry: IndexEntry, due_in: i64) -> StoreResult<()> {
        scripts::ZADD.run(link, (&self.index_name(), None), entry.due_in(due_in)).await.map_err(StoreError::new)
    }

    pub(super) fn unindex_soon(&self, entry: IndexEntry) {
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

    async fn unindex(&self, entries: &[IndexEntry]) -> StoreResult<()> {
        let members: Vec<_> = entries.iter().map(IndexEntry::to_string).collect();
        self.link.send(&Cmd::zrem(self.index_name(), members)).await.map_err(StoreError::new)
    }

    pub(super) async fn mark_migrated(&self) -> StoreResult<()> {
        scripts::ZADD.run(&self.link, (&self.index_name(), None), MIGRATED).await.map_err(StoreError::new)
    }

    async fn is_migrated(&self) -> StoreResult<bool> {
        let score = self.link.send::<Option<f64>>(&Cmd::zscore(self.index_name(), MIGRATED.1)).await;
        Ok(score.map_err(StoreError::new)?.is_some())
    }

    pub(super) async fn list(&self, Listing { cursor, only_due, .. }: &Listing) -> StoreResult<Page> {
        let began = Instant::now();
        let (mut scan, from) = match &cursor[..] {
            [] if self.is_migrated().await? => (Default::default(), FIRST_SCORE.to_owned()),
            [] => (self.new_scan().await?, FIRST_SCORE.to_owned()),
            cursor => rmp_serde::from_slice(cursor).map_err(StoreError::new)?,
        };
        while !scan.is_empty() && began.elapsed() < MIGRATION_TURN {
            self.migrate_some(&mut scan).await?;
        }
        let to = if *only_due { (value::now() / 1000).to_string() } else { LAST_SCORE.to_owned() };
        let (keys, next) = if scan.is_empty() { self.page(&from, &to).await? } else { (Vec::new(), Some(from)) };
        Ok(Page::new(keys, next.map(|from| encode_cursor(&scan, &from)).transpose()?))
    }

    pub(super) async fn sweep_index(&self) -> StoreResult<()> {
        let mut next = Some(FIRST_SCORE.to_owned());
        while let Some(from) = next {
            next = self.page(&from, LAST_SCORE).await?.1;
        }
        Ok(())
    }

    /// The unfinished keys between two scores, and where the next page starts. It deletes stale entries.
    async fn page(&self, from: &str, to: &str) -> StoreResult<(Vec<Listed>, Option<String>)> {
        let (name, mut next) = (self.index_name(), None);
        let first = Cmd::zrangebyscore_limit_withscores(&name, from, to, 0, PAGE_SIZE as isize);
        let mut members: Vec<(String, f64)> = self.link.send(&first).await.map_err(StoreError::new)?;
        if let Some(&(_, last)) = members.get(PAGE_SIZE - 1) {
            // The page takes all that have its last score, so that the next can start after it.
            let whole = Cmd::zrangebyscore_withscores(&name, from, last);
            members = self.link.send(&whole).await.map_err(StoreError::new)?;
            next = Some(format!("({last}"));
        }
        let entries: Vec<_> =
            members.iter().filter_map(|(member, score)| Some((IndexEntry::parse(member)?, score))).collect();
        let keys = join_all(entries.iter().map(|(entry, _)| self.read_head(&entry.id))).await;
        let (mut listed, mut stale) = (Vec::new(), Vec::new());
        for ((entry, score), key) in entries.into_iter().zip(keys) {
            let found = match key {
                // A takeover gives an earlier version's key a start, and may stop before it reaches the index.
                Ok(Some(key)) if key.is_unfinished() && [key.start, NO_START].contains(&entry.start) => Some(key.found),
                Ok(_) => {
                    stale.push(entry);
                    continue;
                }
                // Its node is down, or it is damaged.
                Err(_) => None,
            };
            listed.push(Listed::new(entry.id, found, encode_cursor(&Scan::default(), &score.to_string())?));
        }
        if !stale.is_empty() {
            self.unindex(&stale).await?;
        }
        Ok((listed, next))
    }
}

/// A cursor holds what is left of a migration, and then the score to list from.
fn encode_cursor(scan: &Scan, from: &str) -> StoreResult<Bytes> {
    rmp_serde::to_vec(&(scan, from)).map(Bytes::from).map_err(StoreError::new)
}
