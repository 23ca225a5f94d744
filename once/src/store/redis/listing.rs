//! Reading the index a page at a time.

use std::time::{Duration, Instant};

use bytes::Bytes;
use redis::aio::ConnectionLike;

use super::index_entry::IndexEntry;
use super::migrate::Scan;
use super::scripts;
use super::store::RedisStore;
use super::value::{NO_START, StoredKey, is_indexed};
use crate::error::{StoreError, StoreResult};
use crate::store::{Listed, Listing, Page, millis};

/// How long one call of `unfinished` goes on with a migration, so that the engine's deadline does not undo it.
const MIGRATION_TURN: Duration = Duration::from_millis(100);
const PAGE_SIZE: usize = 256;

/// A place in the index: just after this score and member. The default is before every entry.
#[derive(Clone, Default)]
pub(super) struct IndexPosition {
    score: f64,
    member: Vec<u8>,
}

impl IndexPosition {
    /// A cursor is the score, the member's length and the member, and then what is left of a migration, if anything.
    pub(super) fn to_cursor(&self, scan: &Scan) -> StoreResult<Bytes> {
        let scan = if scan.is_empty() { Vec::new() } else { rmp_serde::to_vec(scan).map_err(StoreError::new)? };
        let length = self.member.len() as u64;
        Ok([&self.score.to_be_bytes()[..], &length.to_be_bytes(), &self.member, &scan].concat().into())
    }

    pub(super) fn from_cursor(cursor: &[u8]) -> Option<(Self, Scan)> {
        let (score, rest) = cursor.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (member, scan) = rest.split_at_checked(u64::from_be_bytes(*length).try_into().ok()?)?;
        let scan = if scan.is_empty() { Scan::new() } else { rmp_serde::from_slice(scan).ok()? };
        let score = f64::from_be_bytes(*score);
        (score >= 0.0).then(|| (Self { score, member: member.into() }, scan))
    }
}

pub(super) struct IndexPage {
    keys: Vec<Listed>,
    pub(super) next: Option<IndexPosition>,
    pub(super) had_stale_entries: bool,
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) async fn list(&self, listing: &Listing) -> StoreResult<Page> {
        let began = Instant::now();
        let (after, mut scan) = match &listing.cursor[..] {
            [] if self.is_migrated().await? => (IndexPosition::default(), Scan::new()),
            [] => (IndexPosition::default(), self.new_scan().await?),
            cursor => {
                IndexPosition::from_cursor(cursor).ok_or_else(|| StoreError::new("the cursor is not this store's"))?
            }
        };
        while !scan.is_empty() && began.elapsed() < MIGRATION_TURN {
            self.migrate_some(&mut scan).await?;
        }
        if !scan.is_empty() {
            return Ok(Page::new(Vec::new(), Some(after.to_cursor(&scan)?)));
        }
        let IndexPage { keys, next, .. } = self.page(&after, listing).await?;
        Ok(Page::new(keys, next.map(|next| next.to_cursor(&scan)).transpose()?))
    }

    /// The unfinished keys that follow a position, within the listing's times. It deletes the stale entries among them.
    pub(super) async fn page(&self, after: &IndexPosition, listing: &Listing) -> StoreResult<IndexPage> {
        let arguments = (PAGE_SIZE, after.score, &after.member, listing.only_due, listing.max_overdue.map(millis));
        let members: Vec<(Vec<u8>, f64)> =
            scripts::RANGE.run(&self.link, &[&self.index_name()], arguments).await.map_err(StoreError::new)?;
        let positions: Vec<_> = members.into_iter().map(|(member, score)| IndexPosition { score, member }).collect();
        let entries: Vec<_> =
            positions.iter().filter_map(|position| Some((IndexEntry::parse(&position.member)?, position))).collect();
        let heads = self.read_heads(&entries.iter().map(|(entry, _)| entry.id).collect::<Vec<_>>()).await;
        let mut keys = Vec::with_capacity(entries.len());
        let mut stale = Vec::new();
        for ((entry, position), head) in entries.into_iter().zip(heads) {
            let found = match head {
                Ok(Some(key)) if key.is_unfinished() && may_stand_for(entry, &key) => Some(key.found),
                Ok(_) => {
                    stale.push(entry);
                    continue;
                }
                // Its node is down, or it is damaged.
                Err(_) => None,
            };
            keys.push(Listed::new(entry.id, found, position.to_cursor(&Scan::new())?));
        }
        if !stale.is_empty() {
            self.unindex(&stale).await?;
        }
        Ok(IndexPage { keys, next: positions.get(PAGE_SIZE - 1).cloned(), had_stale_entries: !stale.is_empty() })
    }
}

/// A takeover gives an earlier version's key a start, and may stop before it reaches the index. A key that is not
/// indexed gets its start only after its entry.
fn may_stand_for(entry: IndexEntry, key: &StoredKey) -> bool {
    entry.start == key.start || entry.start == NO_START || !is_indexed(key.start)
}
