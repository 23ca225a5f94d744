//! A step's events, from its call to its end.

use std::time::Instant;

use super::path::goes_on_from;
use super::state::{Mode, Obstacle, Run, RunPhase, Steps};
use super::step_table::{Blocker, OpenStep, Plan, StepId, StepKind, StepPhase};
use super::task::EntryToWrite;
use crate::error::{Error, StoreError};
use crate::format::journal::{Progress, StepEnd};

pub(super) const MAX_SAVED_BYTES: usize = 1 << 20;
pub(super) const FAN_OUT: &str = "to work through many items, save a job for each, as in docs/recipes/fan-out.md";

/// What stands in for running a step.
#[derive(Debug, PartialEq)]
pub(crate) struct Replay {
    pub(crate) progress: Progress,
    /// Whether this call gets a saved failure, even if a later one succeeded.
    pub(crate) fails: bool,
}

/// What a call of a step gave the work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum StepResult {
    Value,
    /// Its closure's error.
    Failure,
    /// The failure of an earlier attempt.
    SavedFailure,
    /// An error that only an operator can clear.
    Unsettled,
    /// An error to retry, so the work has not learnt the step's result.
    Refusal,
    /// The same, from a commit that failed and did not time out.
    FailedCommit,
    /// A configuration error, which every attempt gets.
    Misuse,
    /// The work stopped waiting for it.
    Nothing,
}

