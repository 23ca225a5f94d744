//! Which [`State`] a key is in, and every transition, as pure functions: no I/O, clock or await.
//!
//! A transition is a conditional [`Change`], which a store applies. `docs/guarantees.md` draws them.

use std::time::Duration;

use bytes::Bytes;

use super::settings::{CallSettings, OnInterrupt};
use crate::error::Error;
use crate::format::Fingerprint;
use crate::format::status::{MAX_TIMEOUTS, NameTag, ParkReason, Phase, Retries, Status};
use crate::store::{Change, Condition, Entry, Found, Owner, Row, State};

/// After this many attempts in a row that die and save no step, the input may be what kills them.
const MAX_DEATHS: u8 = 10;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);
/// The last attempt at work with `recover` begins this long before its key is parked, so that it has time to undo.
const LAST_ATTEMPT_MARGIN: Duration = Duration::from_secs(600);

/// A stored key, with its status decoded.
#[derive(Debug, Clone)]
pub(crate) struct Key {
    pub(crate) found: Found,
    pub(crate) status: Status,
    /// It matters only once the key [is left](Self::is_left), so nobody reads the journal before that.
    pub(crate) has_journal: bool,
    /// `None` until the journal has been read.
    pub(crate) saved_steps: Option<u16>,
}

impl Key {
    /// Whether it is unfinished, and nobody is working on it.
    pub(crate) fn is_left(&self) -> bool {
        self.found.record.is_none() && (self.status.phase != Phase::Running || self.found.is_due())
    }

    /// Whether work may be half done, so that the key must outlast its TTL.
    pub(crate) fn is_kept(&self) -> bool {
        self.has_journal || self.status.has_input || self.status.was_suspended
    }

    pub(crate) fn is_resolved(&self) -> bool {
        self.found.record.is_some() && self.status.phase == Phase::Resolved
    }

    /// Every unfinished key is stored for `keep_unfinished`, since it may gain a journal at any moment.
    /// One that has not ends a TTL after its lease.
    fn expires_in(&self) -> Duration {
        let Found { row, elapsed, record, .. } = &self.found;
        if record.is_some() || self.is_kept() {
            return self.found.expires_in();
        }
        self.found.expires_in().min(row.due_in.saturating_add(self.status.ttl).saturating_sub(*elapsed))
    }

    /// `None` if it has expired.
    pub(crate) fn state(&self) -> Option<State> {
        let owner = self.found.row.owner;
        Some(match &self.found.record {
            Some(record) => State::Completed(record.clone()),
            None if !self.is_left() => State::Running(owner),
            None if self.expires_in().is_zero() => return None,
            None if self.park_reason().is_some() => State::Parked(owner),
            None if self.status.phase == Phase::Suspended => State::Suspended(owner),
            None => State::Interrupted(owner),
        })
    }

    pub(crate) fn entry(&self) -> Option<Entry> {
        let is_endless = self.found.row.expires_in == Duration::MAX;
        let expires_in = (!is_endless).then(|| self.expires_in());
        Some(Entry { fingerprint: self.found.row.fingerprint, state: self.state()?, expires_in })
    }

    /// How long it may still be resumed. The limit holds only for a key that [is kept](Self::is_kept).
    pub(crate) fn resumable_for(&self) -> Duration {
        self.parks_at().saturating_sub(self.found.age)
    }

    /// `resume_within` starts with the first attempt, so time in the queue does not count.
    fn parks_at(&self) -> Duration {
        let Status { resume_within, parks_at, .. } = self.status;
        if self.status.is_queued() { self.found.age.saturating_add(resume_within) } else { parks_at }
    }

    /// Why a key that is left has no further attempt.
    pub(crate) fn park_reason(&self) -> Option<ParkReason> {
        let keeps_dying = (self.deaths() >= MAX_DEATHS).then_some(ParkReason::KeepsDying);
        let is_too_old = (self.is_kept() && self.resumable_for().is_zero()).then_some(ParkReason::ResumeWithin);
        self.status.retries.parks_for.or(keeps_dying).or(is_too_old)
    }

    /// How many of the latest attempts at a key that is left died in a row, without saving a step.
    pub(crate) fn deaths(&self) -> u8 {
        let Retries { deaths, saved_steps, .. } = self.status.retries;
        let has_died = self.status.recovers() && self.status.phase != Phase::Suspended;
        if has_died && self.saved_steps == Some(saved_steps) { deaths.saturating_add(1) } else { 0 }
    }

