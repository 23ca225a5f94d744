//! Deleting the index entries whose keys have gone, at a cost that does not grow with the keys that remain.
//!
//! The server keeps the place where the last sweep stopped, so that even a process that sweeps only once, as the
//! command line does, goes on from there.

use redis::Cmd;
use redis::aio::ConnectionLike;

use super::listing::IndexPosition;
use super::migrate::Scan;
use super::scripts;
use super::store::RedisStore;
use crate::error::{StoreError, StoreResult};
use crate::store::Listing;

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// Reads pages until one has no stale entry, or until it has been from the start of the index to its end.
    pub(super) async fn sweep_index(&self) -> StoreResult<()> {
        let name = [&self.prefix, "sweep"].concat();
        let saved: Option<Vec<u8>> = self.link.send(&Cmd::get(&name)).await.map_err(StoreError::new)?;
        let mut after = saved.and_then(|cursor| IndexPosition::from_cursor(&cursor)).map(|(position, _)| position);
        let mut has_read_start = false;
        loop {
            has_read_start |= after.is_none();
            let page = self.page(&after.unwrap_or_default(), &Listing::default()).await?;
            after = page.next;
            self.save_position(&name, after.as_ref()).await?;
            if !page.had_stale_entries || (after.is_none() && has_read_start) {
                return Ok(());
            }
        }
    }

    async fn save_position(&self, name: &str, position: Option<&IndexPosition>) -> StoreResult<()> {
        let saved = match position {
            Some(position) => {
                let cursor = position.to_cursor(&Scan::new())?;
                scripts::EVEN_IF_FULL.run(&self.link, &[name], ("SET", &cursor[..])).await
            }
            None => self.link.send(&Cmd::del(name)).await,
        };
        saved.map_err(StoreError::new)
    }
}
