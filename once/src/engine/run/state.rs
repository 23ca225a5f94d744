//! The state of one attempt.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::ownership::Ownership;
use super::path::Path;
use super::step_table::{Blocker, StepId, StepTable};
use super::task::{EntryToWrite, FailureReport, WorkError};
use crate::engine::key::{Cause, Claim, FinalWrite};
use crate::format::RecordId;
use crate::observe::Incident;

pub(crate) struct Run {
    /// `None` for work that has no lease: it has no key, or a transaction holds the key.
    pub(super) ownership: Option<Ownership>,
    pub(super) mode: Mode,
    /// Whether a shutdown hands the work to another instance at its next step or guarded call.
    pub(super) stops_at_shutdown: bool,
    pub(super) is_unattended: bool,
    pub(super) phase: RunPhase,
    /// Made by the first step or by a takeover, so that other work does not pay for it.
    pub(super) steps: Option<Box<Steps>>,
    /// The guarded calls that may still succeed, each with the step that it was made in.
    pub(super) unfinished_calls: BTreeSet<(Option<StepId>, RecordId)>,
    /// Whether a guarded call has run its work or been unfinished, so that it may have had an effect.
    pub(super) has_called: bool,
    pub(super) obstacle: Obstacle,
    pub(super) error: Option<Box<WorkError>>,
    /// The longest wait that the work or a failed call of it has asked for.
    pub(super) retry_after: Duration,
}

#[derive(Default)]
pub(super) struct Steps {
    pub(super) table: StepTable,
    pub(super) path: Path,
    /// The steps whose last call did not tell the work their result.
    pub(super) refused: BTreeMap<StepId, Blocker>,
    /// The first step that ended without a value since the work last called one.
    pub(super) failed: Option<StepId>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Steps,
    /// The work is one transaction, so it can have no steps.
    Transaction,
}

/// Who makes a call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Origin {
    /// A shutdown lets such a call claim its key.
    pub(crate) is_part_of_running_work: bool,
    /// False inside work that a shutdown lets finish, which needs the call's result for that.
    pub(crate) may_stop_at_shutdown: bool,
    /// Whether no client waits for the work, as in recovery and in the background.
    pub(crate) is_unattended: bool,
}

impl Origin {
    /// A client, or code that is no guarded work.
    pub(crate) const CALLER: Self =
        Self { is_part_of_running_work: false, may_stop_at_shutdown: true, is_unattended: false };
}

pub(super) enum RunPhase {
    /// The claim is won, and the work has not begun.
    Preparing,
    Working,
    /// The work has returned, and its record is being made.
    WorkDone,
    Ending(Ending),
}

/// An attempt's last writes.
pub(super) struct Ending {
    /// The journal entries that the store has not confirmed. They are written from the back.
    pub(super) entries: Vec<(u32, EntryToWrite)>,
    /// Reported before the final write, so that whoever sees the key fail can see why.
    pub(super) failure: Option<Box<FailureReport>>,
    /// Whether an earlier attempt may have stored a failure, which this one's record ends.
    pub(super) ends_a_failure: bool,
    pub(super) write: FinalWrite,
    /// Why there is no record, if there is none.
    pub(super) cause: Option<Cause>,
    /// Whether the work gave a result, which does not count because the work has steps left.
    pub(super) is_premature: bool,
    pub(super) state: FinalWriteState,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum FinalWriteState {
    Unconfirmed,
    Confirmed,
    /// The key is another's.
    Refused,
}

/// What the work's steps have met.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Obstacle {
    None,
    /// Work usually handles one, so it counts only until the next step is called.
    SavedFailure,
    /// An error that only an operator can clear. It counts until a step runs, or is told to retry.
    UnsettledStep,
    /// A shutdown refused a step or a guarded call. Nothing clears this, or the two below.
    Shutdown,
    /// A step or a guarded call was refused because the key is cancelled.
    Cancelled,
    /// Work with `recover` called a step past the limits of one key.
    StepLimit,
}

impl Run {
    /// An attempt at work that has no lease.
    #[inline]
    pub(crate) fn unclaimed(mode: Mode, origin: Origin) -> Self {
        Self {
            ownership: None,
            mode,
            stops_at_shutdown: false,
            is_unattended: origin.is_unattended,
            phase: RunPhase::Working,
            steps: None,
            unfinished_calls: BTreeSet::new(),
            has_called: false,
            obstacle: Obstacle::None,
            error: None,
            retry_after: Duration::ZERO,
        }
    }

    /// Work is handed over only if another process can finish it.
    #[inline]
    pub(crate) fn leased(ownership: Ownership, origin: Origin, is_store_shared: bool) -> Self {
        let must_prepare = ownership.can_lapse() || ownership.claim.status.attempts > 1;
        Self {
            stops_at_shutdown: ownership.claim.status.recovers() && is_store_shared && origin.may_stop_at_shutdown,
            ownership: Some(ownership),
            phase: if must_prepare { RunPhase::Preparing } else { RunPhase::Working },
            ..Self::unclaimed(Mode::Steps, origin)
        }
    }

    /// `None` for work that has no lease.
    pub(crate) fn claim(&self) -> Option<&Claim> {
        self.ownership.as_ref().map(|ownership| &ownership.claim)
    }

    /// Whether [`Task::prepare`](super::Task::prepare) must come before the work.
    pub(crate) fn must_prepare(&self) -> bool {
        matches!(self.phase, RunPhase::Preparing)
    }

    pub(crate) fn is_unattended(&self) -> bool {
        self.is_unattended
    }

    /// False if the store is sure to have no journal for the key, which spares it a look.
    pub(crate) fn may_have_journal(&self) -> bool {
        self.steps.is_some() || self.claim().is_some_and(|claim| claim.status.attempts > 1)
    }

    /// Notes that the work waits for something, during which its key can pass to another owner.
    pub(crate) fn note_wait(&mut self) {
        self.ownership.iter_mut().for_each(|ownership| ownership.has_waited = true);
    }

    /// The incidents since the last call, each with the step that it is about.
    pub(crate) fn take_incidents(&mut self) -> Vec<(Incident, Option<String>)> {
        self.ownership.as_mut().map(|ownership| std::mem::take(&mut ownership.incidents)).unwrap_or_default()
    }

    pub(super) fn has_steps(&self) -> bool {
        self.steps.as_ref().is_some_and(|steps| steps.table.begun() > 0)
    }

    pub(super) fn steps_mut(&mut self) -> &mut Steps {
        self.steps.get_or_insert_default()
    }

    pub(super) fn set_obstacle(&mut self, obstacle: Obstacle) {
        if !matches!(self.obstacle, Obstacle::Shutdown | Obstacle::Cancelled | Obstacle::StepLimit) {
            self.obstacle = obstacle;
        }
    }

    /// Whether a step or a guarded call has to be made again before the work can know its result.
    pub(super) fn must_retry(&self) -> bool {
        !self.unfinished_calls.is_empty() || self.steps.as_ref().is_some_and(|steps| !steps.refused.is_empty())
    }
}