    /// How long until recovery takes the key, if it will. For running work, that is the end of its lease.
    pub(crate) fn recovered_in(&self) -> Option<Duration> {
        let may_run = matches!(self.state()?, State::Running(_) | State::Interrupted(_) | State::Suspended(_));
        (may_run && self.status.recovers()).then(|| self.found.row.due_in.saturating_sub(self.found.elapsed))
    }

    /// How long it has been due.
    pub(crate) fn overdue_by(&self) -> Duration {
        self.found.elapsed.saturating_sub(self.found.row.due_in)
    }

    /// Whether a key from a listing, which has no journals, must be read to know if it is parked. Few must.
    pub(crate) fn may_be_parked_by_its_journal(&self) -> bool {
        let is_of_an_earlier_release = self.found.row.status.is_empty();
        let is_old = self.resumable_for().is_zero() || is_of_an_earlier_release;
        self.is_left() && self.park_reason().is_none() && (is_old || self.status.retries.deaths > 0)
    }

    /// Writes down that the key is parked, if it is and is still due, as after a death in its last attempt.
    pub(crate) fn park(&self) -> Option<Change> {
        let is_parked = self.found.is_due() && matches!(self.state()?, State::Parked(_));
        let phase = if self.status.phase == Phase::Running { Phase::Interrupted } else { self.status.phase };
        let retries = Retries { parks_for: self.park_reason(), ..self.status.retries };
        is_parked.then(|| self.annotate(Status { phase, retries, ..self.status }, self.expires_in()))
    }

    /// Writes down that an instance cannot run the key, unless one has. The key stays due for the others.
    #[cfg(any(feature = "recovery", test))]
    pub(crate) fn decline(&self) -> Option<Change> {
        let is_due = self.recovered_in() == Some(Duration::ZERO);
        (is_due && !self.status.is_declined)
            .then(|| self.annotate(Status { is_declined: true, ..self.status }, Duration::ZERO))
    }

    /// The key keeps its owner, which may only be slow and can then still complete it.
    fn annotate(&self, status: Status, due_in: Duration) -> Change {
        let Row { fingerprint, owner, .. } = self.found.row;
        let row =
            Row { fingerprint, owner, status: status.encode(owner.as_bytes()), due_in, expires_in: self.expires_in() };
        Change::Replace { owner, when: Condition::Due, row, record: None }
    }

    /// What a write must require, so that it applies only if the key is as it was read. Only a lease can come back to life.
    fn unchanged(&self) -> Condition {
        match self.status.phase {
            _ if self.found.record.is_some() => Condition::Finished,
            Phase::Running => Condition::Due,
            _ => Condition::Unfinished,
        }
    }

    /// Frees a key that has expired, unless its owner has come back.
    pub(crate) fn free(&self) -> Change {
        Change::Delete { owner: self.found.row.owner, when: self.unchanged() }
    }

    fn replace(&self, row: Row, record: Option<Bytes>) -> Change {
        Change::Replace { owner: self.found.row.owner, when: self.unchanged(), row, record }
    }
}

/// What a claim may do about the key that is in its way.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Replay(Bytes),
    /// The key is this claim's already: its write was sent twice, or the reply was lost.
    Own,
    TakeOver,
    /// The key has expired, so the claim frees it and starts again.
    Free,
    /// Recovery will finish the work, and this caller does not wait for it.
    Accepted,
}

/// The write that ends a claim.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum End {
    Complete(Bytes),
    /// Frees the key. The store refuses that if it has a journal.
    Release,
    /// Leaves the key unfinished, with this status, and due after this long.
    Leave(Status, Duration),
}

/// Why an attempt ends without a record.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    Failure,
    /// It failed after an error that only an operator can clear.
    UnsettledStep,
    /// It failed after a step was refused because the instance is shutting down.
    Shutdown,
    Cancellation,
    /// It was cancelled by `detached_limit`.
    Timeout,
    Panic,
}

/// What the work's steps have met.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Obstacle {
    #[default]
    None,
    /// Work usually handles one, so it counts only until the next step is called.
    SavedFailure,
    /// It counts until a step runs, or is told to retry.
    UnsettledStep,
    Shutdown,
}

