//! Reading many keys, without their inputs and records, in one script for each primary.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use redis::aio::ConnectionLike;

use super::keys::Keys;
use super::value::{Key, MAX_HEAD};
use super::{RedisStore, scripts};
use crate::error::StoreResult;
use crate::format::RecordId;

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// What [`read_head`](Self::read_head) gives for each id, in order.
    pub(super) async fn read_heads(&self, ids: &[RecordId]) -> Vec<StoreResult<Option<Key>>> {
        if ids.is_empty() {
            return Vec::new();
        }
        let slots = self.slots.get(&self.link).await;
        let mut by_primary = BTreeMap::<_, Vec<_>>::new();
        for (at, id) in ids.iter().enumerate() {
            let name = Keys::of(&self.prefix, id, false).main;
            by_primary.entry(slots.primary_of(&name)).or_default().push((at, name));
        }
        let mut found: Vec<_> = ids.iter().map(|_| None).collect();
        let replies = join_all(by_primary.values().map(|names| self.read_on_one_server(names))).await;
        for (at, key) in replies.into_iter().flatten() {
            found[at] = Some(key);
        }
        // A key that the script did not find may be on another server, as while its slot migrates.
        let missed = ids.iter().zip(&found).filter(|(_, key)| key.is_none());
        let mut read_alone = join_all(missed.map(|(id, _)| self.read_head(id))).await.into_iter();
        found.into_iter().filter_map(|key| key.map(|key| Ok(Some(key))).or_else(|| read_alone.next())).collect()
    }

    /// Those of the keys that the first one's server has and could read, each with the number that it came with.
    async fn read_on_one_server(&self, names: &[(usize, String)]) -> Vec<(usize, Key)> {
        let Some((_, route)) = names.first() else { return Vec::new() };
        let arguments = (MAX_HEAD, names.iter().map(|(_, name)| name).collect::<Vec<_>>());
        let reply = scripts::READ_HEADS.run(&self.link, (route, None), arguments).await;
        let (now, heads): (u64, Vec<(Vec<u8>, i64)>) = reply.unwrap_or_default();
        let keys = heads.into_iter().map(|(head, ttl)| Key::decode(head, ttl, now));
        names.iter().zip(keys).filter_map(|((at, _), key)| Some((*at, key.ok()?))).collect()
    }
}
