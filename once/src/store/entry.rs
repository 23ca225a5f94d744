//! A key as an operator sees it. The engine works it out from what a store has found.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use super::Owner;
use crate::format::Fingerprint;

/// How far a key's work has come.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Its owner's lease is live.
    Running(Owner),
    /// Its owner died, or its work panicked or was cancelled under `"hold"`.
    Interrupted(Owner),
    /// It is done, with this record.
    Completed(Bytes),
    /// Its owner failed after a step began. The next retry resumes it.
    Suspended(Owner),
    /// It began too long ago to be resumed safely. Nothing runs until an operator acts.
    Parked(Owner),
    /// It was [cancelled](crate::Once::cancel), and its last attempt has ended. Nothing runs unless an operator says so.
    Cancelled(Owner),
}

// Operators log this, so it leaves the stored result out.
impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running(_) => f.write_str("Running"),
            Self::Interrupted(_) => f.write_str("Interrupted"),
            Self::Suspended(_) => f.write_str("Suspended"),
            Self::Parked(_) => f.write_str("Parked"),
            Self::Cancelled(_) => f.write_str("Cancelled"),
            Self::Completed(record) => write!(f, "Completed({} bytes)", record.len()),
        }
    }
}

/// A key, without its journal. Returned by [`Once::inspect`](crate::Once::inspect).
///
/// Two are equal if their fingerprints and states are.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Entry {
    /// The input that the key was first used with.
    pub fingerprint: Fingerprint,
    /// How far its work has come.
    pub state: State,
    /// How long it is kept from now, unless that is for as long as its work runs. Renewals put it off.
    pub expires_in: Option<Duration>,
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint && self.state == other.state
    }
}

impl Eq for Entry {}
