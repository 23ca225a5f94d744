//! What is known to have happened, whatever the engine believes.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use once::store::{Change, Owner, Write};

use crate::callers::Request;
use crate::settings::{KEEP_UNFINISHED, Millis, duration, millis};
use crate::world::{CallId, Process, World};

const MAX_CALLS: u64 = 1000;

/// Each call keeps its key for a time of its own, just short of an operator's. That shows whose an owner token is.
pub(crate) fn keep_unfinished_of(call: CallId) -> Duration {
    duration(KEEP_UNFINISHED - MAX_CALLS + call as u64)
}

pub(crate) struct Ledger {
    pub(super) keys: Vec<KeyFacts>,
    pub(super) calls: Vec<Call>,
    /// `None` is an operator.
    owners: HashMap<Owner, Option<CallId>>,
}

#[derive(Default)]
pub(super) struct KeyFacts {
    /// Of the call that inserted it last.
    pub(super) input: u8,
    pub(super) parks_at: Millis,
    pub(super) was_suspended: bool,
    /// Whether its last suspension came after its lease had lapsed, when another may have taken its owner for dead.
    pub(super) was_suspended_late: bool,
    /// The owner who took the key off a limit after its lease had lapsed. Another instance may have found the key
    /// parked before that, and write so after it.
    pub(super) unparked_by: Option<Owner>,
    pub(super) holders: Vec<Holder>,
    /// Each answer that the store has held, with the input that it stands for.
    pub(super) records: Vec<(u32, u8)>,
    pub(super) has_expired: bool,
    pub(super) steps: BTreeMap<String, StepFacts>,
    /// When a caller last got its answer.
    pub(super) answered_at: Option<Millis>,
    /// Whether its last call ended in an error that only an operator can clear.
    pub(super) needs_operator: bool,
    /// Whether its status has ever said that no attempt may follow.
    pub(super) may_have_parked: bool,
}

/// A change of hands, in the store's order.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    Inserted(Owner),
    TookOver(Owner),
    /// An operator has let the next retry resume it.
    RetryAllowed,
}

#[derive(Default)]
pub(super) struct StepFacts {
    pub(super) begun: u32,
    /// How often it allowed a retry, or was forgotten.
    pub(super) allowed_again: u32,
    pub(super) effect: Option<u32>,
    pub(super) saved_values: Vec<u32>,
}

pub(super) struct Call {
    pub(super) process: Process,
    pub(super) request: Request,
    pub(super) began_at: Millis,
    /// If its key was parked when it began: how many holders the key had had.
    pub(super) parked_after: Option<usize>,
    /// A call that waits claims again and again. Its work runs under the last token.
    pub(super) owner: Option<Owner>,
    pub(super) heard: Heard,
    /// When its work began, or it last heard that the key is its own.
    pub(super) confirmed_at: Millis,
    /// Whether its key had a journal when its work began.
    pub(super) resumes: bool,
    /// Whether it took its key over before that was due, as only a caller may.
    pub(super) was_early: bool,
    pub(super) run: Option<Run>,
}

/// What the store last told a call about its key.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Heard {
    Own,
    Taken,
    Resolved,
}

#[derive(Default)]
pub(super) struct Run {
    /// Whether a step has begun, or given a value.
    pub(super) has_steps: bool,
    /// The steps whose closure has returned a value.
    pub(super) succeeded: Vec<&'static str>,
    pub(super) ending: Option<Ending>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Answered(u32),
    Failed,
    Interrupted,
}

impl KeyFacts {
    pub(super) fn step(&mut self, name: &str) -> &mut StepFacts {
        self.steps.entry(name.to_owned()).or_default()
    }
}

/// The owner on whose behalf a change is made.
pub(super) fn owner_of(change: &Change) -> Option<Owner> {
    match change {
        Change::Insert { row, .. } | Change::Replace { row, .. } => Some(row.owner),
        Change::Renew { owner, .. } | Change::Append { owner, .. } | Change::Delete { owner, .. } => Some(*owner),
        Change::Remove => None,
    }
}

impl Ledger {
    pub(crate) fn new(keys: usize) -> Self {
        Self { keys: (0..keys).map(|_| KeyFacts::default()).collect(), calls: Vec::new(), owners: HashMap::new() }
    }

    /// Gives a token to `call`, or to an operator.
    pub(super) fn assign(&mut self, owner: Owner, call: Option<CallId>) {
        self.owners.insert(owner, call);
        call.into_iter().for_each(|call| self.calls[call].owner = Some(owner));
    }

    pub(super) fn call_of(&self, owner: Owner) -> Option<CallId> {
        self.owners.get(&owner).copied().flatten()
    }

    /// The work that began under this token.
    pub(super) fn run_of(&self, owner: Owner) -> Option<&Run> {
        let call = &self.calls[self.call_of(owner)?];
        call.run.as_ref().filter(|_| call.owner == Some(owner))
    }

    pub(crate) fn author(&self, change: &Change) -> String {
        match owner_of(change).map(|owner| self.call_of(owner)) {
            Some(Some(call)) => format!("call {call}"),
            Some(None) => "operator".into(),
            None => "anyone".into(),
        }
    }
}

impl World {
    /// Learns whose a new owner token is.
    pub(crate) fn note_sent(&mut self, write: &Write, process: Process) {
        let (Change::Insert { row, .. } | Change::Replace { row, record: None, .. }) = &write.change else { return };
        if self.ledger.owners.contains_key(&row.owner) {
            return;
        }
        let call = millis(row.expires_in - row.due_in - keep_unfinished_of(0));
        let call = (call < MAX_CALLS).then(|| match self.settings.recovery {
            Some(_) => self.begin_claim(write, process),
            None => call as CallId,
        });
        self.ledger.assign(row.owner, call);
    }
}

impl Call {
    pub(super) fn new(process: Process, request: Request, began_at: Millis) -> Self {
        let (parked_after, owner, confirmed_at, resumes, was_early, run) = Default::default();
        Self {
            process,
            request,
            began_at,
            parked_after,
            owner,
            heard: Heard::Own,
            confirmed_at,
            resumes,
            was_early,
            run,
        }
    }
}
