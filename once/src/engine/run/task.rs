//! What passes between a [`Run`](super::Run) and the loop that does its I/O.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::path::ReplayOrder;
use super::step_table::StepId;
use crate::error::Error;
use crate::format::journal::{Journal, NewEntry, PathItem, Progress};
use crate::store::Change;

/// Something that an attempt needs done in the store, and how far that has come. Several can be under way at a time.
pub(crate) struct Task {
    pub(super) goal: Goal,
    /// What its last action was for.
    pub(super) sent: Sent,
    /// It comes before anything that the goal needs.
    pub(super) check: Option<OwnershipCheck>,
    /// Whether the write that is under way has been refused once. A second refusal is final.
    pub(super) has_retried: bool,
    /// Whether the goal's current stage has renewed the lease. It does so once only.
    pub(super) has_renewed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Goal {
    Prepare,
    Renew,
    ConfirmOwnership,
    StartStep(StepId, StartStage),
    SaveStep(StepId),
    SavePath,
    End,
    ReleaseReclaimedKey,
    /// Only the ownership check is left, if there is one.
    Reached,
}

/// What comes before a step's closure, in order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum StartStage {
    /// Find out whether a commit whose reply was lost has happened.
    ReadCommit,
    Plan,
    /// The work must not go on from a result that the store lacks.
    SaveBeforeReplay,
    WaitForTurn,
    Admit,
    SaveEarlierSteps,
    SavePath,
    Begin,
    /// An at-most-once step must be on record before it runs.
    SaveBeginning,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Sent {
    Nothing,
    Renewal { at: Instant },
    Reclaim { at: Instant },
    Step { step: StepId, revision: u32 },
    Path(Range<usize>),
    LastEntry,
    FinalWrite,
}

/// Making sure that the key is still this attempt's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum OwnershipCheck {
    Renew,
    /// The store has lost the key, as it can in a restart, so it is inserted again.
    Reclaim,
    Failed,
}

impl Task {
    pub(super) fn new(goal: Goal) -> Self {
        Self { goal, sent: Sent::Nothing, check: None, has_retried: false, has_renewed: false }
    }

    /// Makes a claim that was won ready for its work.
    pub(crate) fn prepare() -> Self {
        Self::new(Goal::Prepare)
    }

    /// Renews the lease in the background.
    pub(crate) fn renew() -> Self {
        Self::new(Goal::Renew)
    }

    /// Fails with `InProgress` if the key is another's.
    pub(crate) fn confirm_ownership() -> Self {
        Self::new(Goal::ConfirmOwnership)
    }

    /// Ends when the step may run, or be replayed.
    pub(crate) fn start_step(step: StepId) -> Self {
        Self::new(Goal::StartStep(step, StartStage::ReadCommit))
    }

    pub(crate) fn save_step(step: StepId) -> Self {
        Self::new(Goal::SaveStep(step))
    }

    pub(crate) fn save_path() -> Self {
        Self::new(Goal::SavePath)
    }

    /// Makes the attempt's last writes.
    pub(crate) fn end() -> Self {
        Self::new(Goal::End)
    }

    /// Frees a key that a renewal may have inserted again after the attempt had ended.
    pub(crate) fn release_reclaimed_key() -> Self {
        Self::new(Goal::ReleaseReclaimedKey)
    }
}

/// What a `Run` is told of the world with each event of a task.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Now {
    pub(crate) time: Instant,
    pub(crate) is_shutting_down: bool,
}

pub(crate) enum Action {
    Write(Change),
    /// Seal this entry, and append it to the journal under this number.
    Append(u32, EntryToWrite),
    ReadJournal,
    /// Perform [`Task::save_path`], or wait for the one that another step has begun.
    SavePath,
    /// Wait for the steps that come earlier in this order.
    WaitForTurn {
        order: ReplayOrder,
        is_first: bool,
    },
    Sleep(Duration),
    ReportFailure(Box<FailureReport>),
    /// Delete what earlier attempts stored of their failures.
    DeleteFailure,
    StopRenewals,
    Done(Result<(), Error>),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum EntryToWrite {
    Step(std::sync::Arc<str>, Progress),
    Path { start: usize, items: Vec<PathItem> },
}

impl EntryToWrite {
    pub(crate) fn borrowed(&self) -> NewEntry<'_> {
        match self {
            Self::Step(name, progress) => NewEntry::Step(name, progress),
            Self::Path { start, items } => NewEntry::Path { start: *start, items },
        }
    }
}

/// What the work gave in place of a final result.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct WorkError {
    pub(crate) message: String,
    /// The start of a response's body. It is stored, and never logged.
    pub(crate) body: String,
    pub(crate) has_caller: bool,
}

/// A failure to store, to log, or both.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct FailureReport {
    pub(crate) error: WorkError,
    pub(crate) attempt: u32,
    pub(crate) step: Option<String>,
    /// As long as the key. `None` if the key is freed, or is another's.
    pub(crate) keep_for: Option<Duration>,
}

pub(crate) enum Reply {
    /// The task is new, or its action has no result.
    None,
    Applied,
    /// With whose the key is, if the store has it.
    Refused(Option<Holder>),
    Journal(Box<Journal>),
}

/// Whose a key is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Holder {
    ThisAttempt,
    /// It was cancelled, and is this attempt's under the owner that follows from its own.
    Cancelled,
    Another,
    /// An operator has given it its record.
    Operator,
}
