//! One call of a step: running its closure, and turning values into bytes and back. The attempt's `Run` decides the rest.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::crash::{self, Moment};
use super::error::StepError;
use super::handle::{RUNNING, Step};
use crate::engine::run::{Replay, Run, StepId, StepKind, StepResult, Task};
use crate::engine::{ActiveAttempt, detached_limit};
use crate::error::{ConfigError, Error};
use crate::format::journal::Progress;
use crate::function::codec::{Codec, MessagePack};
use crate::instance::{Context, Once, unsettled};
use crate::observe::{Event, StepOutcome};

const MAX_NAME_LEN: usize = 1024;

/// Counts the step and tells the attempt when it is dropped, so that a panic or a cancellation is seen too.
pub(super) struct StepCall {
    once: Once,
    pub(super) attempt: Arc<ActiveAttempt>,
    pub(super) id: StepId,
    name: Arc<str>,
    handle: Step,
    span: Span,
    outcome: StepOutcome,
    result: StepResult,
}

fn misuse(name: &str, problem: &str) -> Error {
    ConfigError::new("step", format!("{name:?} {problem}")).into()
}

impl StepCall {
    pub(super) fn new(name: &str, kind: StepKind) -> Result<Self, Error> {
        if name.len() > MAX_NAME_LEN {
            let start = &name[..name.floor_char_boundary(40)];
            return Err(misuse(start, &format!("starts a name of over {MAX_NAME_LEN} bytes")));
        }
        let context = Context::with_work(|context| (context.once.clone(), context.attempt().clone(), context.step()));
        let (once, attempt, outer) = context.ok_or_else(|| misuse(name, Run::OUTSIDE_WORK))?;
        let mut run = attempt.lock_run();
        let called = match outer {
            Some(outer) => Err(format!("is inside the step {:?}; call one after the other", run.step_name(outer))),
            None => run.call_step(name, kind, Instant::now().into_std()).map_err(str::to_owned),
        };
        let called = called.map(|id| (id, run.step_name(id)));
        drop(run);
        let (id, name) = called.map_err(|problem| {
            once.engine().monitor.emit(|| Event::Step { outcome: StepOutcome::Refused });
            misuse(name, &problem)
        })?;
        Ok(Self {
            span: tracing::info_span!("step", name = &*name, outcome = tracing::field::Empty),
            handle: Step::new(attempt.id.step_key(&attempt.fingerprint, &name)),
            once,
            attempt,
            id,
            name,
            outcome: StepOutcome::Refused,
            result: StepResult::Nothing,
        })
    }

    /// Returns what stands in for running the step, if anything does.
    pub(super) async fn start<E: StepError>(&mut self) -> Result<Option<Replay>, E> {
        self.attempt.perform(Task::start_step(self.id)).await.map_err(|error| self.refuse::<E>(error))?;
        Ok(self.attempt.lock_run().replay_of(self.id))
    }

    pub(super) fn replay<T: Serialize + DeserializeOwned, E: StepError>(&mut self, replay: Replay) -> Result<T, E> {
        // An error that the step gives every time is the better answer, since the work may have matched on it.
        let value = match replay.progress {
            Progress::Failed => None,
            progress => Some(decode(progress).map_err(|error| self.refuse::<E>(error))?),
        };
        self.outcome = StepOutcome::Replayed;
        let Some(value) = value.filter(|_| !replay.fails) else {
            self.result = StepResult::SavedFailure;
            return Err(self.deliver(Error::StepFailed((*self.name).into())));
        };
        self.result = StepResult::Value;
        Ok(value)
    }

    /// Runs the step's closure. Its future is boxed, like the store's, so that work with many steps fits the stack.
    pub(super) async fn effect<T, E: StepError, F>(&mut self, work: impl FnOnce(Step) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        self.outcome = StepOutcome::Failed;
        self.crash_point(Moment::BeforeEffect).map_err(|error| self.deliver::<E>(error))?;
        let handle = self.handle.clone();
        let work = Box::pin(async { work(handle).await });
        let context = Context::of_step(self.once.clone(), self.attempt.clone(), self.id);
        let output = RUNNING.scope(self.handle.clone(), context.over(work)).instrument(self.span.clone()).await;
        self.crash_point(Moment::BeforeSave).map_err(E::from_refusal)?;
        let value = output?;
        let checked = self.attempt.lock_run().check_value(self.id, self.handle.always_retries());
        checked.map(|()| value).map_err(|error| self.refuse(error))
    }

