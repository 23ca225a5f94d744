//! The right to run the work, whether a lease or a transaction backs it.

use std::sync::Arc;

use bytes::Bytes;

use super::key::Claim;
use super::{Attempt, CallSettings, Engine};
use crate::error::Error;
use crate::format::journal::Header;
use crate::format::{AfterMismatch, Fingerprint, Fingerprints, RecordId};
use crate::observe::Outcome;
use crate::store::Found;

/// What a call asks the engine for.
#[derive(Debug)]
pub struct ClaimRequest {
    pub(crate) id: RecordId,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) settings: CallSettings,
    pub(super) name: WorkName,
    /// How this same call may have been stored under earlier rules.
    pub(super) older_id: Option<Box<RecordId>>,
    pub(super) after_mismatch: AfterMismatch,
    /// The key's fingerprint, once it is known to be an older one of this call. It tells fewer callers apart, so no
    /// new key gets it.
    pub(super) older_fingerprint: Option<Fingerprint>,
    /// Whether the call is part of work that is running already, which a shutdown lets finish.
    pub(crate) is_under_way: bool,
    pub(crate) recovery: Option<Box<RecoveryRequest>>,
}

/// What a call with `recover` adds to its claim.
pub(crate) struct RecoveryRequest {
    pub(crate) header: Header,
    pub(crate) arguments: Bytes,
    pub(crate) start: Start,
    pub(crate) would_drop: WouldDrop,
}

/// Leaves out the arguments, which are users' data.
impl std::fmt::Debug for RecoveryRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RecoveryRequest")
            .field("header", &self.header)
            .field("start", &self.start)
            .finish_non_exhaustive()
    }
}

/// Given a key's saved arguments and the call's own, whether the call would run without a part of the saved ones.
type WouldDrop = Box<dyn Fn(&Bytes, &Bytes) -> bool + Send + Sync>;

/// When the first attempt at work with `recover` begins.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(not(all(feature = "recovery", feature = "axum")), allow(dead_code))]
pub(crate) enum Start {
    /// Now, and its caller waits for the result.
    Foreground,
    /// Now, and its caller is only told that it was accepted.
    Background,
    /// When any instance's recovery has a free slot.
    Queued,
}

/// What a journal calls the work. It becomes text only if a journal is written.
#[derive(Debug, Clone)]
pub(crate) enum WorkName {
    Function(&'static str),
    Operation(Arc<str>),
    /// Never the path itself, which may hold a user's data.
    #[cfg(feature = "axum")]
    Route(axum::http::Method, Option<axum::extract::MatchedPath>),
}

impl WorkName {
    pub(super) fn first_header(&self) -> Header {
        match self {
            Self::Function(name) => Header::first(false, (*name).to_owned()),
            Self::Operation(name) => Header::first(false, (**name).to_owned()),
            #[cfg(feature = "axum")]
            Self::Route(method, pattern) => {
                Header::first(true, format!("{method} {}", pattern.as_ref().map_or("*", |pattern| pattern.as_str())))
            }
        }
    }
}

impl ClaimRequest {
    pub(super) fn would_drop_part_of(&self, saved_input: &Bytes) -> bool {
        self.recovery.as_ref().is_some_and(|recovery| (recovery.would_drop)(saved_input, &recovery.arguments))
    }

    pub(crate) fn new(
        id: RecordId,
        older_id: Option<RecordId>,
        fingerprints: Fingerprints,
        settings: CallSettings,
        name: WorkName,
    ) -> Self {
        Self {
            id,
            fingerprint: fingerprints.current,
            settings,
            name,
            older_id: older_id.map(Box::new),
            after_mismatch: fingerprints.after_mismatch,
            older_fingerprint: None,
            is_under_way: false,
            recovery: None,
        }
    }

    /// `claim` as it stands against a key that is in its way.
    pub(super) fn against(&self, claim: Claim, found: &Found) -> Claim {
        let older = self.older_fingerprint.filter(|older| *older == found.row.fingerprint);
        claim.with_fingerprint(older.unwrap_or(self.fingerprint))
    }
}

/// A claim's result: an admission, or a refusal.
pub(crate) type Admitted<K> = Result<Admission<K>, Error>;

/// What a claim that was not refused leads to.
pub enum Admission<K> {
    /// Run the work, and count it as this outcome.
    Run(K, Outcome),
    /// Answer from this record.
    Replay(Bytes),
    /// The store has the input of this background work, which recovery will finish. Count the call as this outcome.
    Accepted(Outcome),
}

/// How the work ended.
pub enum WorkResult {
    /// Keep its writes and this record.
    Succeeded(Vec<u8>),
    /// A final error: keep this record, and undo its writes where that is possible.
    Declined(Vec<u8>),
    /// Free the key, and undo its writes where that is possible.
    Failed,
}

/// What becomes of a step.
#[derive(Clone)]
pub enum StepMode {
    Journaled(Arc<Attempt>),
    /// There is no key, so it just runs.
    Unguarded,
    /// Refused: the work is one transaction.
    InTransaction,
    /// Refused: this is no guarded work.
    Outside,
}

/// Held while the work runs. Dropping it unsettled is an interruption.
pub trait Ticket: Sized + Send + Sync + 'static {
    /// What the work is lent: the connection of a transaction, or `()`.
    type Connection: Send + 'static;

    /// Makes one attempt at the key.
    fn claim(engine: &Arc<Engine>, request: &mut ClaimRequest) -> impl Future<Output = Admitted<Self>> + Send;

    /// A ticket for work that runs unguarded. It records nothing.
    fn keyless(engine: &Arc<Engine>, settings: &CallSettings) -> impl Future<Output = Result<Self, Error>> + Send;

    /// Whether a record will be stored.
    fn has_key(&self) -> bool;

    /// How steps run in this ticket's work.
    fn step_mode(&self) -> StepMode;

    /// What this gives must be dropped before [`settle`](Self::settle).
    fn lend_connection(&self) -> impl Future<Output = Self::Connection> + Send;

    /// Notes that the work is done. Dropping the ticket then stores "not replayable" instead of freeing the key.
    fn work_done(&mut self);

    /// Ends the attempt. An error means that the work's result must not be delivered.
    fn settle(self, result: WorkResult) -> impl Future<Output = Result<(), Error>> + Send;
}
