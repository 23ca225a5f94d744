//! The conditional writes that a store applies, and its answers.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use super::row::{Found, Owner, Row};
use crate::error::StoreError;
use crate::format::RecordId;

/// One change to one key. The store checks its condition and applies it in one atomic step.
#[derive(Clone)]
pub struct Write {
    /// The key.
    pub id: RecordId,
    /// What to do.
    pub change: Change,
    /// False if the engine knows that the key has no journal, which spares a built-in store from touching one.
    #[cfg_attr(not(any(feature = "redis", feature = "postgres")), allow(dead_code))]
    pub(crate) may_have_journal: bool,
}

/// What a [`Write`] does. Each that names an `owner` applies only to an unfinished key of that owner, unless its
/// [`Condition`] says otherwise.
#[derive(Clone)]
#[allow(missing_docs, missing_debug_implementations, reason = "each variant explains its fields; `Write` prints it")]
pub enum Change {
    /// Makes an unfinished key, with an empty journal, if there is none.
    Insert { row: Row, input: Bytes },
    /// Sets the row and the record. The key keeps its age. It keeps its input and journal too, unless it gets a record.
    Replace { owner: Owner, when: Condition, row: Row, record: Option<Bytes> },
    /// Sets the row's two times.
    Renew { owner: Owner, due_in: Duration, expires_in: Duration },
    /// Adds an entry to the journal, unless its number has other bytes. Numbers may come in any order.
    Append { owner: Owner, number: u32, entry: Bytes },
    /// Deletes the key if its journal is empty.
    Delete { owner: Owner, when: Condition },
    /// Deletes the key whatever it holds, even if it cannot be read.
    Remove,
}

impl Change {
    /// The owner that the key must have, or that an insert gives it.
    #[inline]
    pub(crate) fn owner(&self) -> Option<Owner> {
        match self {
            Self::Insert { row, .. } => Some(row.owner),
            Self::Replace { owner, .. }
            | Self::Renew { owner, .. }
            | Self::Append { owner, .. }
            | Self::Delete { owner, .. } => Some(*owner),
            Self::Remove => None,
        }
    }
}

/// What a [`Change::Replace`] or a [`Change::Delete`] requires of its key, beside the owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    /// It has no record.
    Unfinished = 0,
    /// It has no record, and [is due](Found::is_due).
    Due = 1,
    /// It has a record.
    Finished = 2,
}

/// A store's answer to one [`Write`].
#[derive(Debug)]
pub enum Written {
    /// The change is made.
    Applied,
    /// Its condition does not hold for this key, or for an absent one. The times of a key with a record are not used.
    Refused(Option<Found>),
    /// Nothing was done, because that would have held up other keys, as a locked row does. The engine sends it again.
    Busy,
    /// This write failed, and the others in its slice need not have.
    Failed(StoreError),
}

impl Write {
    /// A write of `change` to the key `id`.
    pub fn new(id: RecordId, change: Change) -> Self {
        Self { id, change, may_have_journal: true }
    }

    /// Whether the condition holds for a key that has this journal. An expired key is `None`.
    pub fn applies_to(&self, found: Option<&Found>, journal: &[(u32, Bytes)]) -> bool {
        let Some(found) = found else { return matches!(self.change, Change::Insert { .. }) };
        let holds = |owner: &Owner, when| {
            let (is_finished, needs_record) = (found.record.is_some(), when == Condition::Finished);
            found.row.owner == *owner && is_finished == needs_record && (when != Condition::Due || found.is_due())
        };
        match &self.change {
            Change::Insert { .. } => false,
            Change::Replace { owner, when, .. } => holds(owner, *when),
            Change::Renew { owner, .. } => holds(owner, Condition::Unfinished),
            Change::Append { owner, number, entry } => {
                holds(owner, Condition::Unfinished)
                    && journal.iter().all(|(taken, bytes)| taken != number || bytes == entry)
            }
            Change::Delete { owner, when } => holds(owner, *when) && journal.is_empty(),
            Change::Remove => true,
        }
    }

    /// What it is for, in logs and metrics: `claim`, `take_over`, `renew`, `append`, `complete`, `suspend`, `release`,
    /// `remove`, or `failure` for the row that holds a key's latest failure.
    pub fn name(&self) -> &'static str {
        if self.change.owner() == Some(Owner::OF_FAILURES) {
            return "failure";
        }
        ["renew", "complete", "append", "release", "suspend", "take_over", "claim", "remove"][self.kind() as usize]
    }

    pub(crate) fn kind(&self) -> WriteKind {
        match &self.change {
            Change::Insert { .. } => WriteKind::Claim,
            Change::Replace { record: Some(_), .. } => WriteKind::Complete,
            Change::Replace { owner, row, .. } if *owner == row.owner => WriteKind::Suspend,
            Change::Replace { .. } => WriteKind::Takeover,
            Change::Renew { .. } => WriteKind::Renew,
            Change::Append { .. } => WriteKind::Append,
            Change::Delete { .. } => WriteKind::Release,
            Change::Remove => WriteKind::Remove,
        }
    }

    /// The input, record or entry that it carries.
    pub(crate) fn payload(&self) -> &[u8] {
        match &self.change {
            Change::Insert { input: bytes, .. }
            | Change::Replace { record: Some(bytes), .. }
            | Change::Append { entry: bytes, .. } => bytes,
            _ => &[],
        }
    }
}

// A wrapper may log a write, so its payload stays out.
impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name(), self.id)
    }
}

/// In order of priority: a late renewal can cost a lease, and a late claim only a 503.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(unreachable_pub, reason = "the SQL stores' sealed traits name it")]
pub enum WriteKind {
    Renew,
    Complete,
    Append,
    Release,
    Suspend,
    Takeover,
    Claim,
    Remove,
}

impl WriteKind {
    pub(crate) const COUNT: usize = Self::Remove as usize + 1;
    /// Those that traffic and recovery have many of.
    pub(crate) const COMMON: [Self; 6] =
        [Self::Renew, Self::Complete, Self::Append, Self::Release, Self::Takeover, Self::Claim];
}
