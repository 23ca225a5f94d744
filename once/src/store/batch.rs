//! Several calls of one kind, made together.

// Only the SQL stores take batches.
#![allow(dead_code)]

use bytes::Bytes;

use super::{Claim, ClaimOutcome};

/// Calls of one kind that a built-in store can make together. A wrapper passes it on.
#[derive(Debug)]
pub struct Batch {
    pub(crate) kind: CallKind,
    pub(crate) calls: Vec<Call>,
}

/// In order of priority: a late renewal can cost a lease, and a late claim only a 503.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(unreachable_pub, reason = "the SQL stores' sealed traits name it")]
pub enum CallKind {
    Renew,
    Complete,
    Append,
    Release,
    Claim,
}

impl CallKind {
    pub(crate) const ALL: [Self; 5] = [Self::Renew, Self::Complete, Self::Append, Self::Release, Self::Claim];
}

pub(crate) struct Call {
    pub(crate) claim: Claim,
    /// A completion's record or a journal's entry, and otherwise empty.
    pub(crate) record: Bytes,
    /// The number of a journal's entry.
    pub(crate) number: u32,
    /// A store answers only the common cases. A call that it leaves is then made alone.
    pub(crate) answer: Option<Answer>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Answer {
    Claimed(ClaimOutcome),
    /// The write has taken effect.
    Done,
}

impl Call {
    pub(crate) fn new(claim: Claim, record: &[u8]) -> Self {
        Self { claim, record: Bytes::copy_from_slice(record), number: 0, answer: None }
    }
}

// A wrapper may log a batch, so the record stays out.
impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.claim.id.fmt(f)
    }
}
