//! A claim on a key, and each write that its owner makes.

use std::time::Duration;

use bytes::Bytes;

use super::stored::StoredKey;
use crate::engine::settings::{CallSettings, OnInterrupt};
use crate::error::Error;
use crate::format::Fingerprint;
use crate::format::status::{MAX_TIMEOUTS, NameTag, ParkReason, Phase, Retries, Status};
use crate::store::{Change, Condition, Owner, Row, State};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);
/// The last attempt at work with `recover` begins this long before its key is parked, so that it has time to undo.
const LAST_ATTEMPT_MARGIN: Duration = Duration::from_secs(600);

/// What a claim may do about the key that is in its way.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Replay(Bytes),
    TakeOver,
    /// The key has expired, so the claim frees it and starts again.
    Free,
    /// Recovery will finish the work, and this caller does not wait for it.
    Accepted,
}

/// The write that ends a claim.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum FinalWrite {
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
    /// It called a step past the limits of one key, as every later attempt would.
    StepLimit,
    /// It failed after a step was told to retry, or with a guarded call unfinished. The work itself is not at fault.
    Stopped,
    /// It failed after a step was refused because the instance is shutting down.
    Shutdown,
    Cancellation,
    /// It was cancelled by `detached_limit`.
    Timeout,
    Panic,
}

/// One owner's hold on a key, from the write that asks for it to the one that ends it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Claim {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) owner: Owner,
    pub(crate) status: Status,
    pub(crate) lease: Duration,
    /// How long the key is kept unfinished.
    pub(super) keep: Duration,
    pub(super) on_interrupt: OnInterrupt,
    pub(super) max_attempts: u32,
    pub(super) is_background: bool,
    /// How long from this attempt's start until recovery must begin the last one.
    pub(super) until_last_attempt: Duration,
    /// The least wait after a failure, from `retry_after`.
    pub(super) least_wait: Duration,
    /// Spreads the retries of keys that failed together.
    pub(super) jitter: u8,
}

