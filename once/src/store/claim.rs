//! What the engine asks of a store, and what it gets back.

use std::time::Duration;

use bytes::Bytes;

use super::{Entry, State};
use crate::{Fingerprint, RecordId};

/// What becomes of a key whose work crashed, panicked or was cancelled.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnInterrupt {
    /// A retry runs the work again.
    #[default]
    Retry,
    /// A retry gets "outcome unknown", until the TTL passes or [`Once::forget`](crate::Once::forget).
    Hold,
}

/// The token of one attempt. Only its holder can renew, complete or release a claim.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner([u8; 16]);

/// No random token starts like these: its seventh byte holds the UUID's version.
const SUSPENDED_MARK: &[u8] = b"suspend";
const OPERATOR_MARK: &[u8] = b"resolve";

impl Owner {
    /// A token that no other attempt has, in any process.
    pub fn random() -> Self {
        Self(uuid::Uuid::new_v4().into_bytes())
    }

    /// Wraps bytes that came from [`as_bytes`](Self::as_bytes).
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The token.
    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }

    /// The token that this owner leaves in an entry that it suspends.
    pub(crate) fn suspended(self) -> Self {
        self.marked(SUSPENDED_MARK)
    }

    /// The token with which an operator takes a key to settle it.
    pub(crate) fn operator() -> Self {
        Self::random().marked(OPERATOR_MARK)
    }

    pub(super) fn is_suspended(&self) -> bool {
        self.0.starts_with(SUSPENDED_MARK)
    }

    pub(super) fn is_operator(&self) -> bool {
        self.0.starts_with(OPERATOR_MARK)
    }

    fn marked(mut self, mark: &[u8]) -> Self {
        self.0[..mark.len()].copy_from_slice(mark);
        self
    }
}

/// One attempt's request for a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The record.
    pub id: RecordId,
    /// The input that the key stands for.
    pub fingerprint: Fingerprint,
    /// The attempt.
    pub owner: Owner,
    /// How long the owner counts as alive without a renewal.
    pub lease: Duration,
    /// How long a completed entry is kept.
    pub ttl: Duration,
    /// Whether this attempt may take the key over from a dead owner.
    pub on_interrupt: OnInterrupt,
    /// Whether this attempt may take over a suspended key.
    pub(crate) resumes: bool,
    /// Whether the key may have a journal. If not, a store need not look for one.
    pub(crate) has_journal: bool,
    /// Whether `complete` replaces a record that an operator gave. A store of the user's own never does.
    pub(crate) replaces_resolution: bool,
}

impl Claim {
    /// A claim with a new owner, under [`OnInterrupt::Retry`].
    pub fn new(id: RecordId, fingerprint: Fingerprint, lease: Duration, ttl: Duration) -> Self {
        Self::with_owner(Owner::random(), id, fingerprint, lease, ttl)
    }

    pub(crate) fn with_owner(
        owner: Owner,
        id: RecordId,
        fingerprint: Fingerprint,
        lease: Duration,
        ttl: Duration,
    ) -> Self {
        Self {
            id,
            fingerprint,
            owner,
            lease,
            ttl,
            on_interrupt: OnInterrupt::Retry,
            resumes: true,
            has_journal: false,
            replaces_resolution: false,
        }
    }

    /// How long a running entry is kept: past its lease, so a dead owner differs from an unseen key.
    pub fn retention(&self) -> Duration {
        self.lease.saturating_add(self.ttl)
    }

    /// This claim, with a lease that has already run out.
    pub(crate) fn lapsed(self) -> Self {
        Self { lease: Duration::ZERO, ..self }
    }

    /// This claim, for a key that is free and no other.
    pub(crate) fn without_takeover(self) -> Self {
        Self { on_interrupt: OnInterrupt::Hold, resumes: false, ..self }
    }

    pub(crate) fn with_journal(self) -> Self {
        Self { has_journal: true, ..self }
    }

    /// What a built-in store writes for this claim when it is suspended: a lapsed lease of a marked owner.
    pub(crate) fn suspended(self) -> Self {
        Self { owner: self.owner.suspended(), ..self.lapsed() }
    }

    /// The answer to this claim when the store already has `entry`.
    pub fn judge(&self, entry: Entry) -> ClaimOutcome {
        match entry.state {
            _ if entry.fingerprint != self.fingerprint => ClaimOutcome::Mismatch,
            State::Completed(record) => ClaimOutcome::Completed(record),
            State::Running(owner) | State::Interrupted(owner) if owner == self.owner => ClaimOutcome::Acquired,
            State::Running(_) => ClaimOutcome::InProgress,
            State::Interrupted(_) => match self.on_interrupt {
                OnInterrupt::Retry => ClaimOutcome::TakenOver,
                OnInterrupt::Hold => ClaimOutcome::Interrupted,
            },
            State::Suspended(_) if self.resumes => ClaimOutcome::Resumed,
            State::Suspended(_) => ClaimOutcome::Interrupted,
        }
    }
}

/// A store's answer to a [`Claim`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClaimOutcome {
    /// The key was free, or already this owner's.
    Acquired,
    /// The key is now this owner's, because the last owner's lease had lapsed.
    TakenOver,
    /// Another owner holds a live lease.
    InProgress,
    /// The entry has another fingerprint.
    Mismatch,
    /// The work is done, and this is its record.
    Completed(Bytes),
    /// The last owner's lease has lapsed, and the claim does not take over.
    Interrupted,
    /// The key is now this owner's, because the last owner suspended it.
    Resumed,
}

impl ClaimOutcome {
    pub(crate) fn is_won(&self) -> bool {
        *self == Self::Acquired || self.replaces_an_owner()
    }

    pub(crate) fn replaces_an_owner(&self) -> bool {
        matches!(self, Self::TakenOver | Self::Resumed)
    }
}
