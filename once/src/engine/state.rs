//! Which [`State`] a key is in, and every transition, as pure functions: no I/O, clock or await.
//!
//! A transition is a conditional [`Change`], which a store applies. `docs/guarantees.md` draws them.

use std::time::Duration;

use bytes::Bytes;

use super::settings::{CallSettings, OnInterrupt};
use crate::error::Error;
use crate::format::Fingerprint;
use crate::format::status::{Phase, Status};
use crate::store::{Change, Condition, Entry, Found, Owner, Row, State};

/// A stored key, with its status decoded.
#[derive(Debug, Clone)]
pub(crate) struct Key {
    pub(crate) found: Found,
    pub(crate) status: Status,
    /// It matters only once the key [is left](Self::is_left), so nobody reads the journal before that.
    pub(crate) has_journal: bool,
}

impl Key {
    /// Whether it is unfinished, and nobody is working on it.
    pub(crate) fn is_left(&self) -> bool {
        self.found.record.is_none() && (self.status.phase != Phase::Running || self.found.is_due())
    }

    /// Whether work may be half done, so that the key must outlast its TTL.
    fn is_kept(&self) -> bool {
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
            None if self.resumable_for() == Some(Duration::ZERO) => State::Parked(owner),
            None if self.status.phase == Phase::Suspended => State::Suspended(owner),
            None => State::Interrupted(owner),
        })
    }

    pub(crate) fn entry(&self) -> Option<Entry> {
        let is_endless = self.found.row.expires_in == Duration::MAX;
        let expires_in = (!is_endless).then(|| self.expires_in());
        Some(Entry { fingerprint: self.found.row.fingerprint, state: self.state()?, expires_in })
    }

    /// How long it may still be resumed. Only a key that is kept has a limit.
    pub(crate) fn resumable_for(&self) -> Option<Duration> {
        self.is_kept().then(|| self.status.parks_at.saturating_sub(self.found.age))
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
}

/// The write that ends a claim.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum End {
    Complete(Bytes),
    /// Frees the key. The store refuses that if it has a journal.
    Release,
    /// Leaves the key unfinished, with this status.
    Leave(Status),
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
}

impl Claim {
    /// A claim on a key that nobody has used.
    pub(crate) fn first(fingerprint: Fingerprint, owner: Owner, settings: &CallSettings) -> Self {
        let CallSettings { ttl, lease, on_interrupt, resume_within, keep_unfinished, .. } = *settings;
        let status = Status {
            phase: Phase::Running,
            // An operator may have to settle held work, and must be told what it was.
            has_input: on_interrupt == OnInterrupt::Hold,
            was_suspended: false,
            attempts: 1,
            ttl,
            resume_within,
            parks_at: resume_within,
        };
        Self { fingerprint, owner, status, lease, keep: keep_unfinished.max(ttl), on_interrupt }
    }

    /// `runs_here` is whether this instance is working on the key. That work is alive, even if its renewals
    /// are not getting through.
    pub(crate) fn judge(&self, key: &Key, runs_here: bool) -> Result<Verdict, Error> {
        match key.state() {
            None if !runs_here => Ok(Verdict::Free),
            _ if key.found.row.fingerprint != self.fingerprint => Err(Error::Mismatch),
            Some(State::Completed(record)) => Ok(Verdict::Replay(record)),
            _ if key.found.row.owner == self.owner => Ok(Verdict::Own),
            Some(State::Running(_)) => Err(Error::InProgress),
            _ if runs_here => Err(Error::InProgress),
            Some(State::Suspended(_)) => Ok(Verdict::TakeOver),
            Some(State::Interrupted(_)) if self.on_interrupt == OnInterrupt::Retry => Ok(Verdict::TakeOver),
            _ => Err(Error::OutcomeUnknown),
        }
    }

    pub(crate) fn insert(&self, input: Bytes) -> Change {
        Change::Insert { row: self.row(self.status, self.lease), input }
    }

    /// The next attempt at `key`, its write, and the end that puts the key back if the work does not begin.
    pub(crate) fn take_over(&self, key: &Key) -> (Self, Change, End) {
        let Status { ttl, resume_within, .. } = self.status;
        let attempts = key.status.attempts.saturating_add(1);
        let claim =
            Self { status: Status { phase: Phase::Running, attempts, ttl, resume_within, ..key.status }, ..*self };
        let phase = if key.status.phase == Phase::Suspended { Phase::Suspended } else { Phase::Interrupted };
        (claim, claim.acquire(key), End::Leave(Status { phase, ..key.status }))
    }

    pub(crate) fn renew(&self) -> Change {
        Change::Renew { owner: self.owner, due_in: self.lease, expires_in: self.lease.saturating_add(self.keep) }
    }

    pub(crate) fn append(&self, number: u32, entry: Bytes) -> Change {
        Change::Append { owner: self.owner, number, entry }
    }

    /// After a failure the key is freed, unless that would let a step run again, or with other input.
    pub(crate) fn after_failure(&self, has_steps: bool) -> End {
        if has_steps || self.status.was_suspended { End::Leave(suspended(self.status)) } else { End::Release }
    }

    pub(crate) fn after_interruption(&self, has_steps: bool) -> End {
        match self.on_interrupt {
            OnInterrupt::Retry => self.after_failure(has_steps),
            OnInterrupt::Hold => End::Leave(Status { phase: Phase::Interrupted, ..self.status }),
        }
    }

    pub(crate) fn end(&self, end: &End) -> Change {
        let (row, record) = match end {
            End::Release => return Change::Delete { owner: self.owner, when: Condition::Unfinished },
            End::Complete(record) => (self.completed_row(), Some(record.clone())),
            End::Leave(status) => (self.row(*status, Duration::ZERO), None),
        };
        Change::Replace { owner: self.owner, when: Condition::Unfinished, row, record }
    }

    pub(crate) fn after_refusal(&self, end: &End, found: Option<&Found>) -> Sequel {
        let is_own = found.is_some_and(|found| found.row.owner == self.owner);
        match end {
            End::Release if is_own => Sequel::Instead(End::Leave(suspended(self.status))),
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
        let (status, left) = (Status { phase: Phase::Running, ..key.status }, key.expires_in());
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

    /// Lets the next retry resume `key`, even if it is held or parked, and starts its `resume_within` again.
    pub(crate) fn allow_retry(&self, key: &Key) -> Change {
        let parks_at = key.found.age.saturating_add(self.status.resume_within);
        let row = self.row(Status { parks_at, ..suspended(self.status) }, Duration::ZERO);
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

fn suspended(status: Status) -> Status {
    Status { phase: Phase::Suspended, was_suspended: true, ..status }
}

#[cfg(test)]
mod tests;
