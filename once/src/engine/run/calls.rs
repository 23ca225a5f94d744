//! The guarded calls that the work makes.
//!
//! A call that is unfinished may still succeed, so the work must not undo anything for it. No later step starts, and
//! no failure is saved for the step around it.

use super::state::{Mode, Origin, Run, RunPhase};
use super::step_table::{Blocker, StepId, StepKind};
use crate::error::Error;
use crate::format::RecordId;

/// How a guarded call ended for the work that made it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct CallEnd {
    /// Whether its work began, or was saved as a job.
    pub(crate) has_run: bool,
    /// Whether it may still succeed.
    pub(crate) is_unfinished: bool,
}

impl Run {
    /// Notes that the work makes a guarded call, in this step if any.
    ///
    /// A shutdown hands the work over here, unless the step is at most once: that could not run again.
    pub(crate) fn begin_call(&mut self, step: Option<StepId>, is_shutting_down: bool) -> Result<Origin, Error> {
        let kind = self.kind_of(step);
        let is_boundary = matches!(self.phase, RunPhase::Working) && kind != Some(StepKind::AtMostOnce);
        self.check_shutdown(is_shutting_down && is_boundary)?;
        // A step that is running may end, and may need its call for that.
        if step.is_none() && is_boundary {
            self.check_cancel()?;
        }
        // A caller that holds a connection must not wait without limit for a second one: all such callers could be waiting.
        let holds_connection = self.mode == Mode::Transaction || kind == Some(StepKind::Transactional);
        Ok(Origin {
            is_part_of_running_work: true,
            may_stop_at_shutdown: self.stops_at_shutdown && is_boundary,
            is_unattended: self.is_unattended && !holds_connection,
        })
    }

    pub(crate) fn end_call(&mut self, step: Option<StepId>, callee: RecordId, end: CallEnd, is_shutting_down: bool) {
        self.has_called |= end.has_run || end.is_unfinished;
        if end.is_unfinished {
            self.unfinished_calls.insert((step, callee));
            // The callee may have been handed over, and its caller then goes with it.
            let _ = self.check_shutdown(is_shutting_down);
        } else {
            self.unfinished_calls.remove(&(step, callee));
            self.unfinished_calls.remove(&(None, callee));
        }
    }

    /// Whether a call that was made in this step is unfinished, or with `None` one that was made between steps.
    pub(super) fn has_unfinished_call(&self, step: Option<StepId>) -> bool {
        let first = self.unfinished_calls.range((step, RecordId::from_bytes([0; 32]))..).next();
        first.is_some_and(|(made_in, _)| *made_in == step)
    }

    /// Notes that a step's closure returned a value. With an unfinished call in the step, the value may say that the call
    /// failed, so it is not saved. A step with `always_retry` is exempt, since the work undoes nothing for it.
    pub(crate) fn check_value(&mut self, step: StepId, always_retries: bool) -> Result<(), Error> {
        if always_retries || !self.has_unfinished_call(Some(step)) {
            return Ok(());
        }
        self.steps_mut().table[step].call.iter_mut().for_each(|call| call.blocked_by = Some(Blocker::UnfinishedCall));
        Err(Error::InProgress)
    }

    fn kind_of(&self, step: Option<StepId>) -> Option<StepKind> {
        Some(self.steps.as_ref()?.table[step?].call?.kind)
    }
}
