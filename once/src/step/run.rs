//! One call of a step: its checks, its replay, and saving its result.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::{Instrument, Span};

use super::Step;
use super::crash::{self, Moment};
use crate::codec::{Codec, MessagePack};
use crate::engine::{JournalWriter, StepMode};
use crate::format::journal::Progress;
use crate::instance::{Context, NameInUse, StepContext, StepNames, unsettled};
use crate::observe::{Event, StepOutcome};
use crate::{ConfigError, Error, Namespace, RecordId};

const MAX_STEPS: usize = 1000;
const MAX_SAVED_BYTES: usize = 1 << 20;
const MAX_NAME_LEN: usize = 1024;

tokio::task_local! {
    /// The step whose closure is running, and the work that it is part of.
    static RUNNING: (Arc<str>, Arc<StepNames>);
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Guarantee {
    AtLeastOnce,
    AtMostOnce,
}

pub(super) async fn run<T: Serialize + DeserializeOwned, E: From<Error>, F: Future<Output = Result<T, E>>>(
    name: String,
    guarantee: Guarantee,
    work: impl FnOnce(Step) -> F,
) -> Result<T, E> {
    let mut call = StepCall::new(&name)?;
    if let Some(progress) = Box::pin(call.start(guarantee)).await? {
        return Ok(call.replay(progress)?);
    }
    let (id, fingerprint) = call.context.key.unwrap_or_else(|| call.context.names.stand_in_key());
    let step = Step::new(id.step_key(&fingerprint, &name));
    let error = match call.effect(|| work(step.clone())).await {
        Ok(value) => {
            let progress = call.encode(&value);
            let saved = match call.journal().await {
                Ok(Some(journal)) => Box::pin(journal.save(&name, progress.clone())).await,
                other => other.map(drop),
            };
            return Ok(call.finish(saved, &progress).map(|()| value)?);
        }
        Err(error) => error,
    };
    if guarantee == Guarantee::AtLeastOnce || step.allows_retry() {
        call.note_failure().await;
    }
    Err(error)
}

/// Counts the step when it is dropped, so that a panic or a cancellation is counted too.
pub(super) struct StepCall {
    pub(super) context: StepContext,
    pub(super) name: NameInUse,
    span: Span,
    outcome: StepOutcome,
    /// Whether the journal knew the step before this call.
    was_known: bool,
}

fn misuse(name: &str, problem: &str) -> Error {
    ConfigError::new("step", format!("{name:?} {problem}")).into()
}

impl StepCall {
    pub(super) fn new(name: &str) -> Result<Self, Error> {
        const OUTSIDE: &str = "is outside guarded work; call it from the task of an `#[idempotent]` handler or \
            function, of a route under `IdempotencyLayer`, or of `execute`, and not from a spawned task or a response's stream";
        if name.len() > MAX_NAME_LEN {
            let start = &name[..name.floor_char_boundary(40)];
            return Err(misuse(start, &format!("starts a name of over {MAX_NAME_LEN} bytes")));
        }
        let context = Context::for_step().ok_or_else(|| misuse(name, OUTSIDE))?;
        let outer = RUNNING.try_with(|(outer, names)| Arc::ptr_eq(names, &context.names).then(|| outer.clone()));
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
        Ok(Self { context, name: in_use, span, outcome: StepOutcome::Refused, was_known: false })
    }

    /// `None` in work without a key.
    pub(super) async fn journal(&self) -> Result<Option<JournalWriter<'_>>, Error> {
        let StepMode::Journaled(attempt) = &self.context.mode else { return Ok(None) };
        attempt.journal().await.map(Some)
    }

    /// Returns what stands in for running the step, if anything does.
    pub(super) async fn start(&mut self, guarantee: Guarantee) -> Result<Option<Progress>, Error> {
        let progress = self.progress_or_begin(guarantee).await.map_err(|error| self.refuse(error))?;
        self.was_known = progress.is_some();
        self.note_retry(false);
        Ok(progress.filter(|progress| *progress != Progress::Failed))
    }

    async fn progress_or_begin(&self, guarantee: Guarantee) -> Result<Option<Progress>, Error> {
        let name = &*self.name.name;
        let too_many = || misuse(name, &format!("is past the limit of {MAX_STEPS} steps for a key"));
        let Some(journal) = self.journal().await? else {
            return if self.context.names.count() > MAX_STEPS { Err(too_many()) } else { Ok(None) };
        };
        if self.name.commit_number.is_some() {
            Box::pin(journal.reload(name)).await?;
        }
        journal.catch_up().await?;
        let (progress, steps, bytes) =
            journal.read(|journal| (journal.get(name).cloned(), journal.step_count(), journal.saved_bytes()));
        match (&progress, guarantee) {
            (Some(Progress::Begun | Progress::Saved(_) | Progress::NotReplayable), _) => {}
            (None, _) if steps >= MAX_STEPS => return Err(too_many()),
            _ if bytes >= MAX_SAVED_BYTES => {
                return Err(misuse(name, "is past the limit of 1 MiB of results for a key"));
            }
            (_, Guarantee::AtLeastOnce) => journal.mention(name),
            (_, Guarantee::AtMostOnce) => journal.begin(name).await?,
        }
        Ok(progress)
    }

    pub(super) fn replay<T: Serialize + DeserializeOwned>(&mut self, progress: Progress) -> Result<T, Error> {
        let value = match progress {
            Progress::Saved(bytes) => MessagePack.decode(&bytes).map_err(Error::Codec),
            Progress::Begun => Err(Error::OutcomeUnknown),
            Progress::NotReplayable | Progress::Failed | Progress::Forgotten => Err(not_saved()),
        };
        let value = value.map_err(|error| self.refuse(error))?;
        (self.outcome, self.name.has_succeeded) = (StepOutcome::Replayed, true);
        Ok(value)
    }

    /// Runs the step's closure. Its future is boxed, like the store's, so that work with many steps fits the stack.
    pub(super) async fn effect<F: Future>(&mut self, work: impl FnOnce() -> F) -> F::Output {
        self.outcome = StepOutcome::Failed;
        crash::point(self, Moment::BeforeEffect);
        let running = (self.name.name.clone(), self.context.names.clone());
        let output = RUNNING.scope(running, Box::pin(work())).instrument(self.span.clone()).await;
        crash::point(self, Moment::BeforeSave);
        output
    }

    pub(super) fn encode<T: Serialize + DeserializeOwned>(&self, value: &T) -> Progress {
        let StepMode::Journaled(attempt) = &self.context.mode else { return Progress::Saved(Default::default()) };
        // Each step starts below the limit. Twice that bounds what steps that run side by side can add.
        let room = MAX_SAVED_BYTES.min((2 * MAX_SAVED_BYTES).saturating_sub(attempt.saved_bytes()));
        let bytes = MessagePack.encode(value).ok().filter(|bytes| bytes.len() <= room);
        bytes.map_or(Progress::NotReplayable, |bytes| Progress::Saved(bytes.into()))
    }

    /// Ends a step whose closure succeeded.
    pub(super) fn finish(&mut self, saved: Result<(), Error>, progress: &Progress) -> Result<(), Error> {
        let is_replayable = || matches!(progress, Progress::Saved(_)).then_some(()).ok_or_else(not_saved);
        saved.and_then(|()| is_replayable()).map_err(|error| self.refuse(error))?;
        (self.outcome, self.name.has_succeeded) = (StepOutcome::Ran, true);
        crash::point(self, Moment::AfterSave);
        Ok(())
    }

    /// Notes that the step may run again. The closure's error is what the caller gets, so a failed write waits for a later one.
    pub(super) async fn note_failure(&self) {
        if let Ok(Some(journal)) = self.journal().await {
            let name = &self.name.name;
            // A step that keeps failing needs only one entry.
            if !self.was_known || journal.read(|journal| journal.get(name) == Some(&Progress::Begun)) {
                let _ = Box::pin(journal.save(name, Progress::Failed)).await;
            }
        }
    }

    pub(super) fn refuse(&mut self, error: Error) -> Error {
        let is_unknown = matches!(error, Error::OutcomeUnknown);
        self.outcome = if is_unknown { StepOutcome::OutcomeUnknown } else { StepOutcome::Refused };
        self.note_retry(error.is_retryable());
        self.context.key.inspect(|(id, _)| unsettled::report(*id, Some(&self.name.name), &error));
        error
    }

    /// If the work fails after a step was told to retry, that failure is not final.
    fn note_retry(&self, must_retry: bool) {
        if must_retry || Context::has_refused_call() {
            // Each step has its own id there, so that one step's start does not hide another's refusal.
            Context::note_call(RecordId::new(Namespace::Function(""), None, &self.name.name), must_retry);
        }
    }
}

// The codec's own message may quote the value.
fn not_saved() -> Error {
    Error::Codec("the step has run, but its value is too large or could not be encoded".into())
}

impl Drop for StepCall {
    fn drop(&mut self) {
        self.span.record("outcome", self.outcome.as_str());
        tracing::debug!(parent: &self.span, "idempotency step ended");
        self.context.once.engine().monitor.emit(|| Event::Step { outcome: self.outcome });
    }
}
