//! What an attempt at work with `recover` keeps and logs of its failure, and how long the next one waits.

use std::time::{Duration, Instant};

use super::state::{Obstacle, Run};
use super::steps::FAN_OUT;
use super::task::{FailureReport, WorkError};
use crate::engine::key::{Cause, FinalWrite};

impl Run {
    #[cfg(any(feature = "recovery", test))]
    pub(crate) fn note_error(&mut self, error: WorkError) {
        self.error = Some(Box::new(WorkError { has_caller: error.has_caller && !self.is_unattended, ..error }));
    }

    /// Notes the least wait before the next attempt, if this one fails.
    pub(crate) fn retry_after(&mut self, wait: Duration, now: Instant) {
        self.retry_after = self.retry_after.max(wait);
        if let Some(ownership) = &mut self.ownership {
            let elapsed = ownership.began_at.map_or(Duration::ZERO, |began| now.saturating_duration_since(began));
            ownership.claim = ownership.claim.waiting(self.retry_after, elapsed);
        }
    }

    /// The wait counts from the attempt's end, so it is limited again then.
    pub(crate) fn limit_wait(&mut self, now: impl FnOnce() -> Instant) {
        if !self.retry_after.is_zero() {
            self.retry_after(Duration::ZERO, now());
        }
    }

    /// What a caller must wait too after this attempt has failed, since its own retry would call this work again.
    pub(crate) fn wait_for_caller(&self) -> Duration {
        self.retry_after
    }

    /// What there is to report of an attempt that ends with `write`. Being handed over or cancelled is no failure.
    pub(super) fn failure_report(&mut self, cause: Cause, write: &FinalWrite) -> Option<Box<FailureReport>> {
        let ownership = self.ownership.as_ref().filter(|ownership| ownership.claim.status.recovers())?;
        if matches!(self.obstacle, Obstacle::Shutdown | Obstacle::Cancelled) {
            return None;
        }
        // Work can ignore a limit, or hide it in an error of its own.
        let own = self.error.take().filter(|_| cause != Cause::StepLimit);
        let error = own.map_or_else(|| self.error_for(cause), |error| *error);
        let keep_for = match write {
            FinalWrite::Leave(_, due_in) if !ownership.is_lost => Some(ownership.claim.expiry_after(*due_in)),
            _ => None,
        };
        let step = self.steps.as_ref().and_then(|steps| Some(steps.table[steps.failed?].name.to_string()));
        Some(Box::new(FailureReport { error, attempt: ownership.claim.status.attempts, step, keep_for }))
    }

    /// Stands in for the error of work that gave none.
    fn error_for(&self, cause: Cause) -> WorkError {
        let message = match cause {
            Cause::Timeout => "no step or guarded call ended within `detached_limit`",
            Cause::Cancellation => "the attempt was dropped while its work ran",
            Cause::Panic => "the work panicked",
            Cause::Stopped => "a step or a guarded call has to be made again",
            Cause::StepLimit => &format!("it has more steps, or larger results, than one key holds; {FAN_OUT}"),
            Cause::Failure | Cause::UnsettledStep | Cause::Shutdown => "the work gave no final result",
        };
        let has_caller = !self.is_unattended && !matches!(cause, Cause::Timeout | Cause::Cancellation);
        WorkError { message: message.into(), body: String::new(), has_caller }
    }
}
