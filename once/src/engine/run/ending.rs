//! How an attempt ends: which result counts, its last writes, and what its caller may be told.

use bytes::Bytes;

use super::ownership::Ownership;
use super::path::missed_step;
use super::state::{Ending, FinalWriteState, Mode, Obstacle, Origin, Run, RunPhase};
use super::step_table::Blocker;
use super::task::{Action, Holder, OwnershipCheck, Sent, Task};
use crate::engine::key::{Cause, Claim, FinalWrite};
use crate::error::Error;
use crate::format::record;
use crate::observe::Incident;
use crate::store::Change;

impl Run {
    /// An attempt that only stores "not replayable", for a key that has no row yet.
    pub(crate) fn refusing_retries(claim: Claim) -> Self {
        let mut ownership = Ownership::new(claim, Bytes::new(), None);
        // The completion will find no key, and insert it first. That is no lost lease.
        ownership.is_loss_reported = true;
        let mut run = Self { ownership: Some(ownership), ..Self::unclaimed(Mode::Transaction, Origin::CALLER) };
        run.end(Ok(record::not_replayable().into()));
        run
    }

    /// Whether an error of the work may be stored as its result. It may not if it can come from a step or a call that
    /// has to be made again.
    pub(crate) fn may_store_error(&self) -> bool {
        !self.must_retry()
    }

    /// Notes that the work has its final result. An interruption then stores "not replayable", and does not free the key.
    pub(crate) fn note_work_done(&mut self) {
        self.phase = RunPhase::WorkDone;
    }

    /// Decides the last writes of work that came to this record, or to none for this cause.
    pub(crate) fn end(&mut self, result: Result<Bytes, Cause>) {
        let has_record = result.is_ok();
        let result = match (self.obstacle, result) {
            // Work may ignore a step's error. If that step is still to run, completing the key would lose it.
            (Obstacle::Shutdown, _) => Err(Cause::Shutdown),
            (Obstacle::Cancelled, _) => Err(Cause::Stopped),
            (Obstacle::StepLimit, _) => Err(Cause::StepLimit),
            (_, Ok(_)) if self.has_skipped_a_step() => Err(Cause::Stopped),
            (_, Err(Cause::Failure)) if self.is_stopped() => Err(Cause::Stopped),
            (Obstacle::SavedFailure | Obstacle::UnsettledStep, Err(Cause::Failure)) => Err(Cause::UnsettledStep),
            (_, result) => result,
        };
        let mut ending = Ending::of(FinalWrite::Release);
        ending.is_premature = has_record && result.is_err();
        let has_effects = self.has_effects();
        match (&mut self.ownership, result) {
            (None, _) => ending.state = FinalWriteState::Confirmed,
            (Some(ownership), Ok(record)) => {
                let missed = self.steps.as_ref().and_then(|steps| missed_step(&steps.table));
                ownership.incidents.extend(missed.map(|step| (Incident::Diverged, Some(step.to_owned()))));
                ending.write = FinalWrite::Complete(record);
                let status = ownership.claim.status;
                ending.ends_a_failure = status.recovers() && status.attempts > 1 && !ownership.follows_one_death;
            }
            (Some(ownership), Err(cause)) => {
                if let Some(steps) = &mut self.steps {
                    ending
                        .entries
                        .extend(steps.table.take_unconfirmed().into_iter().map(|step| steps.step_entry(step)));
                    ending.entries.extend(steps.path.unconfirmed().map(|items| steps.path_entry(items)));
                }
                ending.cause = Some(cause);
                ending.write = ownership.leave_or_release(cause, has_effects);
                ending.failure = self.failure_report(cause, &ending.write);
            }
        }
        self.phase = RunPhase::Ending(ending);
    }

    /// Ends an attempt whose request was turned away, as by an extractor. It counts as a failure if the work did begin.
    pub(crate) fn withdraw(&mut self) {
        let has_begun = self.has_called || self.steps.as_ref().is_some_and(|steps| steps.path.has_called_a_step());
        match &self.ownership {
            Some(ownership) if !has_begun => self.phase = RunPhase::Ending(Ending::of(ownership.undo())),
            _ => self.end(Err(Cause::Failure)),
        }
    }

