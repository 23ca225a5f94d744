//! What a guarded call tells the guarded work that made it.

use std::sync::Arc;

use tokio::time::Instant;

use crate::engine::run::{CallEnd, Origin};
use crate::engine::{ActiveAttempt, detached_limit};
use crate::error::Error;
use crate::format::RecordId;
use crate::instance::Context;

/// Asks the work that the task is running, if there is any, whether it may make a call.
pub(crate) fn begin_call() -> Result<Origin, Error> {
    let begin = |context: &Context| {
        let caller = context.attempt();
        caller.lock_run().begin_call(context.step(), caller.engine.shutdown.initialized())
    };
    Context::with_work(begin).unwrap_or(Ok(Origin::CALLER))
}

/// Tells the work that the task is running how a call ended. It does so when it is dropped, so that a panic or a
/// cancellation is seen too.
pub(crate) struct ReportOnDrop {
    callee: RecordId,
    /// The callee's, once its work has begun.
    pub(crate) attempt: Option<Arc<ActiveAttempt>>,
    pub(crate) state: CallState,
}

#[derive(PartialEq)]
pub(crate) enum CallState {
    /// A write is in flight, or the call was told to retry.
    Unfinished,
    /// Its work is running or has failed, so only its attempt can say.
    AsItsAttemptEnds,
    Finished,
    /// Its job is saved. The call is finished, and has had its effect.
    #[cfg_attr(not(feature = "recovery"), allow(dead_code))]
    Saved,
    Reported,
}

impl ReportOnDrop {
    pub(crate) fn new(callee: RecordId) -> Self {
        Self { callee, attempt: None, state: CallState::Unfinished }
    }

    /// Reports nothing, because another has reported this call.
    pub(crate) fn dismiss(mut self) {
        self.state = CallState::Reported;
    }
}

impl Drop for ReportOnDrop {
    fn drop(&mut self) {
        Context::with_work(|context| {
            let is_unfinished = match (&self.state, &self.attempt) {
                (CallState::Reported, _) => return,
                (CallState::AsItsAttemptEnds, Some(attempt)) => attempt.lock_run().is_unfinished(),
                (state, _) => !matches!(state, CallState::Finished | CallState::Saved),
            };
            let end = CallEnd { has_run: self.attempt.is_some() || self.state == CallState::Saved, is_unfinished };
            let caller = context.attempt();
            let failed = self.attempt.as_ref().filter(|_| self.state != CallState::Finished);
            let wait = failed.map(|attempt| attempt.lock_run().wait_for_caller());
            let mut run = caller.lock_run();
            run.end_call(context.step(), self.callee, end, caller.engine.shutdown.initialized());
            wait.inspect(|wait| run.retry_after(*wait, Instant::now().into_std()));
        });
        detached_limit::note_progress();
    }
}
