//! Storing an unfinished key's latest failure.
//!
//! A journal only grows, and a status is too small for the text. So the failure is the record of a row of its own, which
//! each later failure replaces. No decision depends on it: a write that fails here is logged, and not repeated.

use std::time::Duration;

use bytes::Bytes;

use super::core::Engine;
use super::io::answer::Answer;
use crate::error::{Error, StoreResult};
use crate::format::failure::Failure;
use crate::format::sealing::Place;
use crate::format::{Fingerprint, RecordId};
use crate::store::{Change, Condition, Owner, Row, Write};

const OWNER: Owner = Owner::OF_FAILURES;
/// How long a row stays that was inserted and never got its record.
const EMPTY_ROW_EXPIRY: Duration = Duration::from_secs(60);

impl Engine {
    pub(super) async fn save_failure(&self, key: RecordId, failure: &Failure, expires_in: Duration) -> StoreResult<()> {
        let id = key.of_failure();
        let fingerprint = Fingerprint::from_bytes([0; 32]);
        let row = |expires_in| Row { fingerprint, owner: OWNER, status: Bytes::new(), due_in: expires_in, expires_in };
        let insert = Change::Insert { row: row(EMPTY_ROW_EXPIRY), input: Bytes::new() };
        let when = match self.write_failure(id, insert).await? {
            Answer::Refused(Some(found)) if found.record.is_some() => Condition::Finished,
            _ => Condition::Unfinished,
        };
        let record = Some(self.sealing.seal(Place::Record(id), failure.encode()).into());
        self.write_failure(id, Change::Replace { owner: OWNER, when, row: row(expires_in), record }).await.map(drop)
    }

    /// Its text may hold users' data, so it goes when the key's input does.
    pub(super) async fn delete_failure(&self, key: RecordId) {
        let _ = self.write_failure(key.of_failure(), Change::Delete { owner: OWNER, when: Condition::Finished }).await;
    }

    async fn write_failure(&self, id: RecordId, change: Change) -> StoreResult<Answer> {
        self.transport.write(&Write { id, change, may_have_journal: false }).await
    }

    /// `None` also if it cannot be opened.
    pub(crate) async fn read_failure(&self, key: RecordId) -> Result<Option<Failure>, Error> {
        let id = key.of_failure();
        let stored = match self.transport.read(id).await {
            Err(error) if error.is_corrupt() => None,
            stored => stored?,
        };
        Ok(stored.and_then(|it| Failure::decode(self.sealing.open(Place::Record(id), it.found.record?).ok()?)))
    }
}