    /// Whether a failure of the work is put down to `once`, so that the attempt does not count.
    fn is_stopped(&self) -> bool {
        !self.unfinished_calls.is_empty() || self.worst_blocker() > Some(Blocker::FailedCommit)
    }

    fn worst_blocker(&self) -> Option<Blocker> {
        self.steps.as_ref()?.refused.values().max().copied()
    }

    /// Whether an unfinished call kept a step from running, so that the work is not complete whatever it returns.
    pub(crate) fn has_skipped_a_step(&self) -> bool {
        self.worst_blocker() == Some(Blocker::Skipped)
    }

    /// Whether the work has begun something that the rest of it must follow. For a guarded call, only recovery sees to that.
    fn has_effects(&self) -> bool {
        self.has_steps() || (self.has_called && self.claim().is_some_and(|claim| claim.status.recovers()))
    }

    /// Notes that the attempt was dropped, for this cause if its work was running. Returns whether it has writes left.
    pub(crate) fn interrupt(&mut self, cause: Cause) -> bool {
        match (&self.phase, &mut self.ownership) {
            (RunPhase::Ending(_), _) => {}
            (RunPhase::Preparing, Some(ownership)) => self.phase = RunPhase::Ending(Ending::of(ownership.undo())),
            (RunPhase::WorkDone, _) => self.end(Ok(record::not_replayable().into())),
            (_, ownership) => {
                ownership.iter_mut().for_each(|ownership| ownership.report(Incident::Interrupted));
                self.end(Err(cause));
            }
        }
        self.ending().is_some_and(|ending| ending.state == FinalWriteState::Unconfirmed)
    }

    fn ending(&self) -> Option<&Ending> {
        if let RunPhase::Ending(ending) = &self.phase { Some(ending) } else { None }
    }

    pub(crate) fn final_write(&self) -> Option<&FinalWrite> {
        self.ending().map(|ending| &ending.write)
    }

    /// Puts "not replayable" in place of a record that the store does not take. Returns whether that changed anything.
    pub(crate) fn give_up_record(&mut self) -> bool {
        let RunPhase::Ending(Ending { write: FinalWrite::Complete(record), .. }) = &mut self.phase else {
            return false;
        };
        std::mem::replace(record, record::not_replayable().into()) != *record
    }

    pub(super) fn next_last_write(&mut self, task: &mut Task) -> Option<Action> {
        let (RunPhase::Ending(ending), Some(ownership)) = (&mut self.phase, &mut self.ownership) else { return None };
        if let Some((number, entry)) = ending.entries.last() {
            task.sent = Sent::LastEntry;
            return Some(Action::Append(*number, entry.clone()));
        }
        if let Some(failure) = ending.failure.take() {
            return Some(Action::ReportFailure(failure));
        }
        let is_unconfirmed = ending.state == FinalWriteState::Unconfirmed;
        // A lease is renewed for as long as its record cannot be written.
        let needs_lease = is_unconfirmed && matches!(ending.write, FinalWrite::Complete(_));
        if !needs_lease && std::mem::take(&mut ownership.is_renewed) && ownership.can_lapse() {
            return Some(Action::StopRenewals);
        }
        if ending.state == FinalWriteState::Confirmed && std::mem::take(&mut ending.ends_a_failure) {
            return Some(Action::DeleteFailure);
        }
        task.sent = Sent::FinalWrite;
        is_unconfirmed.then(|| Action::Write(ownership.claim.end(&ending.write)))
    }

    /// An entry that is refused is not sent again: the key is another's, or an earlier try got through.
    pub(super) fn note_last_entry(&mut self) {
        if let RunPhase::Ending(ending) = &mut self.phase {
            ending.entries.pop();
        }
    }

