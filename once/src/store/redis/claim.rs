//! Inserting a key. A replay writes nothing, so it never waits for the server's disk.

use std::time::Instant;

use futures_util::future::join;
use redis::aio::ConnectionLike;
use redis::{Cmd, RedisError, Value};

use super::index_entry::IndexEntry;
use super::keys::KeyNames;
use super::link::failure;
use super::scripts;
use super::store::RedisStore;
use super::value::{self, NO_START, NO_TTL, StoredKey};
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;
use crate::store::{Owner, Row, Written, millis};

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) async fn insert(&self, id: RecordId, row: &Row, input: &[u8]) -> StoreResult<Written> {
        let now = Instant::now();
        if !self.no_eviction.iter().chain([&self.permissions]).all(|requirement| requirement.is_met_at(now)) {
            Box::pin(self.require_safe_server(&id)).await?;
        }
        let name = KeyNames::of(&self.prefix, &id, false).main;
        if input.is_empty() && millis(row.due_in) > 0 {
            self.insert_plain(&name, id, row).await
        } else {
            Box::pin(self.insert_and_index(&name, id, row, input)).await
        }
    }

    async fn require_safe_server(&self, id: &RecordId) -> StoreResult<()> {
        let ((), permitted) = join(self.refresh_eviction(), self.require_permissions(id)).await;
        permitted?;
        self.eviction_problem().map(StoreError::unsupported).map_or(Ok(()), Err)
    }

    /// If the owner of such a key dies before it writes again, a retry just runs the work. So nobody needs to list it.
    async fn insert_plain(&self, name: &str, id: RecordId, row: &Row) -> StoreResult<Written> {
        let mut set = Cmd::with_capacity(7, 256);
        set.arg("SET").arg(name).arg(value::unfinished(row, -millis(row.due_in), &[]));
        set.arg(("NX", "GET", "PX", value::ttl(row.expires_in)));
        let value = match self.link.send(&set).await {
            Ok(None) => return Ok(Written::Applied),
            Ok(Some(value)) => value,
            Err(error) => return Box::pin(self.refuse_if_full(id, &row.owner, error)).await,
        };
        // A finished key's times are not used. Those of any other key take a script.
        if let Some(key) = StoredKey::decode(value, NO_TTL, 0).ok().filter(|key| !key.is_unfinished()) {
            return Ok(Written::Refused(Some(key.found)));
        }
        Box::pin(async { self.refuse(id, self.read_key(&id, false, -1).await?.map(|(key, _)| key), &row.owner).await })
            .await
    }

    async fn insert_and_index(&self, name: &str, id: RecordId, row: &Row, input: &[u8]) -> StoreResult<Written> {
        let due_in = millis(row.due_in);
        let arguments = (value::unfinished(row, NO_START, input), value::ttl(row.expires_in), due_in);
        let index = self.index_name();
        loop {
            // On Cluster the index is in another slot.
            let keys = if self.link.is_one_server() { &[name, &index][..] } else { &[name] };
            let has_index = keys.len() == 2;
            return match scripts::INSERT.run(&self.link, keys, &arguments).await {
                Ok(Value::Int(_)) if has_index => Ok(Written::Applied),
                Ok(Value::Int(start)) => {
                    self.index(&self.link, IndexEntry { id, start }, due_in).await.map(|()| Written::Applied)
                }
                Ok(refusal) => self.refuse(id, key_of(refusal)?, &row.owner).await,
                Err(error) if error.code() == Some("CROSSSLOT") && has_index => {
                    self.link.note_cluster();
                    continue;
                }
                Err(error) => self.refuse_if_full(id, &row.owner, error).await,
            };
        }
    }

    /// A full server fails every insert, and the keys that it has must still replay.
    async fn refuse_if_full(&self, id: RecordId, owner: &Owner, error: RedisError) -> StoreResult<Written> {
        if error.code() != Some("OOM") {
            return Err(failure(error));
        }
        let (key, _) = self.read_key(&id, false, -1).await?.ok_or_else(|| StoreError::not_applied(error))?;
        self.refuse(id, Some(key), owner).await
    }

    /// Indexes the key if the write that made it may have stopped before the index: an earlier try of `owner`'s, or on
    /// Cluster any claim with an input, whose duplicate is about to be told that the work will be done.
    pub(super) async fn refuse(&self, id: RecordId, key: Option<StoredKey>, owner: &Owner) -> StoreResult<Written> {
        let may_lack_entry =
            |key: &StoredKey| key.found.row.owner == *owner || !(self.link.is_one_server() || key.input.is_empty());
        if let Some(key) =
            key.as_ref().filter(|key| key.is_unfinished() && value::is_indexed(key.start) && may_lack_entry(key))
        {
            Box::pin(self.index(&self.link, IndexEntry { id, start: key.start }, key.due_in)).await?;
        }
        Ok(Written::Refused(key.map(|key| key.found)))
    }
}

/// The key that made a script refuse a write, if there is one.
pub(super) fn key_of(refusal: Value) -> StoreResult<Option<StoredKey>> {
    let (value, ttl, now): (Option<_>, _, _) = redis::from_redis_value(refusal).map_err(StoreError::new)?;
    value.map(|value| StoredKey::decode(value, ttl, now)).transpose()
}