impl Obstacle {
    /// What the work's result counts as. If it is a failure, this obstacle is taken for the reason.
    pub(crate) fn decide<Record>(self, result: Result<Record, Cause>) -> Result<Record, Cause> {
        match (self, result) {
            // Work may ignore a step's error. If a shutdown refused that step, completing the key would lose it.
            (Self::Shutdown, _) => Err(Cause::Shutdown),
            (Self::SavedFailure | Self::UnsettledStep, Err(Cause::Failure)) => Err(Cause::UnsettledStep),
            (_, result) => result,
        }
    }
}

/// What follows a refused [`End`].
#[derive(Debug, PartialEq)]
pub(crate) enum Sequel {
    Done,
    Instead(End),
    /// The store has lost the key. The record is written again if the key can be taken back.
    Reclaim,
    /// The record is not stored, because the key is another's.
    Lost,
}

/// One owner's hold on a key, from the write that asks for it to the one that ends it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Claim {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) owner: Owner,
    pub(crate) status: Status,
    pub(crate) lease: Duration,
    /// How long the key is kept unfinished.
    keep: Duration,
    on_interrupt: OnInterrupt,
    max_attempts: u32,
    is_background: bool,
    /// How long from this attempt's start until recovery must begin the last one.
    until_last_attempt: Duration,
    /// Spreads the retries of keys that failed together.
    jitter: u8,
}

impl Claim {
    /// A claim on a key that nobody has used.
    pub(crate) fn first(fingerprint: Fingerprint, owner: Owner, settings: &CallSettings) -> Self {
        let CallSettings { ttl, lease, on_interrupt, resume_within, keep_unfinished, max_attempts, .. } = *settings;
        let status = Status {
            phase: Phase::Running,
            // An operator may have to settle held work, and must be told what it was.
            has_input: on_interrupt == OnInterrupt::Hold,
            was_suspended: false,
            is_declined: false,
            timeouts: 0,
            attempts: 1,
            ttl,
            resume_within,
            parks_at: resume_within,
            retries: Retries {
                parks_for: (max_attempts == 1).then_some(ParkReason::MaxAttempts),
                ..Retries::default()
            },
        };
        Self {
            fingerprint,
            owner,
            status,
            lease,
            keep: keep_unfinished.max(ttl),
            on_interrupt,
            max_attempts,
            is_background: false,
            until_last_attempt: until_last_attempt(&status, Duration::ZERO),
            jitter: 0,
        }
    }

    /// The same, for work whose input is saved. In the background nobody is told of a failure, so none frees the key.
    pub(crate) fn with_recovery(self, name: NameTag, is_background: bool, jitter: u8) -> Self {
        let retries = Retries { recovers_as: Some(name), ..self.status.retries };
        let status = Status { has_input: true, was_suspended: is_background, retries, ..self.status };
        Self { status, is_background, jitter, ..self }
    }

    pub(crate) fn with_fingerprint(self, fingerprint: Fingerprint) -> Self {
        Self { fingerprint, ..self }
    }

    /// Whether no attempt follows this one, unless an operator says so.
    pub(crate) fn is_last(&self) -> bool {
        self.status.retries.parks_for.is_some()
    }

    /// The limit doubles with each attempt that it has ended, so that a slow step is not started again without end.
    #[cfg(any(feature = "recovery", test))]
    pub(crate) fn detached_limit(&self, first: Duration) -> Duration {
        first.saturating_mul(1 << self.status.timeouts)
    }

    /// What a key that has a record gives this claim. Its status plays no part, so a replay need not decode it.
    pub(crate) fn replay(&self, found: &Found) -> Option<Result<Bytes, Error>> {
        let record = found.record.as_ref()?;
        Some(if found.row.fingerprint == self.fingerprint { Ok(record.clone()) } else { Err(Error::Mismatch) })
    }

    /// `runs_here` is whether this instance is working on the key. That work is alive, even if its renewals
    /// are not getting through.
    pub(crate) fn judge(&self, key: &Key, runs_here: bool) -> Result<Verdict, Error> {
        if let Some(record) = self.replay(&key.found) {
            return record.map(Verdict::Replay);
        }
        match key.state() {
            None if !runs_here => Ok(Verdict::Free),
            _ if key.found.row.fingerprint != self.fingerprint => Err(Error::Mismatch),
            _ if key.found.row.owner == self.owner => Ok(Verdict::Own),
            _ if self.is_background && key.recovered_in().is_some() => Ok(Verdict::Accepted),
            Some(State::Running(_)) => Err(Error::InProgress),
            _ if runs_here => Err(Error::InProgress),
            Some(State::Suspended(_)) => Ok(Verdict::TakeOver),
            Some(State::Interrupted(_)) if self.on_interrupt == OnInterrupt::Retry => Ok(Verdict::TakeOver),
            _ => Err(Error::OutcomeUnknown),
        }
    }

