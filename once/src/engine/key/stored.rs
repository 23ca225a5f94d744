//! A stored key: which state it is in, and the writes that need no claim on it.

use std::time::Duration;

use bytes::Bytes;

use crate::format::status::{ParkReason, Phase, Retries, Status};
use crate::store::{Change, Condition, Entry, Found, Row, State};

/// After this many attempts in a row that die and save no step, the input may be what kills them.
const MAX_DEATHS: u8 = 10;

/// A stored key, with its status decoded.
#[derive(Debug, Clone)]
pub(crate) struct StoredKey {
    pub(crate) found: Found,
    pub(crate) status: Status,
    /// False until the journal has been read. It matters only for a key that [is abandoned](Self::is_abandoned).
    pub(crate) has_journal: bool,
    /// `None` until the journal has been read.
    pub(crate) saved_steps: Option<u16>,
}

impl StoredKey {
    /// Whether it is unfinished, and nobody is working on it.
    pub(crate) fn is_abandoned(&self) -> bool {
        let has_lease = self.status.phase == Phase::Running || self.is_renewed_since_parking();
        self.found.record.is_none() && (!has_lease || self.found.is_due())
    }

    /// An owner that was only slow may renew a key that was [parked](Self::park) meanwhile, and is then at work on it.
    /// A parked key is due when it expires, and a renewed one at least a TTL sooner.
    fn is_renewed_since_parking(&self) -> bool {
        let Row { due_in, expires_in, .. } = self.found.row;
        self.status.says_stopped() && expires_in.saturating_sub(due_in) > self.status.ttl / 2
    }

    /// Whether work may be half done, so that the key must outlast its TTL.
    pub(crate) fn is_kept(&self) -> bool {
        self.has_journal || self.status.has_input || self.status.was_suspended
    }

    pub(super) fn is_in_a_callers_first_attempt(&self) -> bool {
        self.status.phase == Phase::Running && self.status.attempts == 1 && !self.status.was_suspended
    }

    pub(crate) fn may_have_failure(&self) -> bool {
        self.found.record.is_none() && self.status.recovers() && !self.status.is_queued()
    }

    pub(crate) fn is_resolved(&self) -> bool {
        self.found.record.is_some() && self.status.phase == Phase::Resolved
    }

