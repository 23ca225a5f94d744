//! Applying one write, and keeping its key's index entry in step.

use std::time::{Duration, Instant};

use redis::aio::ConnectionLike;
use redis::{Cmd, Value};

use super::index::{CLAIM_GRACE, IndexEntry};
use super::keys::Keys;
use super::link::{Reconnecting, failure};
use super::value::{self, Key, MAX_HEAD, NO_START, Start};
use super::{RedisStore, scripts};
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;
use crate::store::{Change, Condition, Owner, Row, Write, Written, millis};

/// The default of `proto-max-bulk-len`. Past it, the server drops the connection.
const MAX_VALUE: usize = 512 << 20;
/// How long a renewal waits for its own connection before it tries the main one.
const RENEWAL_CONNECTION_TIMEOUT: Duration = Duration::from_millis(500);

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) async fn apply(&self, write: &Write) -> StoreResult<Written> {
        if write.payload().len() > MAX_VALUE - MAX_HEAD {
            return Err(StoreError::too_large("Redis holds at most 512 MiB in a value"));
        }
        if let (Change::Renew { .. }, Some(link)) = (&write.change, &self.renewals) {
            let renewal = Box::pin(tokio::time::timeout(RENEWAL_CONNECTION_TIMEOUT, self.apply_on(link, write)));
            // If not, the server may take no new connection, or the two may lead to different servers after a failover.
            if let Ok(Ok(Written::Applied)) = renewal.await {
                return Ok(Written::Applied);
            }
        }
        self.apply_on(&self.link, write).await
    }

    async fn apply_on(&self, link: &Reconnecting<C>, write: &Write) -> StoreResult<Written> {
        let (id, new_start) = (write.id, value::now());
        // What `WRITE` takes, and the due time that it leaves if the key is still unfinished.
        let (change, owner, when, bytes, number, due_in) = match &write.change {
            Change::Insert { row, input } => return self.insert(IndexEntry { id, start: new_start }, row, input).await,
            Change::Remove => return Box::pin(self.remove(id)).await,
            Change::Replace { owner, when, row, record } => {
                let (bytes, due_in) = match record {
                    Some(record) => (value::completed(row, record), None),
                    None => (value::unfinished(row, new_start, &[]), Some(row.due_in)),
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
        let arguments = (change, &owner.as_bytes()[..], condition, bytes, number);
        // On Cluster a wrong guess stalls while the slot migrates, so there the script has to ask for the journal.
        let expects_journal = write.may_have_journal && link.is_one_server();
        let mut keys = Keys::of(&self.prefix, &id, expects_journal || change == "append");
        let old_start = loop {
            match scripts::WRITE.run(link, &keys, &arguments).await.map_err(failure)? {
                Value::Nil if keys.journal.is_none() => keys = Keys::of(&self.prefix, &id, true),
                Value::BulkString(start) => break start.try_into().map_or(NO_START, Start::from_be_bytes),
                refusal => {
                    let (found, ttl): (Option<_>, _) = redis::from_redis_value(refusal).map_err(StoreError::new)?;
                    let key = found.map(|found| Key::decode(found, ttl)).transpose()?;
                    let new_owner = if let Change::Replace { row, .. } = &write.change { &row.owner } else { owner };
                    return Box::pin(self.refuse(id, key, new_owner)).await;
                }
            }
        };
        let start = if change == "replace" && old_start == NO_START { new_start } else { old_start };
        if let Some(due_in) = due_in {
            Box::pin(self.index(link, IndexEntry { id, start }, millis(due_in))).await?;
        }
        if start != old_start || (due_in.is_none() && change != "append") {
            self.unindex_soon(IndexEntry { id, start: old_start });
        }
        Ok(Written::Applied)
    }

    /// A new key and a replay each take one round trip, with no script.
    async fn insert(&self, entry: IndexEntry, row: &Row, input: &[u8]) -> StoreResult<Written> {
        if let Some(eviction) = &self.eviction {
            eviction.refresh(&self.link).await;
            eviction.problem().map(StoreError::unsupported).map_or(Ok(()), Err)?;
        }
        let (name, sent) = (Keys::of(&self.prefix, &entry.id, false).main, Instant::now());
        let set = || {
            let mut set = Cmd::with_capacity(7, 256);
            set.arg("SET").arg(&name).arg(value::unfinished(row, entry.start, input));
            set.arg("NX").arg("GET").arg("PX").arg(value::ttl(row.expires_in));
            set
        };
        let commands = [self.index_command(entry, millis(row.due_in)), set(), Cmd::pttl(&name)];
        let resend = match self.link.send_together(commands).await {
            // After a slow answer, a listing may have taken the entry for a stale one.
            Some([_, Value::Nil, _]) if sent.elapsed() < CLAIM_GRACE / 2 => return Ok(Written::Applied),
            Some([_, Value::BulkString(found), Value::Int(ttl)]) => match Key::decode(found, ttl) {
                Ok(key) if !key.is_unfinished() => {
                    self.unindex_soon(entry);
                    return Ok(Written::Refused(Some(key.found)));
                }
                // Whether it is due follows from its value and its TTL, so those must be read in one step.
                _ => None,
            },
            Some(_) => None,
            None => Some(set()),
        };
        let written = Box::pin(self.finish_insert(entry, row, resend)).await;
        if written.as_ref().is_err_and(StoreError::is_corrupt) {
            self.unindex_soon(entry);
        }
        written
    }

    /// Learns from the key itself what became of an insert.
    async fn finish_insert(&self, entry: IndexEntry, row: &Row, resend: Option<Cmd>) -> StoreResult<Written> {
        let mut full = None;
        if let Some(set) = resend {
            match self.link.send::<Value>(&set).await {
                // A full server refuses every `SET`, but the keys that it has must still replay.
                Err(error) if error.code() == Some("OOM") => full = Some(error),
                reply => drop(reply.map_err(failure)?),
            }
        }
        let key = self.read_key(&entry.id, false, -1).await?.map(|(key, _)| key);
        match &key {
            Some(key) if key.start != entry.start => self.unindex_soon(entry),
            Some(key) if key.found.row.owner == row.owner => {
                return self.index(&self.link, entry, key.due_in).await.map(|()| Written::Applied);
            }
            // Another claim began in the same microsecond, so the entry is that one's too.
            Some(_) => {}
            None => {
                self.unindex_soon(entry);
                return full.map_or(Ok(Written::Busy), |error| Err(StoreError::not_applied(error)));
            }
        }
        self.refuse(entry.id, key, &row.owner).await
    }

    /// A key that has the write's own `owner` may come from an earlier try, which failed before it reached the index.
    async fn refuse(&self, id: RecordId, key: Option<Key>, owner: &Owner) -> StoreResult<Written> {
        if let Some(key) = key.as_ref().filter(|key| key.is_unfinished() && key.found.row.owner == *owner) {
            self.index(&self.link, IndexEntry { id, start: key.start }, key.due_in).await?;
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
        let Keys { main, journal } = Keys::of(&self.prefix, &id, has_journal);
        let existed = self.link.send_once(Cmd::del(main).arg(journal)).await.map_err(failure)?;
        self.unindex_soon(IndexEntry { id, start });
        Ok(if existed { Written::Applied } else { Written::Refused(None) })
    }
}
