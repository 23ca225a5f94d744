//! What is known to have happened, whatever the engine believes.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use once::Compare;
use once::store::{Change, Owner, Write};

use super::attempts::Count;
use super::undoing::UndoFacts;
use crate::callers::Request;
use crate::settings::{Front, KEEP_UNFINISHED, Millis, duration, millis};
use crate::work::CallSpec;
use crate::world::{CallId, Key, Process, World};

const MAX_CALLS: u64 = 100_000;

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
    /// The input and the rule behind each fingerprint that it has had.
    pub(super) fingerprints: Vec<(u8, Compare)>,
    /// The attempts up to each owner that count towards `max_attempts`.
    pub(super) counts: HashMap<Owner, Count>,
    /// Whether a 202, or a failure that left the key to recovery, has promised that its work will be done.
    pub(super) is_accepted: bool,
    /// Whether the incident `parked` has been reported since an operator last let it resume.
    pub(super) is_parking_reported: bool,
    /// When its journal got its first entry.
    pub(super) journal_began_at: Option<Millis>,
    /// The values of steps that swallowed the error of an unfinished call.
    pub(super) premature_values: Vec<u32>,
    pub(super) undo: UndoFacts,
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
    /// The call whose work made this one.
    pub(super) parent: Option<CallId>,
    /// When its parent stopped waiting for it.
    pub(super) ended_at: Option<Millis>,
    /// Whether its parent lost its key before that.
    pub(super) is_stale: bool,
    /// Whether its process had been told to stop when it began.
    pub(super) began_in_shutdown: bool,
    /// Whether the last store call in its task failed.
    pub(super) has_store_failed: bool,
    /// Whether the store has refused its claim, since another has its key.
    pub(super) has_met_key: bool,
    pub(super) is_unguarded: bool,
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
    /// Whether a step has given an error to retry.
    pub(super) has_refused_step: bool,
    /// Whether a timeout has cancelled a step, which may have been waiting to be refused.
    pub(super) has_cancelled_step: bool,
    /// Whether a step was refused after an unfinished call.
    pub(super) has_held_back_step: bool,
    /// Whether a guarded call has run, or has been unfinished.
    pub(super) has_callee: bool,
    /// The latest call of each callee, if it is known to be unfinished.
    pub(super) unfinished: Vec<CallSpec>,
    /// When a call was last dropped.
    pub(super) dropped_call_at: Option<Millis>,
    pub(super) ending: Option<Ending>,
}

impl Run {
    /// Whether a failure of this run is `once`'s doing.
    pub(super) fn is_stopped(&self) -> bool {
        self.has_refused_step || !self.unfinished.is_empty()
    }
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
        if self.ledger.owners.contains_key(&row.owner) || self.find_key(&write.id).is_none() {
            return;
        }
        let call = millis(row.expires_in - row.due_in - keep_unfinished_of(0));
        let call = (call < MAX_CALLS).then(|| match self.has_fixed_options(self.key(&write.id)) {
            true => self.begin_claim(write, process),
            false => call as CallId,
        });
        self.ledger.assign(row.owner, call);
    }

    /// Whether all calls of the key have one `keep_unfinished`, so that their claims look alike.
    pub(super) fn has_fixed_options(&self, key: Key) -> bool {
        self.works[key].recovers || self.works[key].front != Front::Executor
    }
}

impl Call {
    pub(super) fn new(process: Process, request: Request, began_at: Millis) -> Self {
        Self {
            process,
            request,
            began_at,
            parked_after: None,
            owner: None,
            heard: Heard::Own,
            confirmed_at: 0,
            resumes: false,
            was_early: false,
            parent: None,
            ended_at: None,
            is_stale: false,
            began_in_shutdown: false,
            has_store_failed: false,
            has_met_key: false,
            is_unguarded: false,
            run: None,
        }
    }
}