    fn crash_point(&self, moment: Moment) -> Result<(), Error> {
        crash::point(&self.once, (&self.name, &self.handle), moment)
    }

    /// Work that has no journal needs no bytes.
    pub(super) fn encode<T: Serialize + DeserializeOwned>(&self, value: &T) -> Progress {
        if !self.attempt.has_lease() {
            return Progress::Saved(Default::default());
        }
        let room = self.attempt.lock_run().room_for_value();
        let bytes = MessagePack.encode(value).ok().filter(|bytes| bytes.len() <= room);
        bytes.map_or(Progress::NotReplayable, |bytes| Progress::Saved(bytes.into()))
    }

    pub(super) async fn save(&self, progress: Progress) -> Result<(), Error> {
        self.attempt.lock_run().note_progress(self.id, progress);
        self.attempt.perform(Task::save_step(self.id)).await
    }

    /// Ends a step whose closure returned `value`. The work gets what was saved of it, as its retries will.
    pub(super) fn finish<T: Serialize + DeserializeOwned, E: StepError>(
        &mut self,
        saved: Result<(), Error>,
        progress: Progress,
        value: T,
    ) -> Result<T, E> {
        let value = saved.and_then(|()| if self.attempt.has_lease() { decode(progress) } else { Ok(value) });
        let value = value.map_err(|error| self.refuse::<E>(error))?;
        self.outcome = StepOutcome::Ran;
        self.result = StepResult::Value;
        self.crash_point(Moment::AfterSave).map_err(E::from_refusal)?;
        Ok(value)
    }

    /// Ends a step whose closure failed. The work gets that error, so a write that fails here is only repeated later.
    pub(super) async fn fail(&mut self) {
        self.attempt.lock_run().note_failure(self.id, self.handle.allows_retry());
        let _ = self.attempt.perform(Task::save_step(self.id)).await;
        // Steps that are awaited with this one get their first poll now, so that none seems to follow its failure.
        tokio::task::yield_now().await;
        self.result = StepResult::Failure;
    }

    pub(super) fn refuse<E: StepError>(&mut self, error: Error) -> E {
        let is_unknown = matches!(error, Error::OutcomeUnknown);
        self.outcome = if is_unknown { StepOutcome::OutcomeUnknown } else { StepOutcome::Refused };
        self.result = match &error {
            Error::Commit(cause) if !cause.is_timeout() => StepResult::FailedCommit,
            Error::Cancelled => StepResult::Refusal,
            _ if error.is_retryable() => StepResult::Refusal,
            _ if error.outcome().needs_operator() => StepResult::Unsettled,
            _ => StepResult::Misuse,
        };
        self.deliver(error)
    }

    fn deliver<E: StepError>(&self, error: Error) -> E {
        unsettled::deliver(self.attempt.record_id(), Some(&self.name), error, E::from_refusal)
    }
}

fn decode<T: Serialize + DeserializeOwned>(progress: Progress) -> Result<T, Error> {
    match progress {
        Progress::Saved(bytes) => MessagePack.decode(&bytes).map_err(Error::Codec),
        Progress::Begun => Err(Error::OutcomeUnknown),
        // The codec's own message may quote the value.
        _ => Err(Error::Codec("the step has run, but its value is too large or could not be encoded".into())),
    }
}

impl Drop for StepCall {
    fn drop(&mut self) {
        self.attempt.lock_run().end_step(self.id, self.result, self.handle.always_retries(), Instant::now().into_std());
        detached_limit::note_progress();
        self.span.record("outcome", self.outcome.as_str());
        tracing::debug!(parent: &self.span, "idempotency step ended");
        self.once.engine().monitor.emit(|| Event::Step { outcome: self.outcome });
    }
}
