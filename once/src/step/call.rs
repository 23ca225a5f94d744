//! One call of a step: its checks, its replay, and saving its result.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::Step;
use super::crash::{self, Moment};
use crate::engine::{Attempt, Exit, JournalWriter, Obstacle, Plan, PlannedCall, StepMode, detached_limit};
use crate::error::{ConfigError, Error};
use crate::format::journal::{Progress, StepEnd};
use crate::function::codec::{Codec, MessagePack};
use crate::instance::unsettled::{self, Call};
use crate::instance::{Context, NameInUse, StepContext, StepNames};
use crate::observe::{Event, StepOutcome};
use crate::store::StoreError;

const MAX_STEPS: usize = 1000;
const MAX_SAVED_BYTES: usize = 1 << 20;
const MAX_NAME_LEN: usize = 1024;
/// Values and failures together. A loop can fail without end under a few names.
const MAX_PATH_LEN: usize = 10_000;
/// A step that was cancelled stays pending for twice as long as it did then, and for this much more.
const STALL_MARGIN: Duration = Duration::from_secs(1);

tokio::task_local! {
    /// The step whose closure is running, and the work that it is part of.
    static RUNNING: (Arc<str>, Arc<StepNames>, Step);
}

pub(super) fn running_step() -> Option<Step> {
    RUNNING.try_with(|(.., step)| step.clone()).ok()
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Guarantee {
    AtLeastOnce,
    AtMostOnce,
}

/// What stands in for running a step.
pub(super) struct Replay {
    progress: Progress,
    /// Whether this call gets a saved failure, even if a later one succeeded.
    fails: bool,
}

/// Counts the step and tells the path when it is dropped, so that a panic or a cancellation is seen too.
pub(super) struct StepCall {
    pub(super) context: StepContext,
    pub(super) name: NameInUse,
    pub(super) step: Step,
    guarantee: Guarantee,
    span: Span,
    outcome: StepOutcome,
    /// Set once the journal has been told of this call, with the time of that.
    planned: Option<(PlannedCall, Instant)>,
    /// `None` until the work is given a result. If it stays so, the work stopped waiting.
    exit: Option<Exit>,
    /// Whether the journal knew the step before this call.
    was_known: bool,
}

fn misuse(name: &str, problem: &str) -> Error {
    ConfigError::new("step", format!("{name:?} {problem}")).into()
}

impl StepCall {
    pub(super) fn new(name: &str, guarantee: Guarantee) -> Result<Self, Error> {
        const OUTSIDE: &str = "is outside guarded work; call it from the task of an `#[idempotent]` handler or \
            function, of a route under `IdempotencyLayer`, or of `execute`, and not from a spawned task or a response's stream";
        if name.len() > MAX_NAME_LEN {
            let start = &name[..name.floor_char_boundary(40)];
            return Err(misuse(start, &format!("starts a name of over {MAX_NAME_LEN} bytes")));
        }
        let context = Context::for_step().ok_or_else(|| misuse(name, OUTSIDE))?;
        let outer = RUNNING.try_with(|(outer, names, _)| Arc::ptr_eq(names, &context.names).then(|| outer.clone()));
        let in_use = match (&context.mode, outer.ok().flatten()) {
            (StepMode::Outside, _) => Err(OUTSIDE.to_owned()),
            (StepMode::Journaled(attempt), _) if attempt.is_over() => Err(OUTSIDE.to_owned()),
            (StepMode::InTransaction, _) => {
                Err("is under `transaction`; remove that option, and make those writes in `step_in_transaction`".into())
            }
            (_, Some(outer)) => Err(format!("is inside the step {outer:?}; call one after the other")),
            _ => context.names.take(name).ok_or("has already run, or is running; give each step its own name".into()),
        };
        let in_use = in_use.map_err(|problem| {
            context.once.engine().monitor.emit(|| Event::Step { outcome: StepOutcome::Refused });
            misuse(name, &problem)
        })?;
        let span = tracing::info_span!("step", name, outcome = tracing::field::Empty);
        let (id, fingerprint) = context.key.unwrap_or_else(|| context.names.stand_in_key());
        let (step, outcome) = (Step::new(id.step_key(&fingerprint, name)), StepOutcome::Refused);
        Ok(Self { context, name: in_use, step, guarantee, span, outcome, planned: None, exit: None, was_known: false })
    }

    /// Returns what stands in for running the step, if anything does.
    pub(super) async fn start<E: From<Error>>(&mut self) -> Result<Option<Replay>, E> {
        let replay = self.replay_or_begin().await.map_err(|error| self.refuse::<E>(error))?;
        self.note_retry(false);
        Ok(replay)
    }

    async fn replay_or_begin(&mut self) -> Result<Option<Replay>, Error> {
        let name = &self.name.name;
        let StepMode::Journaled(attempt) = &self.context.mode else {
            return if self.context.names.count() > MAX_STEPS { Err(too_many(name)) } else { Ok(None) };
        };
        // Before anything is awaited, so that the path has the calls in the work's own order.
        let journal = attempt.writer();
        attempt.note_obstacle(|last| if last == Obstacle::SavedFailure { Obstacle::None } else { last });
        let mut call = journal.call(name);
        self.planned = Some((call, Instant::now()));
        if self.name.commit_number.is_some() {
            Box::pin(journal.reload(name)).await?;
        }
        let progress = journal.read(|journal| journal.get(name).cloned());
        self.was_known = progress.is_some();
        let progress = progress.unwrap_or(Progress::Failed);
        if call.plan == Plan::Run && progress != Progress::Failed {
            // A commit whose reply was lost has happened.
            call.plan = Plan::Replay;
        }
        if journal.is_unconfirmed(name) && call.plan != Plan::Run {
            journal.catch_up().await?;
        }
        match call.plan {
            Plan::Stall(after) => stall(attempt, after * 2 + STALL_MARGIN).await?,
            _ => journal.wait_for_turn(call).await,
        }
        if call.plan != Plan::Run {
            return Ok(Some(Replay { progress, fails: call.plan != Plan::Replay }));
        }
        attempt.check_shutdown()?;
        self.begin(journal, call).await?;
        self.note_obstacle(Obstacle::None);
        Ok(None)
    }

    async fn begin(&self, journal: JournalWriter<'_>, call: PlannedCall) -> Result<(), Error> {
        let name = &*self.name.name;
        journal.catch_up().await?;
        if call.follows_a_refusal {
            return Err(StoreError::new("an earlier step was told to retry, so no other starts in this attempt").into());
        }
        if journal.path_len() >= MAX_PATH_LEN {
            return Err(misuse(name, &format!("is past the limit of {MAX_PATH_LEN} results and failures for a key")));
        }
        journal.save_path().await?;
        let (steps, bytes) = journal.read(|journal| (journal.step_count(), journal.saved_bytes()));
        match self.guarantee {
            _ if steps >= MAX_STEPS && !self.was_known => return Err(too_many(name)),
            _ if bytes >= MAX_SAVED_BYTES => {
                return Err(misuse(name, "is past the limit of 1 MiB of results for a key"));
            }
            Guarantee::AtLeastOnce => journal.mention(name),
            Guarantee::AtMostOnce => journal.begin(name).await?,
        }
        Ok(())
    }

    pub(super) fn replay<T: Serialize + DeserializeOwned, E: From<Error>>(&mut self, replay: Replay) -> Result<T, E> {
        // An error that the step gives every time is the better answer, since the work may have matched on it.
        let value = match replay.progress {
            Progress::Failed => None,
            progress => Some(decode(progress).map_err(|error| self.refuse::<E>(error))?),
        };
        self.outcome = StepOutcome::Replayed;
        let Some(value) = value.filter(|_| !replay.fails) else {
            self.note_obstacle(Obstacle::SavedFailure);
            return Err(self.deliver(Error::StepFailed((*self.name.name).into())));
        };
        (self.name.has_succeeded, self.exit) = (true, Some(Exit::With(StepEnd::Value)));
        Ok(value)
    }

    /// Runs the step's closure. Its future is boxed, like the store's, so that work with many steps fits the stack.
    pub(super) async fn effect<T, E: From<Error>, F>(&mut self, work: impl FnOnce(Step) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        self.outcome = StepOutcome::Failed;
        crash::point(self, Moment::BeforeEffect).map_err(|error| self.deliver::<E>(error))?;
        let running = (self.name.name.clone(), self.context.names.clone(), self.step.clone());
        let work = Box::pin(RUNNING.sync_scope(running.clone(), || work(self.step.clone())));
        let output = RUNNING.scope(running, work).instrument(self.span.clone()).await;
        crash::point(self, Moment::BeforeSave)?;
        output
    }

    pub(super) fn encode<T: Serialize + DeserializeOwned>(&self, value: &T) -> Progress {
        let StepMode::Journaled(attempt) = &self.context.mode else { return Progress::Saved(Default::default()) };
        // Each step starts below the limit. Twice that bounds what steps that run side by side can add.
        let room = MAX_SAVED_BYTES.min((2 * MAX_SAVED_BYTES).saturating_sub(attempt.saved_bytes()));
        let bytes = MessagePack.encode(value).ok().filter(|bytes| bytes.len() <= room);
        bytes.map_or(Progress::NotReplayable, |bytes| Progress::Saved(bytes.into()))
    }

    pub(super) async fn save(&self, progress: Progress) -> Result<(), Error> {
        let StepMode::Journaled(attempt) = &self.context.mode else { return Ok(()) };
        attempt.writer().save(&self.name.name, progress).await
    }

    /// Ends a step whose closure returned `value`. The work gets what was saved of it, as its retries will.
    pub(super) fn finish<T: Serialize + DeserializeOwned, E: From<Error>>(
        &mut self,
        saved: Result<(), Error>,
        progress: Progress,
        value: T,
    ) -> Result<T, E> {
        let value = saved.and_then(|()| if self.planned.is_some() { decode(progress) } else { Ok(value) });
        let value = value.map_err(|error| self.refuse::<E>(error))?;
        (self.outcome, self.name.has_succeeded, self.exit) = (StepOutcome::Ran, true, Some(Exit::With(StepEnd::Value)));
        crash::point(self, Moment::AfterSave)?;
        Ok(value)
    }

    /// Ends a step whose closure failed. Its error is what the work gets, so a write that fails waits for a later one.
    pub(super) async fn fail(&mut self) {
        let StepMode::Journaled(attempt) = &self.context.mode else { return };
        let may_run_again = match self.guarantee {
            // A step that keeps failing needs only one entry.
            Guarantee::AtLeastOnce => !self.was_known,
            Guarantee::AtMostOnce => self.step.allows_retry(),
        };
        if may_run_again {
            let _ = attempt.writer().save(&self.name.name, Progress::Failed).await;
        }
        // Steps that are awaited with this one get their first poll now, so that none seems to follow its failure.
        tokio::task::yield_now().await;
        self.exit = Some(Exit::With(StepEnd::Failure));
    }

    pub(super) fn refuse<E: From<Error>>(&mut self, error: Error) -> E {
        let is_unknown = matches!(error, Error::OutcomeUnknown);
        self.outcome = if is_unknown { StepOutcome::OutcomeUnknown } else { StepOutcome::Refused };
        self.exit = Some(match error {
            // It is refused the same way in every attempt.
            Error::Config(_) => Exit::Unrecorded,
            _ if error.is_retryable() => Exit::Refused,
            _ => Exit::With(StepEnd::Failure),
        });
        self.note_obstacle(if error.outcome().needs_operator() { Obstacle::UnsettledStep } else { Obstacle::None });
        self.note_retry(error.is_retryable());
        self.deliver(error)
    }

    fn deliver<E: From<Error>>(&self, error: Error) -> E {
        unsettled::deliver(self.context.key.map(|(id, _)| id), Some(&self.name.name), error, E::from)
    }

    fn note_obstacle(&self, obstacle: Obstacle) {
        if let StepMode::Journaled(attempt) = &self.context.mode {
            attempt.note_obstacle(|_| obstacle);
        }
    }

    /// If the work fails after a step was told to retry, that failure is not final.
    fn note_retry(&self, must_retry: bool) {
        Context::note_call(Call::Step(self.name.name.clone()), must_retry);
    }
}

fn too_many(name: &str) -> Error {
    misuse(name, &format!("is past the limit of {MAX_STEPS} steps for a key"))
}

fn decode<T: Serialize + DeserializeOwned>(progress: Progress) -> Result<T, Error> {
    match progress {
        Progress::Saved(bytes) => MessagePack.decode(&bytes).map_err(Error::Codec),
        Progress::Begun => Err(Error::OutcomeUnknown),
        // The codec's own message may quote the value.
        _ => Err(Error::Codec("the step has run, but its value is too large or could not be encoded".into())),
    }
}

/// Sleeps on the background runtime's timer, since the work's runtime may have none.
async fn stall(attempt: &Attempt, duration: Duration) -> Result<(), Error> {
    let sleep = {
        let runtime = attempt.engine.runtime()?;
        let _entered = runtime.enter();
        tokio::time::sleep(duration)
    };
    sleep.await;
    Ok(())
}

impl Drop for StepCall {
    fn drop(&mut self) {
        if let (StepMode::Journaled(attempt), Some((call, called_at))) = (&self.context.mode, self.planned) {
            let exit = match self.exit.unwrap_or_else(|| Exit::With(StepEnd::Cancelled(called_at.elapsed()))) {
                _ if matches!(call.plan, Plan::Fail | Plan::Stall(_)) => Exit::Unrecorded,
                Exit::With(StepEnd::Failure | StepEnd::Cancelled(_)) if self.step.always_retries() => Exit::Unrecorded,
                exit => exit,
            };
            attempt.writer().exit(&self.name.name, call, exit);
        }
        detached_limit::note_progress();
        self.span.record("outcome", self.outcome.as_str());
        tracing::debug!(parent: &self.span, "idempotency step ended");
        self.context.once.engine().monitor.emit(|| Event::Step { outcome: self.outcome });
    }
}