    pub(super) fn note_final_answer(&mut self, task: &mut Task, answer: Result<(), Option<Holder>>) {
        let (RunPhase::Ending(ending), Some(ownership)) = (&mut self.phase, &mut self.ownership) else { return };
        match (&ending.write, answer) {
            // The store refuses to free a key that has a journal.
            (FinalWrite::Release, Err(Some(Holder::ThisAttempt))) => {
                ending.write = ownership.leave_or_release(ending.cause.unwrap_or(Cause::Stopped), true);
            }
            // An earlier try got through.
            (_, Ok(()) | Err(Some(Holder::ThisAttempt))) => ending.state = FinalWriteState::Confirmed,
            (FinalWrite::Complete(_), Err(None)) if !task.has_retried => {
                task.has_retried = true;
                task.check = Some(OwnershipCheck::Reclaim);
            }
            (FinalWrite::Complete(_), Err(holder)) => {
                ownership.holder = holder.unwrap_or(Holder::Another);
                ownership.report_loss();
                ending.state = FinalWriteState::Refused;
            }
            (_, Err(None)) => ending.state = FinalWriteState::Confirmed,
            (_, Err(Some(_))) => ending.state = FinalWriteState::Refused,
        }
    }

    /// A renewal may have inserted the key again while the attempt ended, and nobody else would free it.
    pub(super) fn release_of_reclaimed_key(&self) -> Option<Change> {
        let leaves_key = matches!(self.final_write(), Some(FinalWrite::Leave(..)));
        let ownership = self.ownership.as_ref().filter(|ownership| ownership.is_loss_reported && !leaves_key)?;
        Some(ownership.claim.end(&FinalWrite::Release))
    }

    /// After a try at the last writes: whether the caller may have the work's result.
    ///
    /// Once its key is another's, work with steps has no result of its own. Nor has work whose key an operator has
    /// settled: its caller must get the same answer as every retry.
    pub(crate) fn may_deliver(&self) -> bool {
        let Some(ending) = self.ending().filter(|ending| !ending.is_premature) else { return false };
        let Some(ownership) = self.ownership.as_ref().filter(|_| ending.state != FinalWriteState::Confirmed) else {
            return true;
        };
        match (&ending.write, ownership.holder) {
            (FinalWrite::Complete(_), Holder::Another) => !self.has_steps() && !ownership.is_lost,
            (FinalWrite::Complete(_), Holder::Operator) => false,
            _ => !ownership.is_lost || ending.state == FinalWriteState::Refused,
        }
    }

    /// What the caller gets if it [may not](Self::may_deliver) have the work's result: the same as a retry would.
    pub(crate) fn refusal(&self) -> Error {
        match self.obstacle {
            Obstacle::Cancelled => Error::Cancelled,
            Obstacle::StepLimit => Error::OutcomeUnknown,
            _ => Error::InProgress,
        }
    }

    /// After the attempt has ended without a value: whether its work may still succeed.
    pub(crate) fn is_unfinished(&self) -> bool {
        let may_go_on = |(ownership, ending): (&Ownership, &Ending)| match (ending.state, &ending.write) {
            (FinalWriteState::Confirmed, FinalWrite::Leave(status, _)) => status.recovers() && !status.says_stopped(),
            (FinalWriteState::Confirmed, _) => false,
            (FinalWriteState::Refused, _) => true,
            // Dropped work's final write is sent in the background. Only recovery or another owner could finish that work.
            (FinalWriteState::Unconfirmed, _) => {
                let was_dropped = matches!(ending.cause, Some(Cause::Cancellation | Cause::Timeout | Cause::Panic));
                !was_dropped || ownership.claim.status.recovers() || ownership.holder != Holder::ThisAttempt
            }
        };
        // The step that a cancel refused is not made again.
        let must_retry =
            if self.obstacle == Obstacle::Cancelled { !self.unfinished_calls.is_empty() } else { self.must_retry() };
        must_retry || self.ownership.as_ref().zip(self.ending()).is_some_and(may_go_on)
    }
}

impl Ending {
    fn of(write: FinalWrite) -> Self {
        Self {
            entries: Vec::new(),
            failure: None,
            ends_a_failure: false,
            write,
            cause: None,
            is_premature: false,
            state: FinalWriteState::Unconfirmed,
        }
    }
}

impl Ownership {
    fn leave_or_release(&mut self, cause: Cause, has_effects: bool) -> FinalWrite {
        let write = self.claim.unless_cancelled(self.claim.after(cause, has_effects));
        if matches!(write, FinalWrite::Leave(status, _) if status.says_parked()) && !self.is_lost {
            self.report(Incident::Parked);
        }
        write
    }
}
