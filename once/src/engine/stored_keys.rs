//! Reading a key from the store, and decoding it.

use bytes::Bytes;

use super::core::Engine;
use super::key::StoredKey;
use crate::error::Error;
use crate::format::journal::{Header, Journal};
use crate::format::sealing::Place;
use crate::format::status::Status;
use crate::format::{RecordId, version2};
use crate::store::{Found, Stored};

/// An input is sealed like a journal entry, under a number that no entry has.
pub(super) const INPUT_NUMBER: u32 = u32::MAX;

impl Engine {
    /// Reads a key, which may have expired. Its journal is an error if it is damaged, or sealed with an unknown key.
    pub(crate) async fn read(&self, id: RecordId) -> Result<Option<(StoredKey, Result<Journal, Error>)>, Error> {
        self.transport.read(id).await?.map(|stored| self.decode(id, stored)).transpose()
    }

    /// Those of these keys that the store reads in one call. After a failure there are none.
    #[cfg(feature = "recovery")]
    pub(crate) async fn read_many(&self, ids: &[RecordId]) -> std::collections::HashMap<RecordId, Stored> {
        if ids.len() < 2 || !self.capabilities.batched.contains(&crate::store::WriteKind::Takeover) {
            return Default::default();
        }
        self.monitor.call("read", self.store.read_many(ids)).await.unwrap_or_default().into_iter().collect()
    }

    pub(crate) fn decode(&self, id: RecordId, stored: Stored) -> Result<(StoredKey, Result<Journal, Error>), Error> {
        let Stored { found, input, journal } = stored;
        let has_journal = !journal.is_empty();
        let journal = self.open_journal(id, input, journal);
        let key = self.key(found, journal.as_ref().ok().and_then(|journal| journal.header.as_ref()))?;
        let saved_steps = journal.as_ref().ok().map(Journal::saved_steps);
        Ok((StoredKey { has_journal, saved_steps, ..key }, journal))
    }

    /// Decodes a key whose journal has this header, as far as it has been read.
    pub(crate) fn key(&self, found: Found, header: Option<&Header>) -> Result<StoredKey, Error> {
        let owner = found.row.owner.as_bytes();
        let status = Status::decode(&found.row.status, owner)?
            .unwrap_or_else(|| version2::status(owner, found.age, header, self.defaults.resume_within));
        Ok(StoredKey { found, status, has_journal: false, saved_steps: None })
    }

    fn open_journal(&self, id: RecordId, input: Bytes, mut entries: Vec<(u32, Bytes)>) -> Result<Journal, Error> {
        let mut journal = Journal::default();
        if !input.is_empty() {
            journal.read(0, self.sealing.open(Place::JournalEntry(id, INPUT_NUMBER), input)?)?;
        }
        entries.sort_unstable_by_key(|(number, _)| *number);
        for (number, entry) in entries {
            journal.read(number, self.sealing.open(Place::JournalEntry(id, number), entry)?)?;
        }
        Ok(journal)
    }
}
