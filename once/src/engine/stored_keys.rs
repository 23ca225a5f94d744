//! Writing and reading one key, on a store of either kind.
//!
//! A store that never waits is called inline, with no deadline. Each future here is then ready at its first poll.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;

use super::Engine;
use super::dispatch::Answer;
use super::key::StoredKey;
use super::monitor::within;
use super::settings::OnInterrupt;
use super::ticket::ClaimRequest;
use crate::error::{Error, StoreError, StoreResult};
use crate::format::journal::{self, Header, Journal, NewEntry};
use crate::format::sealing::Place;
use crate::format::status::Status;
use crate::format::{RecordId, version2};
use crate::store::{Found, Stored, Write, Written};

/// An input is sealed like a journal entry, under a number that no entry has.
const INPUT_NUMBER: u32 = u32::MAX;

impl Engine {
    pub(super) async fn write(&self, write: &Write) -> StoreResult<Answer> {
        self.write_within(self.monitor.store_timeout, write).await
    }

    pub(super) async fn write_within(&self, deadline: Duration, write: &Write) -> StoreResult<Answer> {
        match &self.dispatcher {
            Some(dispatcher) => {
                let call = async { dispatcher.send(write, None, deadline).await?.ok_or_else(stayed_busy) };
                Box::pin(self.monitor.timed(write.name(), within(deadline, call))).await
            }
            None => self.write_inline(write),
        }
    }

    #[inline]
    pub(super) fn write_inline(&self, write: &Write) -> StoreResult<Answer> {
        let started = self.monitor.start();
        let answer = match self.store.write_now(write) {
            Written::Applied => Ok(Answer::Applied),
            Written::Refused(found) => Ok(Answer::Refused(found)),
            Written::Busy => Err(waited()),
            Written::Failed(error) => Err(error),
        };
        self.monitor.stop(write.name(), started, answer.as_ref().err());
        answer
    }

    /// Reads a key, which may have expired. Its journal is an error if it is damaged, or sealed with an unknown key.
    pub(crate) async fn read(&self, id: RecordId) -> Result<Option<(StoredKey, Result<Journal, Error>)>, Error> {
        let stored = match &self.dispatcher {
            Some(dispatcher) => self.monitor.call("read", dispatcher.read(&id)).await?,
            None => self.monitor.timed("read", self.store.read(&id)).now_or_never().ok_or_else(waited)??,
        };
        let Some(Stored { found, input, journal }) = stored else { return Ok(None) };
        let (has_journal, journal) = (!journal.is_empty(), self.open_journal(id, input, journal));
        let key = self.key(found, journal.as_ref().ok().and_then(|journal| journal.header.as_ref()))?;
        let saved_steps = journal.as_ref().ok().map(Journal::saved_steps);
        Ok(Some((StoredKey { has_journal, saved_steps, ..key }, journal)))
    }

    /// Decodes a key whose journal has this header, as far as it has been read.
    pub(crate) fn key(&self, found: Found, header: Option<&Header>) -> Result<StoredKey, Error> {
        let owner = found.row.owner.as_bytes();
        let status = Status::decode(&found.row.status, owner)?
            .unwrap_or_else(|| version2::status(owner, found.age, header, self.defaults.resume_within));
        Ok(StoredKey { found, status, has_journal: false, saved_steps: None })
    }

    /// The input that says what held work is, or holds the arguments of work with `recover`. Other work has none.
    pub(super) fn input(&self, request: &ClaimRequest) -> Bytes {
        let entry = match (&request.recovery, request.settings.on_interrupt) {
            (Some(recovery), _) => journal::encode(&recovery.header, NewEntry::Input(&recovery.arguments)),
            (None, OnInterrupt::Hold) => journal::encode(&request.name.first_header(), NewEntry::Attempt),
            (None, OnInterrupt::Retry) => return Bytes::new(),
        };
        self.sealing.seal(Place::JournalEntry(request.id, INPUT_NUMBER), entry).into()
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

fn waited() -> StoreError {
    StoreError::new("a wrapper that waits must not pass on a memory store's `capabilities`")
}

fn stayed_busy() -> StoreError {
    StoreError::new("the key stayed locked")
}
