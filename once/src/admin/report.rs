//! What is known of one key.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use crate::engine::key::StoredKey;
use crate::error::Error;
use crate::format::failure::Failure;
use crate::format::journal::{Header, Journal, Progress, StepEnd};
use crate::format::record::{self, Kind};
use crate::format::status::ParkReason;
use crate::format::{RecordId, arguments};
use crate::function::Status;
use crate::instance::Once;
use crate::store::{Bytes, Entry, State};

/// A key, with what its journal says. Only unfinished work with steps, `recover` or `"hold"` has one.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct KeyReport {
    /// The record.
    pub id: RecordId,
    /// How far its work has come.
    pub state: State,
    /// How long the record is kept from now, if the store says.
    pub expires_in: Option<Duration>,
    /// How long until recovery takes the key, if it will. For running work, that is the end of its lease.
    pub due_in: Option<Duration>,
    /// How long it has been due for recovery, if it is. With a free slot, a build that can run it takes about a second.
    pub overdue_by: Option<Duration>,
    /// Whether an instance has found that it cannot run the key, and none has taken it since. Its log says why.
    pub is_declined: bool,
    /// Whether it was [cancelled](Once::cancel). Its state says so too, once its last attempt has ended.
    pub is_cancelled: bool,
    /// Why the key is parked, if it is.
    pub park_reason: Option<ParkReason>,
    /// The `name` of a function or of a handler with `recover`, or else the method and route pattern.
    pub operation: Option<String>,
    /// When the first attempt began.
    pub first_started: Option<SystemTime>,
    /// How many attempts there have been, while the key is unfinished.
    pub attempts: Option<u32>,
    /// The latest failure of unfinished work with `recover` or `background`. An attempt whose process died leaves none.
    pub failure: Option<Failure>,
    /// In the order in which the journal first has them. A plain step appears when it ends.
    pub steps: Vec<StepReport>,
    /// Whether the key has a journal that is damaged, or sealed with an unknown key.
    pub is_unreadable: bool,
    /// Whether its result is an operator's, which [`Once::replace_resolution`] can put right.
    pub is_resolved: bool,
}

/// One step of a [`KeyReport`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepReport {
    /// The name that the work gave it. It may come from a user's data.
    pub name: String,
    /// How far it has come.
    pub state: StepState,
    /// Its [`Step::key`](crate::Step::key), to look up at the service that it calls.
    pub key: String,
    /// How many of its calls a retry gets [`Error::StepFailed`] for, because the work went on from their failure.
    pub saved_failures: u32,
}

/// How far a step has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepState {
    /// Retries get its value.
    Saved,
    /// An at-most-once step has begun and has no result. Unless its key is running, an operator must settle it.
    OutcomeUnknown,
    /// It has run, but its value could not be saved.
    NotReplayable,
    /// It failed or was forgotten, and runs again once a retry has been given its saved failures.
    Failed,
}

impl StepState {
    /// The name used in the command line's output.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Saved => "saved",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::NotReplayable => "not_replayable",
            Self::Failed => "failed",
        }
    }
}

/// What a completed key replays. `Debug` leaves the content out.
#[non_exhaustive]
pub enum StoredResult {
    /// A handler's response.
    #[cfg(feature = "axum")]
    Response(axum::response::Response),
    /// A function's `Ok` value, as its codec wrote it.
    Value(Bytes),
    /// A function's stored error, as MessagePack.
    Error(Bytes),
    /// The work has run, but its result was not kept.
    NotReplayable,
}

impl fmt::Debug for StoredResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            #[cfg(feature = "axum")]
            Self::Response(_) => "Response(..)",
            Self::Value(_) => "Value(..)",
            Self::Error(_) => "Error(..)",
            Self::NotReplayable => "NotReplayable",
        })
    }
}

/// What an unfinished key has saved, by name and as [`MessagePack`](crate::codec::MessagePack) wrote it.
/// `Debug` leaves it out.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct SavedValues {
    /// The arguments of work with `recover`.
    pub input: Vec<(String, Bytes)>,
    /// The steps that have a value.
    pub steps: Vec<(String, Bytes)>,
}

impl fmt::Debug for SavedValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedValues").finish_non_exhaustive()
    }
}

impl Once {
    /// Reads a key's entry and its journal, if it has an entry.
    ///
    /// # Errors
    /// If the store fails, or the entry is unreadable.
    pub async fn describe(&self, id: RecordId) -> Result<Option<KeyReport>, Error> {
        let Some((key, journal)) = self.engine().read(id).await? else { return Ok(None) };
        let failure = if key.may_have_failure() { self.engine().read_failure(id).await? } else { None };
        // An earlier use of the key may have left one behind.
        let failure = failure.filter(|failure| failure.attempt <= key.status.attempts);
        Ok(report(id, &key, journal.ok(), failure))
    }

