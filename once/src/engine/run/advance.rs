//! The next action of each task.

use std::time::{Duration, Instant};

use super::ownership::Ownership;
use super::path::Path;
use super::state::{Obstacle, Run, RunPhase, Steps};
use super::step_table::{Blocker, OpenStep, Plan, StepId, StepKind, StepPhase, StepTable};
use super::steps::{FAN_OUT, MAX_SAVED_BYTES};
use super::task::{Action, Goal, Holder, Now, OwnershipCheck, Reply, Sent, StartStage, Task};
use crate::error::{ConfigError, Error, StoreError};
use crate::format::journal::{Journal, Progress};

const MAX_STEPS: usize = 1000;
/// Values and failures together. A loop can fail without end under a few names.
const MAX_PATH_LEN: usize = 10_000;
/// A step that was cancelled stays pending for twice as long as it did then, and for this much more.
const STALL_MARGIN: Duration = Duration::from_secs(1);

/// `None` if the task has only moved on, to another stage or to an ownership check.
type Next = Result<Option<Action>, Error>;

const DONE: Next = Ok(Some(Action::Done(Ok(()))));

impl Run {
    /// Takes the reply to a task's last action, and gives its next one.
    #[inline]
    pub(crate) fn advance(&mut self, task: &mut Task, reply: Reply, now: Now) -> Action {
        match reply {
            Reply::None => {}
            Reply::Applied => self.note_answer(task, Ok(())),
            Reply::Refused(Some(Holder::Cancelled)) => self.note_cancel(task),
            Reply::Refused(holder) => self.note_answer(task, Err(holder)),
            Reply::Journal(journal) => self.note_journal(task, &journal),
        }
        loop {
            match self.next(task, now) {
                Ok(None) => {}
                Ok(Some(action)) => return action,
                Err(error) => {
                    // Only a limit is a configuration error here.
                    if matches!(error, Error::Config(_)) && self.claim().is_some_and(|claim| claim.status.recovers()) {
                        self.set_obstacle(Obstacle::StepLimit);
                    }
                    return Action::Done(Err(error));
                }
            }
        }
    }

    /// The attempt goes on as the key's new owner, and sends the write again.
    fn note_cancel(&mut self, task: &mut Task) {
        let Some(ownership) = &mut self.ownership else { return };
        ownership.claim = ownership.claim.cancelled();
        if let RunPhase::Ending(ending) = &mut self.phase {
            ending.write = ownership.claim.unless_cancelled(ending.write.clone());
        }
        let was_renewal = matches!(task.sent, Sent::Renewal { .. } | Sent::Reclaim { .. });
        // A renewal that outlasts its attempt must not make the key run again.
        task.check = (was_renewal && ownership.is_renewed).then_some(OwnershipCheck::Renew);
        task.sent = Sent::Nothing;
    }

    /// `Err` is a refusal, with the key's holder.
    fn note_answer(&mut self, task: &mut Task, answer: Result<(), Option<Holder>>) {
        let Some(ownership) = &mut self.ownership else { return };
        let holder = answer.map_or_else(|holder| holder, |()| Some(Holder::ThisAttempt));
        ownership.holder = holder.unwrap_or(ownership.holder);
        let is_own = holder == Some(Holder::ThisAttempt);
        match std::mem::replace(&mut task.sent, Sent::Nothing) {
            Sent::Renewal { at } if answer.is_ok() => task.note_ownership(ownership, at),
            Sent::Reclaim { at } if is_own => task.note_ownership(ownership, at),
            Sent::Renewal { .. } if holder.is_none() && ownership.is_renewed && task.goal != Goal::Prepare => {
                task.check = Some(OwnershipCheck::Reclaim);
            }
            Sent::Renewal { .. } | Sent::Reclaim { .. } => {
                // A renewal is refused too if the attempt's own completion got there first. That is no loss.
                if !is_own && ownership.is_renewed && task.goal == Goal::Renew {
                    ownership.report_loss();
                }
                task.check = Some(OwnershipCheck::Failed);
            }
            // The store may have lost the key, which can then be taken back.
            Sent::Step { .. } | Sent::Path(_) if answer.is_err() => {
                let has_retried = std::mem::replace(&mut task.has_retried, true);
                task.check = Some(if has_retried { OwnershipCheck::Failed } else { OwnershipCheck::Renew });
            }
            Sent::Step { step, revision } => {
                task.note_entry(ownership);
                self.steps_mut().table.confirm(step, revision);
            }
            Sent::Path(items) => {
                task.note_entry(ownership);
                self.steps_mut().path.confirm(items);
            }
            Sent::LastEntry => self.note_last_entry(),
            Sent::FinalWrite => self.note_final_answer(task, answer),
            Sent::Nothing => {}
        }
    }

