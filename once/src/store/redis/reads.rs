//! Reading one key, or the heads of many in one script for each primary. A head is a value without its input or record.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::join_all;
use redis::aio::ConnectionLike;

use super::keys::KeyNames;
use super::link::failure;
use super::scripts;
use super::store::RedisStore;
use super::value::{MAX_HEAD, StoredKey};
use crate::error::StoreResult;
use crate::format::RecordId;

type JournalEntries = Vec<(u32, Bytes)>;
type HashFields = Vec<(String, Vec<u8>)>;

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// A key up to its byte `last`, or to its end for -1. The journal is empty unless it is asked for.
    pub(super) async fn read_key(
        &self,
        id: &RecordId,
        with_journal: bool,
        last: i64,
    ) -> StoreResult<Option<(StoredKey, JournalEntries)>> {
        let keys = KeyNames::of(&self.prefix, id, with_journal);
        let found: Option<(_, _, _, HashFields)> =
            scripts::READ.run(&self.link, &keys.names(), last).await.map_err(failure)?;
        let Some((value, ttl, now, fields)) = found else { return Ok(None) };
        let entries = fields.into_iter().filter_map(|(field, entry)| Some((field.parse().ok()?, entry.into())));
        Ok(Some((StoredKey::decode(value, ttl, now)?, entries.collect())))
    }

    /// A key whose input or record may be cut short.
    pub(super) async fn read_head(&self, id: &RecordId) -> StoreResult<Option<StoredKey>> {
        Ok(self.read_key(id, false, MAX_HEAD as i64).await?.map(|(key, _)| key))
    }

    /// What [`read_head`](Self::read_head) gives for each id, in order.
    pub(super) async fn read_heads(&self, ids: &[RecordId]) -> Vec<StoreResult<Option<StoredKey>>> {
        if ids.is_empty() {
            return Vec::new();
        }
        let slots = self.slots.get(&self.link).await;
        let mut by_primary = BTreeMap::<_, Vec<_>>::new();
        for (at, id) in ids.iter().enumerate() {
            let name = KeyNames::of(&self.prefix, id, false).main;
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
    async fn read_on_one_server(&self, names: &[(usize, String)]) -> Vec<(usize, StoredKey)> {
        let Some((_, route)) = names.first() else { return Vec::new() };
        let arguments = (MAX_HEAD, names.iter().map(|(_, name)| name).collect::<Vec<_>>());
        let reply = scripts::READ_HEADS.run(&self.link, &[route], arguments).await;
        let (now, heads): (i64, Vec<(Vec<u8>, i64)>) = reply.unwrap_or_default();
        let keys = heads.into_iter().map(|(head, ttl)| StoredKey::decode(head, ttl, now));
        names.iter().zip(keys).filter_map(|((at, _), key)| Some((*at, key.ok()?))).collect()
    }
}