    /// Reads what a key replays, if it is complete.
    ///
    /// # Errors
    /// If the store fails, or the record is unreadable.
    pub async fn stored_result(&self, id: RecordId) -> Result<Option<StoredResult>, Error> {
        Ok(if let Status::Complete(result) = self.status(id).await? { Some(result) } else { None })
    }

    /// Says how far a key's work has come, with its result. It compares no request, so **check that your caller may
    /// see the key**, as a scope in its id does.
    ///
    /// # Errors
    /// If the store fails, or the record is unreadable.
    pub async fn status(&self, id: RecordId) -> Result<Status<StoredResult>, Error> {
        self.status_with(id, stored_result).await
    }

    /// Reads an unfinished key's saved arguments and the values of its steps. They may hold users' data.
    ///
    /// # Errors
    /// If the store fails, or the key's journal is unreadable.
    pub async fn saved_values(&self, id: RecordId) -> Result<SavedValues, Error> {
        let Some((_, journal)) = self.engine().read(id).await? else { return Ok(SavedValues::default()) };
        let journal = journal?;
        let input = arguments::decode(journal.input.clone().unwrap_or_default()).ok_or(Error::RecordUnreadable)?;
        let input = input.into_iter().map(|argument| (argument.name, argument.value)).collect();
        let steps = journal.steps().filter_map(|(name, progress, _)| match progress {
            Progress::Saved(value) => Some((name.to_owned(), value.clone())),
            _ => None,
        });
        Ok(SavedValues { input, steps: steps.collect() })
    }
}

fn stored_result(record: Bytes) -> Result<StoredResult, Error> {
    Ok(match record::decode(record)? {
        #[cfg(feature = "axum")]
        (Kind::Response, payload) => {
            StoredResult::Response(crate::http::response::replay::decode(payload).ok_or(Error::RecordUnreadable)?)
        }
        (Kind::Value, payload) => StoredResult::Value(payload),
        (Kind::Error, payload) => StoredResult::Error(payload),
        (Kind::NotReplayable | Kind::ResponseTooLarge, _) => StoredResult::NotReplayable,
        _ => return Err(Error::RecordUnreadable),
    })
}

/// `None` if the key has expired.
fn report(id: RecordId, key: &StoredKey, journal: Option<Journal>, failure: Option<Failure>) -> Option<KeyReport> {
    let Entry { fingerprint, state, expires_in } = key.entry()?;
    let (is_unreadable, journal) = (journal.is_none(), journal.unwrap_or_default());
    let mut failures = HashMap::<&str, u32>::new();
    for (name, _) in journal.path.iter().filter(|(_, end)| *end != StepEnd::Value) {
        *failures.entry(name).or_default() += 1;
    }
    let steps = journal.steps().map(|(name, progress, _)| StepReport {
        saved_failures: failures.get(name).copied().unwrap_or_default(),
        name: name.to_owned(),
        key: id.step_key(&fingerprint, name),
        state: match progress {
            Progress::Saved(_) => StepState::Saved,
            Progress::Begun => StepState::OutcomeUnknown,
            Progress::NotReplayable => StepState::NotReplayable,
            Progress::Failed | Progress::Forgotten => StepState::Failed,
        },
    });
    let (header, is_unfinished) = (journal.header.as_ref(), key.found.record.is_none());
    // A key that an earlier release stored has no age.
    let by_age = || SystemTime::now().checked_sub(key.found.age).filter(|_| is_unfinished && !key.found.age.is_zero());
    let is_due = key.recovered_in() == Some(Duration::ZERO);
    Some(KeyReport {
        id,
        is_resolved: key.is_resolved(),
        due_in: key.recovered_in(),
        overdue_by: is_due.then(|| key.overdue_by()),
        is_declined: is_due && key.status.is_declined,
        is_cancelled: is_unfinished && key.status.retries.is_cancelled,
        park_reason: key.park_reason().filter(|_| matches!(state, State::Parked(_))),
        state,
        expires_in,
        operation: header.map(|header| header.operation.clone()),
        first_started: header.and_then(Header::first_started).or_else(by_age),
        attempts: is_unfinished.then_some(key.status.attempts),
        failure,
        steps: steps.collect(),
        is_unreadable,
    })
}