    pub(crate) fn insert(&self, input: Bytes) -> Change {
        let due_in = if self.status.is_queued() { Duration::ZERO } else { self.lease };
        Change::Insert { row: self.row(self.status, due_in), input }
    }

    /// A first claim that begins no attempt. Its insert leaves the key for recovery.
    pub(crate) fn queued(self) -> Self {
        let retries = Retries { parks_for: None, ..self.status.retries };
        Self { status: Status { attempts: 0, retries, ..suspended(self.status) }, ..self }
    }

    /// The end of a first claim whose work does not begin here. A duplicate of background work may have been told
    /// that it will be done, so that is left for recovery.
    pub(crate) fn not_begun(&self) -> End {
        if self.is_background { End::Leave(self.queued().status, Duration::ZERO) } else { End::Release }
    }

    /// The next attempt at `key`, its write, and the end that puts the key back if the work does not begin.
    pub(crate) fn take_over(&self, key: &Key) -> (Self, Change, End) {
        let Status { ttl, resume_within, .. } = self.status;
        let attempts = key.status.attempts.saturating_add(1);
        let parks_at = key.parks_at();
        let mut status =
            Status { phase: Phase::Running, attempts, ttl, resume_within, parks_at, is_declined: false, ..key.status };
        let until_last_attempt = until_last_attempt(&status, key.found.age);
        if status.recovers() {
            let parks_for = until_last_attempt.is_zero().then_some(ParkReason::ResumeWithin);
            let (deaths, saved_steps) = (key.deaths(), key.saved_steps.unwrap_or_default());
            status.retries = Retries { parks_for, deaths, saved_steps, ..status.retries };
        }
        if status.counted_attempts() >= self.max_attempts {
            status.retries.parks_for = Some(ParkReason::MaxAttempts);
        }
        let claim = Self { status, until_last_attempt, ..*self };
        let phase = if key.status.phase == Phase::Suspended { Phase::Suspended } else { Phase::Interrupted };
        (claim, claim.acquire(key), End::Leave(Status { phase, ..key.status }, Duration::ZERO))
    }

    pub(crate) fn renew(&self) -> Change {
        Change::Renew { owner: self.owner, due_in: self.lease, expires_in: self.lease.saturating_add(self.keep) }
    }

    pub(crate) fn append(&self, number: u32, entry: Bytes) -> Change {
        Change::Append { owner: self.owner, number, entry }
    }

    /// The key is freed, unless that would let a step run again or with other input, or lose work that recovery must finish.
    pub(crate) fn after(&self, cause: Cause, has_steps: bool) -> End {
        let (Status { was_suspended, attempts, retries, .. }, recovers) = (self.status, self.status.recovers());
        let interrupted = Status { phase: Phase::Interrupted, ..self.status };
        let suspended_with = |retries| Status { retries, ..suspended(self.status) };
        let status = match cause {
            Cause::Timeout => {
                let timeouts = MAX_TIMEOUTS.min(self.status.timeouts + u8::from(recovers));
                return Self { status: Status { timeouts, ..self.status }, ..*self }
                    .after(Cause::Cancellation, has_steps);
            }
            Cause::Shutdown => {
                let retries = Retries { parks_for: None, uncounted: retries.uncounted.saturating_add(1), ..retries };
                return End::Leave(suspended_with(retries), Duration::ZERO);
            }
            Cause::UnsettledStep if recovers => {
                suspended_with(Retries { parks_for: Some(ParkReason::UnsettledStep), ..retries })
            }
            Cause::Cancellation | Cause::Panic if self.on_interrupt == OnInterrupt::Hold => interrupted,
            Cause::Panic if recovers => interrupted,
            _ if has_steps || was_suspended => suspended(self.status),
            // Only a first attempt that fails tells its caller, and knows that nothing has happened.
            _ if recovers && (attempts > 1 || cause == Cause::Cancellation) => suspended(self.status),
            _ => return End::Release,
        };
        let is_retried = recovers && status.retries.parks_for.is_none();
        End::Leave(status, if is_retried { self.retry_delay() } else { Duration::ZERO })
    }