    /// The store holds every unfinished key for `keep_unfinished`, since it may gain a journal at any moment.
    /// A key that [is not kept](Self::is_kept) counts as expired a TTL after its lease ends.
    pub(super) fn expires_in(&self) -> Duration {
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
            None if !self.is_abandoned() => State::Running(owner),
            None if self.expires_in().is_zero() => return None,
            None if self.status.retries.is_cancelled => State::Cancelled(owner),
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

    /// `resume_within` starts with the first attempt, so time in the queue does not count. But a queued key that no
    /// build takes must not expire unreported, so it is parked halfway to that.
    pub(super) fn parks_at(&self) -> Duration {
        let Status { resume_within, parks_at, .. } = self.status;
        match self.status.is_queued() {
            true if self.status.is_declined && self.found.age >= self.found.expires_in() => self.found.age,
            true => self.found.age.saturating_add(resume_within),
            false => parks_at,
        }
    }

    /// Why an abandoned key has no further attempt. Only a key that [is kept](Self::is_kept) has limits.
    pub(crate) fn park_reason(&self) -> Option<ParkReason> {
        let keeps_dying = (self.deaths() >= MAX_DEATHS).then_some(ParkReason::KeepsDying);
        let is_too_old = self.resumable_for().is_zero().then_some(ParkReason::ResumeWithin);
        self.status
            .retries
            .parks_for
            .or(keeps_dying)
            .or(is_too_old)
            .filter(|_| self.is_kept() && !self.status.retries.is_cancelled)
    }

    /// How many of the latest attempts at an abandoned key died in a row, without saving a step.
    pub(crate) fn deaths(&self) -> u8 {
        let Retries { deaths, saved_steps, .. } = self.status.retries;
        let has_died = self.status.recovers() && self.status.phase != Phase::Suspended;
        if has_died && self.saved_steps == Some(saved_steps) { deaths.saturating_add(1) } else { 0 }
    }

    /// How long until recovery takes the key, if it will. For running work, that is the end of its lease.
    pub(crate) fn recovered_in(&self) -> Option<Duration> {
        let may_run = matches!(self.state()?, State::Running(_) | State::Interrupted(_) | State::Suspended(_));
        (may_run && self.status.recovers() && !self.status.retries.is_cancelled)
            .then(|| self.found.row.due_in.saturating_sub(self.found.elapsed))
    }

    /// How long it has been due. A job in the outbox has a due time from before it was saved.
    pub(crate) fn overdue_by(&self) -> Duration {
        let overdue_by = self.found.elapsed.saturating_sub(self.found.row.due_in);
        if self.status.is_queued() { overdue_by.min(self.found.age) } else { overdue_by }
    }

    /// Changes only the due time of a queued key. Whoever takes or cancels the key changes its owner, which stops this.
    #[cfg(feature = "recovery")]
    pub(crate) fn make_due_now(&self) -> Change {
        Change::Renew { owner: self.found.row.owner, due_in: Duration::ZERO, expires_in: self.found.expires_in() }
    }

    /// Whether the key's journal must be read to know if it is parked. A listing has no journals.
    pub(crate) fn may_be_parked_by_its_journal(&self) -> bool {
        let is_of_an_earlier_release = self.found.row.status.is_empty();
        let is_old = self.resumable_for().is_zero() || is_of_an_earlier_release;
        let Retries { parks_for, deaths, .. } = self.status.retries;
        self.is_abandoned() && self.park_reason().is_none() && (is_old || parks_for.is_some() || deaths > 0)
    }

    /// Writes down that the key is parked or cancelled, if it is and is still due, as after a death in its last attempt.
    pub(crate) fn park(&self) -> Option<Change> {
        let is_parked = self.found.is_due() && matches!(self.state()?, State::Parked(_) | State::Cancelled(_));
        let phase = if self.status.phase == Phase::Running { Phase::Interrupted } else { self.status.phase };
        let retries = Retries { parks_for: self.park_reason(), ..self.status.retries };
        is_parked.then(|| self.annotate(Status { phase, retries, ..self.status }, self.expires_in()))
    }

    /// Lets no further step of the key start. `None` if it is cancelled already.
    ///
    /// The new owner follows from the old, so that an attempt can go on as that owner: to save the step that it is
    /// running, or to complete. Until that attempt has ended, the key stays running, for at least `lease`.
    pub(crate) fn cancel(&self, lease: Duration) -> Option<Change> {
        let Row { fingerprint, owner: old_owner, due_in, .. } = self.found.row;
        let owner = old_owner.after_cancel();
        let mut status = self.status.cancelled();
        let expires_in = self.found.expires_in();
        let due_in = if self.is_abandoned() {
            status.phase = if status.phase == Phase::Running { Phase::Interrupted } else { status.phase };
            expires_in
        } else {
            status.phase = Phase::Running;
            due_in.saturating_sub(self.found.elapsed).max(lease)
        };
        let row = Row { fingerprint, owner, status: status.encode(owner.as_bytes()), due_in, expires_in };
        let when = if self.is_abandoned() { self.unchanged() } else { Condition::Unfinished };
        (!self.status.retries.is_cancelled).then_some(Change::Replace { owner: old_owner, when, row, record: None })
    }

    /// Writes down that an instance cannot run the key, unless that is noted already. The key stays due for other instances.
    #[cfg(any(feature = "recovery", test))]
    pub(crate) fn decline(&self) -> Option<Change> {
        let is_due = self.recovered_in() == Some(Duration::ZERO);
        (is_due && !self.status.is_declined)
            .then(|| self.annotate(Status { is_declined: true, ..self.status }, Duration::ZERO))
    }

    /// Changes the status and keeps the owner, who may only be slow and can then still complete the key.
    fn annotate(&self, status: Status, due_in: Duration) -> Change {
        let Row { fingerprint, owner, .. } = self.found.row;
        let row =
            Row { fingerprint, owner, status: status.encode(owner.as_bytes()), due_in, expires_in: self.expires_in() };
        Change::Replace { owner, when: Condition::Due, row, record: None }
    }

    /// The condition under which a write applies only to the key as it was read. A lapsed lease can still be renewed,
    /// so a write to a running key must check that it is due.
    pub(super) fn unchanged(&self) -> Condition {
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

    pub(super) fn replace(&self, row: Row, record: Option<Bytes>) -> Change {
        Change::Replace { owner: self.found.row.owner, when: self.unchanged(), row, record }
    }
}