impl Claim {
    /// A claim on a key that nobody has used.
    #[inline]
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
            least_wait: Duration::ZERO,
            jitter: 0,
        }
    }

    /// Makes it a claim for work with `recover`. Nobody is told when background work fails, so no failure frees its key.
    pub(crate) fn with_recovery(self, name: NameTag, is_background: bool, jitter: u8) -> Self {
        let retries = Retries { recovers_as: Some(name), ..self.status.retries };
        let status = Status { has_input: true, was_suspended: is_background, retries, ..self.status };
        Self { status, is_background, jitter, ..self }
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

    /// What a new claim may do about the key that is in its way.
    ///
    /// `is_same_call` is whether the key's fingerprint is one that the call accepts. `runs_here` is whether this instance
    /// is working on the key: that work is alive, even if its renewals are not getting through.
    pub(crate) fn judge(&self, key: &StoredKey, is_same_call: bool, runs_here: bool) -> Result<Verdict, Error> {
        match key.state() {
            None if !runs_here => Ok(Verdict::Free),
            _ if !is_same_call => Err(Error::Mismatch),
            Some(State::Completed(record)) => Ok(Verdict::Replay(record)),
            // Its caller waits for that attempt, and a failure would free the key, so nothing can be promised yet.
            _ if self.is_background && key.status.recovers() && key.is_in_a_callers_first_attempt() => {
                Err(Error::InProgress)
            }
            _ if self.is_background && key.recovered_in().is_some() => Ok(Verdict::Accepted),
            Some(State::Running(_)) if self.is_background && key.status.recovers() => Ok(Verdict::Accepted),
            Some(State::Running(_)) => Err(Error::InProgress),
            _ if runs_here => Err(Error::InProgress),
            Some(State::Cancelled(_)) => Err(Error::Cancelled),
            Some(State::Suspended(_)) => Ok(Verdict::TakeOver),
            Some(State::Interrupted(_)) if self.on_interrupt == OnInterrupt::Retry => Ok(Verdict::TakeOver),
            _ => Err(Error::OutcomeUnknown),
        }
    }

    #[inline]
    pub(crate) fn insert(&self, input: Bytes) -> Change {
        Change::Insert { row: self.first_row(), input }
    }

    #[inline]
    pub(crate) fn first_row(&self) -> Row {
        self.row(self.status, if self.status.is_queued() { Duration::ZERO } else { self.lease })
    }

    /// A first claim that begins no attempt. Its insert leaves the key for recovery.
    pub(crate) fn queued(self) -> Self {
        let retries = Retries { parks_for: None, ..self.status.retries };
        Self { status: Status { attempts: 0, retries, ..suspended(self.status) }, ..self }
    }

    /// Undoes a first claim whose work does not begin. Background work is queued instead of freed, because a duplicate
    /// request may have got a 202 meanwhile.
    pub(crate) fn not_begun(&self) -> FinalWrite {
        if self.is_background { FinalWrite::Leave(self.queued().status, Duration::ZERO) } else { FinalWrite::Release }
    }

    /// The next attempt at `key`, its write, and the write that puts the key back if the work does not begin.
    pub(crate) fn take_over(&self, key: &StoredKey) -> (Self, Change, FinalWrite) {
        let Status { ttl, resume_within, .. } = self.status;
        let attempts = key.status.attempts.saturating_add(1);
        let parks_at = key.parks_at();
        let mut status =
            Status { phase: Phase::Running, attempts, ttl, resume_within, parks_at, is_declined: false, ..key.status };
        let until_last_attempt = until_last_attempt(&status, key.found.age);
        if status.recovers() {
            let parks_for = until_last_attempt.is_zero().then_some(ParkReason::ResumeWithin);
            let saved_steps = key.saved_steps.unwrap_or_default();
            status.retries = Retries { parks_for, deaths: key.deaths(), saved_steps, ..status.retries };
        }
        if status.counted_attempts() >= self.max_attempts {
            status.retries.parks_for = Some(ParkReason::MaxAttempts);
        }
        // The key may have an older fingerprint of this call. It keeps that, since its steps' keys are derived from it.
        let claim = Self { fingerprint: key.found.row.fingerprint, status, until_last_attempt, ..*self };
        let phase = if key.status.phase == Phase::Suspended { Phase::Suspended } else { Phase::Interrupted };
        let retries = Retries { parks_for: None, ..key.status.retries };
        (claim, claim.acquire(key), FinalWrite::Leave(Status { phase, retries, ..key.status }, Duration::ZERO))
    }

    pub(crate) fn renew(&self) -> Change {
        Change::Renew { owner: self.owner, due_in: self.lease, expires_in: self.expiry_after(self.lease) }
    }

    pub(crate) fn append(&self, number: u32, entry: Bytes) -> Change {
        Change::Append { owner: self.owner, number, entry }
    }

    /// The final write of an attempt that has no record.
    ///
    /// The key is freed, unless that would let a step run again or with other input, or lose work that recovery must finish.
    pub(crate) fn after(&self, cause: Cause, has_effects: bool) -> FinalWrite {
        let Status { was_suspended, attempts, retries, .. } = self.status;
        let recovers = self.status.recovers();
        let interrupted = Status { phase: Phase::Interrupted, ..self.status };
        let parked =
            |reason| Status { retries: Retries { parks_for: Some(reason), ..retries }, ..suspended(self.status) };
        let status = match cause {
            Cause::Timeout => {
                let timeouts = MAX_TIMEOUTS.min(self.status.timeouts + u8::from(recovers));
                return Self { status: Status { timeouts, ..self.status }, ..*self }
                    .after(Cause::Cancellation, has_effects);
            }
            Cause::Shutdown => return FinalWrite::Leave(suspended(self.uncounted().status), Duration::ZERO),
            Cause::Stopped => {
                return match self.uncounted().after(Cause::Failure, has_effects) {
                    FinalWrite::Leave(status, _) if recovers => FinalWrite::Leave(status, self.delay_after_stop()),
                    write => write,
                };
            }
            Cause::UnsettledStep if recovers => parked(ParkReason::UnsettledStep),
            Cause::StepLimit => parked(ParkReason::StepLimit),
            Cause::Cancellation | Cause::Panic if self.on_interrupt == OnInterrupt::Hold => interrupted,
            Cause::Panic if recovers => interrupted,
            _ if has_effects || was_suspended => suspended(self.status),
            // Work with `recover` is freed only if its first attempt fails: its caller sees that, and nothing has happened.
            _ if recovers && (attempts > 1 || cause == Cause::Cancellation) => suspended(self.status),
            _ => return FinalWrite::Release,
        };
        let is_retried = recovers && status.retries.parks_for.is_none();
        FinalWrite::Leave(status, if is_retried { self.retry_delay() } else { Duration::ZERO })
    }

    /// The same claim, as an attempt that neither counts towards `max_attempts` nor is the last.
    fn uncounted(&self) -> Self {
        let uncounted = self.status.retries.uncounted.saturating_add(1);
        let retries = Retries { parks_for: None, uncounted, ..self.status.retries };
        Self { status: Status { retries, ..self.status }, ..*self }
    }

    /// Makes the next attempt wait at least this long, unless the last attempt would then come too late.
    /// `elapsed` is how long this attempt has run.
    pub(crate) fn waiting(self, wait: Duration, elapsed: Duration) -> Self {
        Self { least_wait: wait.min(self.until_last_attempt.saturating_sub(elapsed)), ..self }
    }

    /// The wait after a failure. The last attempt must still come in time.
    pub(super) fn retry_delay(&self) -> Duration {
        self.back_off(self.status.counted_attempts()).min(self.until_last_attempt)
    }

    /// It grows although the attempts do not count, and also once the time of the last attempt has come.
    fn delay_after_stop(&self) -> Duration {
        let delay = self.back_off(self.status.attempts);
        if self.until_last_attempt.is_zero() { delay } else { delay.min(self.until_last_attempt) }
    }

    /// It doubles with each attempt, and jitter takes up to a quarter off. Jitter never shortens `least_wait`.
    fn back_off(&self, attempts: u32) -> Duration {
        let delay = FIRST_RETRY.saturating_mul(2u32.saturating_pow(attempts.saturating_sub(1))).min(SLOWEST_RETRY);
        (delay - delay * self.jitter.into() / 1024).max(self.least_wait)
    }

    pub(crate) fn end(&self, end: &FinalWrite) -> Change {
        let (row, record) = match end {
            FinalWrite::Release => return Change::Delete { owner: self.owner, when: Condition::Unfinished },
            FinalWrite::Complete(record) => (self.completed_row(), Some(record.clone())),
            FinalWrite::Leave(status, _) if status.says_stopped() => (self.stopped_row(*status), None),
            FinalWrite::Leave(status, due_in) => (self.row(*status, *due_in), None),
        };
        Change::Replace { owner: self.owner, when: Condition::Unfinished, row, record }
    }

    /// A parked or cancelled key is not due before it expires, so that no search for due keys has to pass it.
    fn stopped_row(&self, status: Status) -> Row {
        Row { due_in: self.keep, ..self.row(status, Duration::ZERO) }
    }

    /// The claim that this one becomes when its key is [cancelled](StoredKey::cancel).
    pub(crate) fn cancelled(self) -> Self {
        Self { owner: self.owner.after_cancel(), status: self.status.cancelled(), ..self }
    }

    /// What stands in for `write` if the key is cancelled. A record is still stored, since the work has run.
    pub(crate) fn unless_cancelled(&self, write: FinalWrite) -> FinalWrite {
        match write {
            FinalWrite::Release if self.status.retries.is_cancelled => {
                FinalWrite::Leave(suspended(self.status), Duration::ZERO)
            }
            FinalWrite::Leave(status, _) if self.status.retries.is_cancelled => {
                FinalWrite::Leave(status.cancelled(), Duration::ZERO)
            }
            write => write,
        }
    }

    pub(crate) fn completed_row(&self) -> Row {
        let Self { fingerprint, owner, .. } = *self;
        Row { fingerprint, owner, status: Bytes::new(), due_in: Duration::ZERO, expires_in: self.status.ttl }
    }

    /// An operator's claim on `key`, which is no attempt. Whatever follows, the key expires no sooner than it would have.
    pub(crate) fn of_operator(key: &StoredKey, owner: Owner, settings: &CallSettings) -> Self {
        let first = Self::first(key.found.row.fingerprint, owner, settings);
        let status = Status { phase: Phase::Running, is_declined: false, ..key.status };
        let left = key.expires_in();
        Self { status, keep: first.keep.max(left), ..first }
    }

    /// Makes `key` this claim's. The owner is a fencing token, so the last owner can then write nothing more.
    pub(crate) fn acquire(&self, key: &StoredKey) -> Change {
        key.replace(self.row(self.status, self.lease), None)
    }

    /// Completes `key` with an operator's record, or replaces the one that an operator gave it.
    pub(crate) fn resolve(&self, key: &StoredKey, record: Bytes, ttl: Duration) -> Change {
        let row = self.row(Status { phase: Phase::Resolved, ..self.status }, Duration::ZERO);
        key.replace(Row { expires_in: ttl.max(key.expires_in()), ..row }, Some(record))
    }

    /// Lets the next retry resume `key`, even if it is held, parked or cancelled, and starts its limits again.
    pub(crate) fn allow_retry(&self, key: &StoredKey) -> Change {
        key.replace(self.row_for_retry(key), None)
    }

    /// The same for a key that another claim of this operator holds. The owner changes once more, which fences off a
    /// late write by an instance that found that claim lapsed and parked the key. A cancelled key stays cancelled.
    pub(crate) fn allow_retry_of_held(&self, key: &StoredKey) -> Change {
        let owner = key.found.row.owner;
        let is_cancelled = self.status.retries.is_cancelled;
        let row = if is_cancelled { self.stopped_row(suspended(self.status)) } else { self.row_for_retry(key) };
        Change::Replace { owner, when: Condition::Unfinished, row, record: None }
    }

    fn row_for_retry(&self, key: &StoredKey) -> Row {
        let parks_at = key.found.age.saturating_add(self.status.resume_within);
        let Status { attempts, retries, .. } = self.status;
        let retries = Retries { parks_for: None, is_cancelled: false, uncounted: attempts, ..retries };
        self.row(Status { parks_at, retries, ..suspended(self.status) }, Duration::ZERO)
    }

    /// How long a key is kept that is left to be due after this long.
    #[inline]
    pub(crate) fn expiry_after(&self, due_in: Duration) -> Duration {
        due_in.saturating_add(self.keep)
    }

    #[inline]
    fn row(&self, status: Status, due_in: Duration) -> Row {
        let Self { fingerprint, owner, .. } = *self;
        let expires_in = self.expiry_after(due_in);
        Row { fingerprint, owner, status: status.encode(owner.as_bytes()), due_in, expires_in }
    }
}

fn until_last_attempt(status: &Status, age: Duration) -> Duration {
    status.parks_at.saturating_sub(age).saturating_sub(LAST_ATTEMPT_MARGIN.min(status.resume_within / 2))
}

pub(super) fn suspended(status: Status) -> Status {
    Status { phase: Phase::Suspended, was_suspended: true, ..status }
}
