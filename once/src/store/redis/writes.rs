//! Applying one write, and keeping its key's index entry in step.

use std::time::Duration;

use bytes::Buf;
use redis::aio::ConnectionLike;
use redis::{Cmd, Value};

use super::claim::key_of;
use super::index_entry::IndexEntry;
use super::keys::KeyNames;
use super::link::{Reconnecting, failure};
use super::scripts;
use super::store::RedisStore;
use super::value::{self, MAX_HEAD, NO_START};
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;
use crate::store::{Change, Condition, Write, WriteKind, Written, millis};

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
                    None => (value::unfinished(row, NO_START, &[]), Some(row.due_in)),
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
        let terms = (!is_own_completion).then_some((change, &owner.as_bytes()[..], condition));
        let stays_unfinished = due_in.is_some() || change == "append";
        // On Cluster a wrong guess stalls while the slot migrates, so there the script has to ask for the journal.
        let mut with_journal =
            change == "append" || (link.is_one_server() && (write.may_have_journal || stays_unfinished));
        let mut indexed_start = None;
        let mut entry_due_in = due_in.map(millis);
        let (old_start, start) = loop {
            let index = (stays_unfinished && with_journal && link.is_one_server()).then(|| self.index_name());
            let keys = KeyNames { index, ..KeyNames::of(&self.prefix, &id, with_journal) };
            let reply = scripts::WRITE.run(link, &keys.names(), (&bytes, number, terms, indexed_start)).await;
            if keys.index.is_some() && reply.as_ref().is_err_and(|error| error.code() == Some("CROSSSLOT")) {
                link.note_cluster();
                continue;
            }
            match reply.map_err(failure)? {
                Value::Nil if !with_journal => with_journal = true,
                Value::Array(entry) if entry.len() == 2 => {
                    let (start, due_in) = redis::from_redis_value(Value::Array(entry)).map_err(StoreError::new)?;
                    Box::pin(self.index(link, IndexEntry { id, start }, due_in)).await?;
                    indexed_start = Some(start);
                    // It is added again afterwards, since version 3 deletes an entry whose key does not have its start yet.
                    entry_due_in.get_or_insert(due_in);
                }
                Value::BulkString(starts) => {
                    let mut starts = &starts[..];
                    let mut next = || starts.try_get_i64().unwrap_or(NO_START);
                    break (next(), next());
                }
                refusal => {
                    let key = key_of(refusal)?;
                    let new_owner = if let Change::Replace { row, .. } = &write.change { &row.owner } else { owner };
                    return Box::pin(self.refuse(id, key, new_owner)).await;
                }
            }
        };
        if let Some(due_in) = entry_due_in {
            Box::pin(self.index(link, IndexEntry { id, start }, due_in)).await?;
        }
        if start != old_start || !stays_unfinished {
            self.unindex_soon(IndexEntry { id, start: old_start });
        }
        Ok(Written::Applied)
    }

    /// A repeated `DEL` could delete a later claim, so it is the read that finds a stale connection.
    async fn remove(&self, id: RecordId) -> StoreResult<Written> {
        let (start, has_journal) = match self.read_head(&id).await {
            Ok(None) => return Ok(Written::Refused(None)),
            Ok(Some(key)) => (key.start, key.has_journal),
            Err(error) if error.is_corrupt() => (NO_START, true),
            Err(error) => return Err(error),
        };
        let KeyNames { main, journal, .. } = KeyNames::of(&self.prefix, &id, has_journal);
        let existed = self.link.send_once(Cmd::del(main).arg(journal)).await.map_err(failure)?;
        self.unindex_soon(IndexEntry { id, start });
        Ok(if existed { Written::Applied } else { Written::Refused(None) })
    }
}