    /// It doubles with each attempt, and jitter takes up to a quarter off.
    fn retry_delay(&self) -> Duration {
        let doublings = self.status.counted_attempts().saturating_sub(1);
        let delay = FIRST_RETRY.saturating_mul(2u32.saturating_pow(doublings)).min(SLOWEST_RETRY);
        (delay - delay * self.jitter.into() / 1024).min(self.until_last_attempt)
    }

    pub(crate) fn end(&self, end: &End) -> Change {
        let (row, record) = match end {
            End::Release => return Change::Delete { owner: self.owner, when: Condition::Unfinished },
            End::Complete(record) => (self.completed_row(), Some(record.clone())),
            // A parked key is not due before it expires, so that no search for due keys has to pass it.
            End::Leave(status, _) if status.says_parked() => {
                (Row { due_in: self.keep, ..self.row(*status, Duration::ZERO) }, None)
            }
            End::Leave(status, due_in) => (self.row(*status, *due_in), None),
        };
        Change::Replace { owner: self.owner, when: Condition::Unfinished, row, record }
    }

    pub(crate) fn after_refusal(&self, end: &End, found: Option<&Found>) -> Sequel {
        let is_own = found.is_some_and(|found| found.row.owner == self.owner);
        match end {
            End::Release if is_own => Sequel::Instead(self.after(Cause::Failure, true)),
            End::Complete(_) if found.is_none() => Sequel::Reclaim,
            End::Complete(_) if !is_own => Sequel::Lost,
            // An earlier try got through, or the key is no longer this claim's to end.
            _ => Sequel::Done,
        }
    }

    pub(crate) fn completed_row(&self) -> Row {
        let (fingerprint, owner, expires_in) = (self.fingerprint, self.owner, self.status.ttl);
        Row { fingerprint, owner, status: Bytes::new(), due_in: Duration::ZERO, expires_in }
    }

    /// An operator's claim on `key`, which is no attempt. Whatever follows, the key expires no sooner than it would have.
    pub(crate) fn of_operator(key: &Key, owner: Owner, settings: &CallSettings) -> Self {
        let first = Self::first(key.found.row.fingerprint, owner, settings);
        let status = Status { phase: Phase::Running, is_declined: false, ..key.status };
        let left = key.expires_in();
        Self { status, keep: first.keep.max(left), ..first }
    }

    /// Makes `key` this claim's. Its last owner can then write nothing more.
    pub(crate) fn acquire(&self, key: &Key) -> Change {
        key.replace(self.row(self.status, self.lease), None)
    }

    /// Completes `key` with an operator's record, or replaces the one that an operator gave it.
    pub(crate) fn resolve(&self, key: &Key, record: Bytes, ttl: Duration) -> Change {
        let row = self.row(Status { phase: Phase::Resolved, ..self.status }, Duration::ZERO);
        key.replace(Row { expires_in: ttl.max(key.expires_in()), ..row }, Some(record))
    }

    /// Lets the next retry resume `key`, even if it is held or parked, and starts its limits again.
    pub(crate) fn allow_retry(&self, key: &Key) -> Change {
        let parks_at = key.found.age.saturating_add(self.status.resume_within);
        let Status { attempts, retries, .. } = self.status;
        let retries = Retries { parks_for: None, uncounted: attempts, ..retries };
        let row = self.row(Status { parks_at, retries, ..suspended(self.status) }, Duration::ZERO);
        if key.found.row.owner == self.owner {
            return Change::Replace { owner: self.owner, when: Condition::Unfinished, row, record: None };
        }
        key.replace(row, None)
    }

    fn row(&self, status: Status, due_in: Duration) -> Row {
        let (fingerprint, owner, expires_in) = (self.fingerprint, self.owner, due_in.saturating_add(self.keep));
        Row { fingerprint, owner, status: status.encode(owner.as_bytes()), due_in, expires_in }
    }
}

fn until_last_attempt(status: &Status, age: Duration) -> Duration {
    status.parks_at.saturating_sub(age).saturating_sub(LAST_ATTEMPT_MARGIN.min(status.resume_within / 2))
}

fn suspended(status: Status) -> Status {
    Status { phase: Phase::Suspended, was_suspended: true, ..status }
}

#[cfg(test)]
mod tests;
