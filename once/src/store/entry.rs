//! What a store holds for a key.

use std::time::Duration;

use bytes::Bytes;

use super::Owner;
use crate::Fingerprint;

/// What a store holds for one id. Two are equal if their fingerprints and states are.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Entry {
    /// The input that the key was first used with.
    pub fingerprint: Fingerprint,
    /// How far its work has come.
    pub state: State,
    /// How long it is kept from now, if the store says. A running key's renewals put that off.
    pub expires_in: Option<Duration>,
    /// Whether an operator has taken the key to settle it.
    pub(crate) is_resolved: bool,
}

impl Entry {
    /// An entry as a store has read it.
    pub fn new(fingerprint: Fingerprint, state: State) -> Self {
        Self { fingerprint, state, expires_in: None, is_resolved: false }
    }

    /// This entry, with the time that it has left.
    #[must_use]
    pub fn expiring_in(self, expires_in: Duration) -> Self {
        Self { expires_in: Some(expires_in), ..self }
    }

    pub(super) fn written_by(self, owner: Owner) -> Self {
        Self { is_resolved: owner.is_operator(), ..self }
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint && self.state == other.state
    }
}

impl Eq for Entry {}

/// How far an [`Entry`]'s work has come.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Its owner's lease is live.
    Running(Owner),
    /// Its owner's lease has lapsed.
    Interrupted(Owner),
    /// It is done, with this record.
    Completed(Bytes),
    /// Its owner failed after a step began. The next retry resumes it.
    Suspended(Owner),
}

impl State {
    pub(crate) fn unfinished(owner: Owner, leased: bool) -> Self {
        match leased {
            _ if owner.is_suspended() => Self::Suspended(owner),
            true => Self::Running(owner),
            false => Self::Interrupted(owner),
        }
    }
}

// Operators log this, so it leaves the stored result out.
impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Running(_) => f.write_str("Running"),
            Self::Interrupted(_) => f.write_str("Interrupted"),
            Self::Suspended(_) => f.write_str("Suspended"),
            Self::Completed(record) => write!(f, "Completed({} bytes)", record.len()),
        }
    }
}