impl Run {
    /// Notes that the work calls a step, before anything is awaited, so that the path has the calls in the work's own
    /// order. [`end_step`](Self::end_step) must follow. The error says why the work cannot have this step.
    pub(crate) fn call_step(&mut self, name: &str, kind: StepKind, now: Instant) -> Result<StepId, &'static str> {
        if !matches!(self.phase, RunPhase::Working) {
            return Err(Self::OUTSIDE_WORK);
        }
        if self.mode == Mode::Transaction {
            return Err("is under `transaction`; remove that option, and make those writes in `step_in_transaction`");
        }
        let has_journal = self.ownership.is_some();
        let unfinished_call = self.has_unfinished_call(None).then_some(Blocker::UnfinishedCall);
        let step = self.steps_mut().table.find_or_add(name);
        let repeats_a_call = self.has_unfinished_call(Some(step));
        let Steps { table, path, refused, failed } = self.steps_mut();
        if table[step].call.is_some() || table[step].has_succeeded {
            return Err("has already run, or is running; give each step its own name");
        }
        *failed = None;
        let (plan, order) = path.call(table, step);
        let blockers =
            refused.iter().filter(|(other, _)| goes_on_from(table, **other, step)).map(|(_, blocker)| *blocker);
        // The step around an unfinished call may repeat that call, whichever steps it has held back.
        let blocked_by =
            blockers.filter(|blocker| !repeats_a_call || *blocker != Blocker::Skipped).chain(unfinished_call).max();
        if plan == Plan::Execute && has_journal && blocked_by.is_none() {
            path.lead_to(table, step);
        }
        let was_known = table[step].progress.is_some();
        let phase = StepPhase::Starting;
        table[step].call = Some(OpenStep { kind, plan, order, called_at: now, blocked_by, was_known, phase });
        if self.obstacle == Obstacle::SavedFailure {
            self.obstacle = Obstacle::None;
        }
        Ok(step)
    }

    pub(crate) const OUTSIDE_WORK: &str = "is outside guarded work; call it from the task of an `#[idempotent]` handler or \
        function, of a route under `IdempotencyLayer`, or of `execute`, and not from a spawned task or a response's stream";

    pub(crate) fn step_name(&mut self, step: StepId) -> std::sync::Arc<str> {
        self.steps_mut().table[step].name.clone()
    }

    /// After [`Task::start_step`](super::Task::start_step): what the step gets in place of running, if anything.
    pub(crate) fn replay_of(&mut self, step: StepId) -> Option<Replay> {
        let row = &self.steps_mut().table[step];
        let plan = row.call.map(|call| call.plan).filter(|plan| *plan != Plan::Execute)?;
        Some(Replay { progress: row.progress.clone().unwrap_or(Progress::Failed), fails: plan != Plan::Replay })
    }

    /// Refuses what another instance is to run.
    pub(crate) fn check_shutdown(&mut self, is_shutting_down: bool) -> Result<(), Error> {
        if self.stops_at_shutdown && is_shutting_down {
            self.set_obstacle(Obstacle::Shutdown);
            return Err(StoreError::shutting_down().into());
        }
        Ok(())
    }

    /// Refuses what would start although the key is known to be cancelled.
    pub(crate) fn check_cancel(&mut self) -> Result<(), Error> {
        if self.claim().is_some_and(|claim| claim.status.retries.is_cancelled) {
            self.obstacle = Obstacle::Cancelled;
            return Err(Error::Cancelled);
        }
        Ok(())
    }

    /// How large a value can be saved now. Each step starts below the limit, and twice the limit bounds what steps that
    /// run side by side can add.
    pub(crate) fn room_for_value(&mut self) -> usize {
        MAX_SAVED_BYTES.min((2 * MAX_SAVED_BYTES).saturating_sub(self.steps_mut().table.saved_bytes()))
    }

    /// Notes how far a step has come, for [`Task::save_step`](super::Task::save_step) to write. If that fails or is
    /// cancelled, it is written before the next step, or at the attempt's end.
    pub(crate) fn note_progress(&mut self, step: StepId, progress: Progress) {
        let table = &mut self.steps_mut().table;
        table.set_unconfirmed_progress(step, progress);
        table[step].call.iter_mut().for_each(|call| call.phase = StepPhase::Saving);
    }

    /// Notes that a step's closure failed. `allows_retry` is what an at-most-once step said of that.
    pub(crate) fn note_failure(&mut self, step: StepId, allows_retry: bool) {
        let needs_entry = self.steps_mut().table[step].call.is_some_and(|call| match call.kind {
            StepKind::AtMostOnce => allows_retry,
            // A step that keeps failing needs only one entry.
            StepKind::Plain | StepKind::Transactional => !call.was_known,
        });
        if needs_entry {
            self.note_progress(step, Progress::Failed);
        }
    }

    /// The entry that a transactional step commits with its writes. Each try has the same number, so that only one can
    /// commit, even if the reply to an earlier one was lost.
    pub(crate) fn entry_to_commit(&mut self, step: StepId, progress: Progress) -> Result<(u32, EntryToWrite), Error> {
        if self.ownership.as_ref().is_some_and(|ownership| ownership.is_lost) {
            return Err(Error::InProgress);
        }
        let steps = self.steps_mut();
        let number = steps.table[step].commit_number.unwrap_or_else(|| steps.table.take_number());
        steps.table[step].commit_number = Some(number);
        Ok((number, steps.entry(step, number, progress)))
    }

    pub(crate) fn note_commit(&mut self, step: StepId, progress: Progress) {
        self.steps_mut().table.set_progress(step, progress);
        self.ownership.iter_mut().for_each(|ownership| ownership.has_waited = false);
    }

    /// `always_retries` is whether the step called `always_retry`.
    pub(crate) fn end_step(&mut self, step: StepId, result: StepResult, always_retries: bool, now: Instant) {
        let has_journal = self.ownership.is_some();
        let has_unfinished_call = self.has_unfinished_call(Some(step));
        let Steps { table, path, refused, failed } = self.steps_mut();
        let Some(call) = table[step].call.take() else { return };
        if call.phase == StepPhase::Beginning {
            // The store may say that it began, but its closure did not, so it may run later.
            table.set_unconfirmed_progress(step, Progress::Failed);
        }
        table[step].has_succeeded = result == StepResult::Value;
        *failed = failed.or((result != StepResult::Value).then_some(step));
        let blocker = match call.blocked_by {
            Some(Blocker::UnfinishedCall | Blocker::Skipped) if call.plan == Plan::Execute => Some(Blocker::Skipped),
            _ if has_unfinished_call && !always_retries => Some(Blocker::UnfinishedCall),
            _ if result == StepResult::FailedCommit => Some(Blocker::FailedCommit),
            blocked_by => (result == StepResult::Refusal).then(|| blocked_by.unwrap_or(Blocker::Store)),
        };
        refused.remove(&step);
        refused.extend(blocker.map(|blocker| (step, blocker)));
        let end = match result {
            // A saved failure is on the path already.
            _ if !has_journal || matches!(call.plan, Plan::Fail | Plan::Stall(_)) => None,
            StepResult::Value => Some(StepEnd::Value),
            StepResult::Refusal | StepResult::FailedCommit | StepResult::Misuse => None,
            _ if always_retries || blocker.is_some() => None,
            StepResult::Nothing => Some(StepEnd::Cancelled(now.saturating_duration_since(call.called_at))),
            StepResult::Failure | StepResult::SavedFailure | StepResult::Unsettled => Some(StepEnd::Failure),
        };
        path.end_step(table, step, call.order, end);
        match result {
            StepResult::SavedFailure => self.set_obstacle(Obstacle::SavedFailure),
            StepResult::Unsettled => self.set_obstacle(Obstacle::UnsettledStep),
            StepResult::Refusal | StepResult::FailedCommit | StepResult::Misuse => self.set_obstacle(Obstacle::None),
            StepResult::Value | StepResult::Failure | StepResult::Nothing => {}
        }
    }
}

impl Steps {
    fn entry(&mut self, step: StepId, number: u32, progress: Progress) -> EntryToWrite {
        if matches!(progress, Progress::Saved(_)) {
            self.path.saving(&mut self.table, step, number);
        }
        EntryToWrite::Step(self.table[step].name.clone(), progress)
    }

    /// A new entry with the step's progress, and its number.
    pub(super) fn step_entry(&mut self, step: StepId) -> (u32, EntryToWrite) {
        let number = self.table.take_number();
        (number, self.entry(step, number, self.table[step].progress.clone().unwrap_or(Progress::Failed)))
    }

    /// A new entry with these items of the path, and its number.
    pub(super) fn path_entry(&mut self, items: std::ops::Range<usize>) -> (u32, EntryToWrite) {
        let entry = EntryToWrite::Path { start: items.start, items: self.path.items(&self.table, items) };
        (self.table.take_number(), entry)
    }
}