    fn note_journal(&mut self, task: &Task, journal: &Journal) {
        if let Goal::StartStep(step, _) = task.goal {
            let table = &mut self.steps_mut().table;
            journal.get(&table[step].name).inspect(|progress| table.set_progress(step, (*progress).clone()));
            return;
        }
        let mut table = StepTable::of(journal);
        let path = Path::of(&journal.path, &mut table);
        self.steps = Some(Box::new(Steps { table, path, ..Steps::default() }));
        // Steps can arrive between reading a key and taking it over.
        let has_steps = self.has_steps();
        self.ownership.iter_mut().for_each(|ownership| ownership.resumes |= has_steps);
    }

    fn next(&mut self, task: &mut Task, now: Now) -> Next {
        let Some(ownership) = &mut self.ownership else {
            return if let Goal::StartStep(step, _) = task.goal { self.start_unsaved_step(step) } else { DONE };
        };
        if let Some(check) = task.check.take() {
            return check_ownership(ownership, self.steps.as_deref_mut(), task, check, now.time);
        }
        match task.goal {
            Goal::Prepare if ownership.claim.status.attempts > 1 && self.steps.is_none() => {
                Ok(Some(Action::ReadJournal))
            }
            // If the claim's answer was slow, the lease may have lapsed and been taken over.
            Goal::Prepare if ownership.is_stale(now.time) && !task.has_renewed => task.renew_once(),
            Goal::Prepare if ownership.may_have_lapsed(now.time) => Err(Error::InProgress),
            Goal::Prepare => {
                self.phase = RunPhase::Working;
                DONE
            }
            Goal::Renew | Goal::ConfirmOwnership if !task.has_renewed => task.renew_once(),
            Goal::Renew | Goal::ConfirmOwnership | Goal::Reached => DONE,
            Goal::StartStep(step, stage) => self.start_step(task, step, stage, now),
            Goal::SaveStep(step) => self.steps_mut().write_if_unconfirmed(task, step).map_or(DONE, act),
            Goal::SavePath => {
                let steps = self.steps_mut();
                let Some(items) = steps.path.unconfirmed() else { return DONE };
                task.sent = Sent::Path(items.clone());
                let (number, entry) = steps.path_entry(items);
                act(Action::Append(number, entry))
            }
            Goal::End => self.next_last_write(task).map_or(DONE, act),
            Goal::ReleaseReclaimedKey => {
                task.goal = Goal::Reached;
                self.release_of_reclaimed_key().map(Action::Write).map_or(DONE, act)
            }
        }
    }

    /// A step of work that has no key just runs.
    fn start_unsaved_step(&mut self, step: StepId) -> Next {
        let steps = self.steps_mut();
        let Some(call) = steps.table[step].call else { return DONE };
        if call.blocked_by.is_some() {
            return Err(call.refusal());
        }
        steps.check_limits(step, call)?;
        steps.table.set_progress(step, Progress::Failed);
        DONE
    }

