//! Applying one write, and keeping its key's index entry in step.

use std::time::Duration;

use bytes::Buf;
use futures_util::future::join;
use redis::aio::ConnectionLike;
use redis::{Cmd, Value};

use super::index_entry::IndexEntry;
use super::keys::KeyNames;
use super::link::{Reconnecting, failure};
use super::scripts;
use super::store::RedisStore;
use super::value::{self, MAX_HEAD, NO_START, StartTime, StoredKey};
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;
use crate::store::{Change, Condition, Owner, Row, Write, WriteKind, Written, millis};

/// The default of `proto-max-bulk-len`. Past it, the server drops the connection.
const MAX_VALUE: usize = 512 << 20;
/// How long a renewal waits for its own connection before it tries the main one.
const RENEWAL_CONNECTION_TIMEOUT: Duration = Duration::from_millis(500);

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) async fn apply(&self, write: &Write) -> StoreResult<Written> {
        if write.payload().len() > MAX_VALUE - MAX_HEAD {
            return Err(StoreError::too_large("Redis holds at most 512 MiB in a value"));
        }
        // Recovery starts work with a takeover alone.
        if write.kind() == WriteKind::Takeover {
            Box::pin(self.require_permissions(&write.id)).await?;
        }
        if let Change::Renew { .. } = write.change
            && let Some(link) = &self.renewals
        {
            let renewal = Box::pin(tokio::time::timeout(RENEWAL_CONNECTION_TIMEOUT, self.apply_on(link, write)));
            // If not, the server may take no new connection, or the two may lead to different servers after a failover.
            if let Ok(Ok(Written::Applied)) = renewal.await {
                return Ok(Written::Applied);
            }
        }
        self.apply_on(&self.link, write).await
    }

    async fn apply_on(&self, link: &Reconnecting<C>, write: &Write) -> StoreResult<Written> {
        let id = write.id;
        // What `WRITE` takes, and the due time that it leaves if the key is still unfinished.
        let (change, owner, when, bytes, number, due_in) = match &write.change {
            Change::Insert { row, input } => return self.insert(id, row, input).await,
            Change::Remove => return Box::pin(self.remove(id)).await,
            Change::Replace { owner, when, row, record } => {
                let (bytes, due_in) = match record {
                    Some(record) => (value::completed(row, record), None),
                    None => (value::unfinished(row, &[]), Some(row.due_in)),
                };
                ("replace", owner, *when, bytes, value::ttl(row.expires_in), due_in)
            }
            Change::Renew { owner, due_in, expires_in } => {
                let slack = value::slack(*due_in, *expires_in).into();
                ("renew", owner, Condition::Unfinished, slack, value::ttl(*expires_in), Some(*due_in))
            }
            Change::Append { owner, number, entry } => {
                ("append", owner, Condition::Unfinished, entry.to_vec(), (*number).into(), None)
            }
            Change::Delete { owner, when } => ("delete", owner, *when, Vec::new(), 0, None),
        };
        let condition = match when {
            Condition::Unfinished => "",
            Condition::Due => "due",
            Condition::Finished => "finished",
        };
        let is_own_completion = matches!(
            &write.change,
            Change::Replace { when: Condition::Unfinished, row, record: Some(_), .. } if row.owner == *owner
        );
        let arguments = (bytes, number, (!is_own_completion).then_some((change, &owner.as_bytes()[..], condition)));
        // On Cluster a wrong guess stalls while the slot migrates, so there the script has to ask for the journal.
        let expects_journal = write.may_have_journal && link.is_one_server();
        let mut keys = KeyNames::of(&self.prefix, &id, expects_journal || change == "append");
        let (old_start, start) = loop {
            match scripts::WRITE.run(link, keys.names(), &arguments).await.map_err(failure)? {
                Value::Nil if keys.journal.is_none() => keys = KeyNames::of(&self.prefix, &id, true),
                Value::BulkString(starts) => {
                    let mut starts = &starts[..];
                    let mut next = || starts.try_get_u64().unwrap_or(NO_START);
                    break (next(), next());
                }
                refusal => {
                    let key = key_of(refusal)?;
                    let new_owner = if let Change::Replace { row, .. } = &write.change { &row.owner } else { owner };
                    return self.refuse(id, key, new_owner).await;
                }
            }
        };
        if let Some(due_in) = due_in {
            Box::pin(self.index(link, IndexEntry { id, start }, millis(due_in))).await?;
        }
        if start != old_start || (due_in.is_none() && change != "append") {
            self.unindex_soon(IndexEntry { id, start: old_start });
        }
        Ok(Written::Applied)
    }

    /// A replay writes nothing, so it never waits for the server's disk.
    async fn insert(&self, id: RecordId, row: &Row, input: &[u8]) -> StoreResult<Written> {
        let ((), permitted) = join(self.refresh_eviction(), self.require_permissions(&id)).await;
        permitted?;
        self.eviction_problem().map(StoreError::unsupported).map_or(Ok(()), Err)?;
        let name = KeyNames::of(&self.prefix, &id, false).main;
        let key = match self.replays.read_if_expected(&self.link, &name).await {
            None => self.insert_if_absent(&name, id, row, input).await?,
            finished => finished,
        };
        self.replays.note(key.as_ref().is_some_and(|key| !key.is_unfinished()));
        if key.is_none() { Ok(Written::Applied) } else { self.refuse(id, key, &row.owner).await }
    }

    /// Returns the key that was there instead.
    async fn insert_if_absent(
        &self,
        name: &str,
        id: RecordId,
        row: &Row,
        input: &[u8],
    ) -> StoreResult<Option<StoredKey>> {
        let due_in = millis(row.due_in);
        let arguments = (value::unfinished(row, input), value::ttl(row.expires_in), due_in);
        loop {
            // On Cluster the index is in another slot.
            let index = self.link.is_one_server().then(|| self.index_name());
            return match scripts::INSERT.run(&self.link, (name, index.as_deref()), &arguments).await {
                Ok(Value::Int(_)) if index.is_some() => Ok(None),
                Ok(Value::Int(start)) => {
                    let entry = IndexEntry { id, start: start as StartTime };
                    Box::pin(self.index(&self.link, entry, due_in)).await.map(|()| None)
                }
                Ok(refusal) => key_of(refusal),
                Err(error) if error.code() == Some("CROSSSLOT") && index.is_some() => {
                    self.link.note_cluster();
                    continue;
                }
                // The keys that a full server has must still replay.
                Err(error) if error.code() == Some("OOM") => match Box::pin(self.read_key(&id, false, -1)).await? {
                    Some((key, _)) => Ok(Some(key)),
                    None => Err(StoreError::not_applied(error)),
                },
                Err(error) => Err(failure(error)),
            };
        }
    }

    /// Indexes the key if the write that made it may have stopped before the index: an earlier try of `owner`'s, or on
    /// Cluster any claim with an input, whose duplicate is about to be told that the work will be done.
    async fn refuse(&self, id: RecordId, key: Option<StoredKey>, owner: &Owner) -> StoreResult<Written> {
        let may_be_unindexed =
            |key: &StoredKey| key.found.row.owner == *owner || !(self.link.is_one_server() || key.input.is_empty());
        if let Some(key) = key.as_ref().filter(|key| key.is_unfinished() && may_be_unindexed(key)) {
            Box::pin(self.index(&self.link, IndexEntry { id, start: key.start }, key.due_in)).await?;
        }
        Ok(Written::Refused(key.map(|key| key.found)))
    }

    /// A repeated `DEL` could delete a later claim, so it is the read that finds a stale connection.
    async fn remove(&self, id: RecordId) -> StoreResult<Written> {
        let (start, has_journal) = match self.read_head(&id).await {
            Ok(None) => return Ok(Written::Refused(None)),
            Ok(Some(key)) => (key.start, key.has_journal),
            Err(error) if error.is_corrupt() => (NO_START, true),
            Err(error) => return Err(error),
        };
        let KeyNames { main, journal } = KeyNames::of(&self.prefix, &id, has_journal);
        let existed = self.link.send_once(Cmd::del(main).arg(journal)).await.map_err(failure)?;
        self.unindex_soon(IndexEntry { id, start });
        Ok(if existed { Written::Applied } else { Written::Refused(None) })
    }
}

/// The key that made a script refuse a write, if there is one.
fn key_of(refusal: Value) -> StoreResult<Option<StoredKey>> {
    let (value, ttl, now): (Option<_>, _, _) = redis::from_redis_value(refusal).map_err(StoreError::new)?;
    value.map(|value| StoredKey::decode(value, ttl, now)).transpose()
}