    fn start_step(&mut self, task: &mut Task, step: StepId, stage: StartStage, now: Now) -> Next {
        let (Some(ownership), Some(steps)) = (&self.ownership, &mut self.steps) else { return DONE };
        let Some(call) = steps.table[step].call else { return DONE };
        match stage {
            StartStage::ReadCommit => {
                task.enter(step, StartStage::Plan);
                Ok(steps.table[step].commit_number.map(|_| Action::ReadJournal))
            }
            StartStage::Plan => {
                let row = &mut steps.table[step];
                let has_result = !matches!(row.progress, None | Some(Progress::Failed));
                // A commit whose reply was lost may have happened.
                let plan = if call.plan == Plan::Execute && has_result { Plan::Replay } else { call.plan };
                row.call = Some(OpenStep { plan, ..call });
                if plan != Plan::Execute && (ownership.is_lost || steps.table.is_unconfirmed(step)) {
                    task.check = ownership.check_before_step(now.time);
                    return task.move_to(step, StartStage::SaveBeforeReplay);
                }
                task.move_to(step, StartStage::WaitForTurn)
            }
            StartStage::SaveBeforeReplay => match steps.write_again(task) {
                Some(append) => act(append),
                None => task.move_to(step, StartStage::WaitForTurn),
            },
            StartStage::WaitForTurn => {
                task.enter(step, StartStage::Admit);
                Ok(match call.plan {
                    Plan::Stall(after) => Some(Action::Sleep(after * 2 + STALL_MARGIN)),
                    _ => steps
                        .path
                        .is_first(call.order)
                        .map(|is_first| Action::WaitForTurn { order: call.order, is_first }),
                })
            }
            StartStage::Admit if call.plan != Plan::Execute => DONE,
            StartStage::Admit => {
                task.check = ownership.check_before_step(now.time);
                self.check_shutdown(now.is_shutting_down)?;
                task.move_to(step, StartStage::SaveEarlierSteps)
            }
            StartStage::SaveEarlierSteps => match steps.write_again(task) {
                Some(append) => act(append),
                None if ownership.claim.status.retries.is_cancelled => self.check_cancel().map(|()| None),
                None if call.blocked_by.is_some() => Err(call.refusal()),
                None if steps.path.len() >= MAX_PATH_LEN => {
                    Err(steps.past_limit(step, &format!("{MAX_PATH_LEN} results and failures")))
                }
                None => task.move_to(step, StartStage::SavePath),
            },
            StartStage::SavePath if steps.path.unconfirmed().is_some() => act(Action::SavePath),
            StartStage::SavePath => task.move_to(step, StartStage::Begin),
            StartStage::SaveBeginning if steps.table.is_unconfirmed(step) => Ok(steps.write_if_unconfirmed(task, step)),
            StartStage::Begin | StartStage::SaveBeginning if ownership.claim.status.retries.is_cancelled => {
                self.check_cancel().map(|()| None)
            }
            StartStage::Begin | StartStage::SaveBeginning if ownership.may_have_lapsed(now.time) => {
                match task.has_renewed {
                    false => task.renew_once(),
                    true => Err(StoreError::new("renewing the lease took longer than the lease lasts").into()),
                }
            }
            // The error is one to retry, so that the work cannot go on from it. The retry finds the key parked.
            StartStage::Begin | StartStage::SaveBeginning if ownership.is_past_resuming(now.time) => {
                Err(StoreError::new("`resume_within` has passed, so no more steps start").into())
            }
            StartStage::Begin if call.kind == StepKind::AtMostOnce => {
                steps.check_limits(step, call)?;
                steps.table.set_unconfirmed_progress(step, Progress::Begun);
                steps.table[step].call = Some(OpenStep { phase: StepPhase::Beginning, ..call });
                task.move_to(step, StartStage::SaveBeginning)
            }
            StartStage::Begin | StartStage::SaveBeginning => {
                if stage == StartStage::Begin {
                    steps.check_limits(step, call)?;
                    // This needs no write. If the work fails from here on, its key stays bound to its input.
                    steps.table.set_progress(step, Progress::Failed);
                }
                steps.table[step].call = Some(OpenStep { phase: StepPhase::Running, ..call });
                self.set_obstacle(Obstacle::None);
                DONE
            }
        }
    }
}

fn act(action: Action) -> Next {
    Ok(Some(action))
}

fn check_ownership(
    ownership: &mut Ownership,
    steps: Option<&mut Steps>,
    task: &mut Task,
    check: OwnershipCheck,
    now: Instant,
) -> Next {
    match (check, task.goal) {
        (OwnershipCheck::Renew, goal) if goal == Goal::Renew || !ownership.is_lost => {
            task.sent = Sent::Renewal { at: now };
            act(Action::Write(ownership.claim.renew()))
        }
        (OwnershipCheck::Reclaim, _) => {
            ownership.report_loss();
            if let Some(steps) = steps {
                steps.table.mark_all_unconfirmed();
                steps.path.mark_unconfirmed();
            }
            task.sent = Sent::Reclaim { at: now };
            act(Action::Write(ownership.claim.insert(ownership.input.clone())))
        }
        // Work without steps may still answer its caller, and the final write finds out for itself.
        (_, Goal::Renew | Goal::End) => Ok(None),
        (_, Goal::Prepare) => Err(Error::InProgress),
        // The key is another's, so to this caller it is in progress.
        _ => {
            ownership.is_lost = true;
            ownership.report_loss();
            Err(Error::InProgress)
        }
    }
}

impl OpenStep {
    /// What a step gets that is blocked.
    fn refusal(self) -> Error {
        if self.blocked_by < Some(Blocker::UnfinishedCall) {
            return StoreError::new("an earlier step was told to retry, so no other starts in this attempt").into();
        }
        Error::InProgress
    }
}

impl Task {
    fn enter(&mut self, step: StepId, stage: StartStage) {
        self.goal = Goal::StartStep(step, stage);
        self.has_renewed = false;
    }

    fn move_to(&mut self, step: StepId, stage: StartStage) -> Next {
        self.enter(step, stage);
        Ok(None)
    }

    fn renew_once(&mut self) -> Next {
        self.check = Some(OwnershipCheck::Renew);
        self.has_renewed = true;
        Ok(None)
    }

    /// Only a step's own renewal shows that the key is the attempt's when that step starts, so one in the background is not noted.
    fn note_ownership(&self, ownership: &mut Ownership, sent_at: Instant) {
        if self.goal != Goal::Renew {
            ownership.note_renewal(sent_at);
        }
    }

    /// The store took an entry, so the key is this attempt's as of now.
    fn note_entry(&mut self, ownership: &mut Ownership) {
        ownership.has_waited = false;
        self.has_retried = false;
    }
}

impl Steps {
    fn write_if_unconfirmed(&mut self, task: &mut Task, step: StepId) -> Option<Action> {
        self.table.is_unconfirmed(step).then(|| {
            task.sent = Sent::Step { step, revision: self.table[step].revision };
            let (number, entry) = self.step_entry(step);
            Action::Append(number, entry)
        })
    }

    /// The write of an entry whose first write failed, or that the store has lost.
    fn write_again(&mut self, task: &mut Task) -> Option<Action> {
        self.write_if_unconfirmed(task, self.table.next_to_write_again()?)
    }

    fn check_limits(&self, step: StepId, call: OpenStep) -> Result<(), Error> {
        if self.table.begun() >= MAX_STEPS && !call.was_known {
            return Err(self.past_limit(step, &format!("{MAX_STEPS} steps")));
        }
        if self.table.saved_bytes() >= MAX_SAVED_BYTES {
            return Err(self.past_limit(step, "1 MiB of results"));
        }
        Ok(())
    }

    fn past_limit(&self, step: StepId, limit: &str) -> Error {
        let name = &self.table[step].name;
        ConfigError::new("step", format!("{name:?} is past the limit of {limit} for a key; {FAN_OUT}")).into()
    }
}
