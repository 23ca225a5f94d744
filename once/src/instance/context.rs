//! The [`Once`] of the task and of the process.

use std::cell::{OnceCell, RefCell};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use tokio::task::futures::TaskLocalFuture;

use super::unsettled::{Call, Refusals};
use super::{Attempt, Once, StepNames};
use crate::engine::{ClaimRequest, StepMode, Ticket};
use crate::error::ConfigError;
use crate::format::{Fingerprint, RecordId};

tokio::task_local! {
    static TASK: Context;
}

enum ProcessWide {
    Installed(Once),
    Default(Result<Once, ConfigError>),
}

static PROCESS: OnceLock<ProcessWide> = OnceLock::new();
static DEFAULT_FORBIDDEN: AtomicBool = AtomicBool::new(false);

pub(super) fn forbid_default() {
    DEFAULT_FORBIDDEN.store(true, Ordering::Relaxed);
}

/// What running work can find out about itself.
pub(crate) struct Context {
    once: Once,
    /// The record of the innermost guarded work, if it has a key.
    key: Option<(RecordId, Fingerprint)>,
    step_mode: StepMode,
    /// Whether this is the context of the whole work, and not of a part of it.
    is_outermost: bool,
    /// Made by the first step.
    step_names: OnceCell<Arc<StepNames>>,
    /// Boxed, because refusals are rare and this is part of every call's future.
    refusals: RefCell<Option<Box<Refusals>>>,
}

/// What a step needs of the work that it is in.
pub(crate) struct StepContext {
    pub(crate) once: Once,
    pub(crate) key: Option<(RecordId, Fingerprint)>,
    pub(crate) mode: StepMode,
    pub(crate) names: Arc<StepNames>,
}

impl Context {
    /// A context for work without a key.
    pub(crate) fn new(once: Once, step_mode: StepMode) -> Self {
        Self {
            once,
            key: None,
            step_mode,
            is_outermost: false,
            step_names: OnceCell::new(),
            refusals: RefCell::default(),
        }
    }

    pub(crate) fn of_work(once: Once, request: &ClaimRequest, ticket: &impl Ticket) -> Self {
        let step_mode = ticket.step_mode();
        // The key may have been claimed under an older fingerprint, and its steps must keep their keys.
        let fingerprint =
            if let StepMode::Journaled(attempt) = &step_mode { attempt.claim.fingerprint } else { request.fingerprint };
        Self { key: Some((request.id, fingerprint)), is_outermost: true, ..Self::new(once, step_mode) }
    }

    /// A context for `once` that stays part of this task's work. If there is none, steps are as `step_mode` says.
    pub(crate) fn within_task(once: Once, step_mode: StepMode) -> Self {
        match Self::for_step().filter(|outer| !matches!(outer.mode, StepMode::Outside)) {
            Some(StepContext { key, mode, names, .. }) => {
                Self { key, step_names: names.into(), ..Self::new(once, mode) }
            }
            None => Self::new(once, step_mode),
        }
    }

    pub(crate) fn for_step() -> Option<StepContext> {
        let read = |context: &Self| StepContext {
            once: context.once.clone(),
            key: context.key,
            mode: context.step_mode.clone(),
            names: context.step_names.get_or_init(Arc::default).clone(),
        };
        TASK.try_with(read).ok()
    }

    /// The attempt that the work running in this task is making, if it has a lease.
    pub(super) fn attempt() -> Option<Attempt> {
        let read = |context: &Self| match &context.step_mode {
            StepMode::Journaled(attempt) => {
                Some(Attempt { number: attempt.number(), is_last: attempt.claim.is_last() })
            }
            _ => None,
        };
        TASK.try_with(read).ok().flatten()
    }

    /// Whether this task is running a guarded handler or function, with or without a key.
    pub(crate) fn is_in_work() -> bool {
        TASK.try_with(|context| !matches!(context.step_mode, StepMode::Outside)).unwrap_or(false)
    }

    /// Tells the work running in this task how its latest try of `call` ended.
    pub(crate) fn note_call(call: Call, must_retry: bool) {
        if must_retry || Self::has_refused_call() {
            Self::add_refusal(|refusals| {
                refusals.to_retry.retain(|other| *other != call);
                refusals.to_retry.extend(must_retry.then_some(call));
            });
        }
    }

    /// Whether the work running in this task has a call to retry. If it fails now, that is not final.
    pub(crate) fn has_refused_call() -> bool {
        TASK.try_with(|context| context.refusals.borrow().as_deref().is_some_and(Refusals::has_call_to_retry))
            .unwrap_or(false)
    }

    pub(super) fn add_refusal(add: impl FnOnce(&mut Refusals)) {
        let _ = TASK.try_with(|context| add(context.refusals.borrow_mut().get_or_insert_default()));
    }

    pub(crate) fn take_refusals() -> Option<Box<Refusals>> {
        TASK.try_with(|context| context.refusals.take()).ok().flatten()
    }

    /// The record behind every error of this kind that the work running in this task was given.
    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(super) fn only_record(kind: crate::observe::Outcome) -> Option<RecordId> {
        let find = |context: &Self| match context.step_mode {
            // A `task_scope` may span many requests, and see errors from other tasks.
            StepMode::Outside => None,
            _ => context.refusals.borrow().as_ref()?.records.iter().find(|(other, _)| *other == kind)?.1,
        };
        TASK.try_with(find).ok().flatten()
    }

    /// Like `over`, and then tells the surrounding work of the refusals that `work` met.
    pub(crate) async fn within<F: Future>(self, work: F) -> F::Output {
        let mut scoped = pin!(self.over(work));
        let output = scoped.as_mut().await;
        if let Some(refusals) = scoped.take_value().and_then(|context| context.refusals.into_inner()) {
            refusals.pass_records_up();
            refusals.to_retry.into_iter().for_each(|call| Self::note_call(call, true));
        }
        output
    }

    pub(crate) fn over<F: Future>(self, work: F) -> InContext<F> {
        TASK.scope(self, NoteWaits { work })
    }
}

pub(crate) type InContext<F> = TaskLocalFuture<Context, NoteWaits<F>>;

pin_project_lite::pin_project! {
    /// Tells the attempt when its work waits: the key may then pass to another owner, and a step may have its turn.
    pub(crate) struct NoteWaits<F> {
        #[pin]
        work: F,
    }
}

impl<F: Future> Future for NoteWaits<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> Poll<F::Output> {
        let poll = self.project().work.poll(cx);
        if poll.is_pending() {
            let _ = TASK.try_with(|context| {
                if let StepMode::Journaled(attempt) = &context.step_mode
                    && context.is_outermost
                    && attempt.work_is_pending()
                {
                    cx.waker().wake_by_ref();
                }
            });
        }
        poll
    }
}

impl Once {
    /// Makes this the instance for the whole process. Call it at start-up.
    ///
    /// # Errors
    /// If another is installed, or the default has already served a call: either way, records
    /// would be split between two stores.
    pub fn install(&self) -> Result<(), ConfigError> {
        let problem = match PROCESS.get_or_init(|| ProcessWide::Installed(self.clone())) {
            ProcessWide::Installed(once) if Arc::ptr_eq(&once.0, &self.0) => return Ok(()),
            ProcessWide::Installed(_) => "another `Once` is already installed",
            ProcessWide::Default(_) => "the default `Once` has already served a call; install before the first one",
        };
        Err(ConfigError::new("install", problem))
    }

    /// Runs `future` with this as the task's instance. Tasks that it spawns do not inherit it.
    ///
    /// ```
    /// #[once::idempotent(key = id)]
    /// async fn number(id: u32) -> Result<String, once::Error> {
    ///     Ok(uuid::Uuid::new_v4().to_string())
    /// }
    ///
    /// # #[tokio::main] async fn main() -> Result<(), once::Error> {
    /// let (one, other) = (once::Once::builder().build()?, once::Once::builder().build()?);
    /// assert_ne!(one.task_scope(number(1)).await?, other.task_scope(number(1)).await?);
    /// # Ok(()) }
    /// ```
    pub fn task_scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let once = self.clone();
        async move { Context::within_task(once, StepMode::Outside).within(future).await }
    }

    /// The instance that serves calls made here: the task's, the installed one, or the default.
    ///
    /// # Errors
    /// If that would be the default, in a process that has built a `Once` over a shared store.
    pub fn current() -> Result<Self, ConfigError> {
        if let Some(once) = Self::of_task() {
            return Ok(once);
        }
        let forbidden = DEFAULT_FORBIDDEN.load(Ordering::Relaxed);
        let default = || ProcessWide::Default(Self::builder().build());
        match if forbidden { PROCESS.get() } else { Some(PROCESS.get_or_init(default)) } {
            Some(ProcessWide::Installed(once)) => Ok(once.clone()),
            Some(ProcessWide::Default(once)) if !forbidden => once.clone(),
            _ => Err(ConfigError::new(
                "install",
                "this process has a `Once` over a shared store, but this call would use the default memory \
                 store; call `install()` at start-up, or pass the instance with `Extension`, `task_scope` or `once = ...`",
            )),
        }
    }

    pub(crate) fn of_task() -> Option<Self> {
        TASK.try_with(|context| context.once.clone()).ok()
    }

    /// The task's or the process's instance, without creating the default.
    #[cfg(feature = "axum")]
    pub(crate) fn configured() -> Option<Self> {
        Self::of_task().or_else(|| match PROCESS.get()? {
            ProcessWide::Installed(once) => Some(once.clone()),
            ProcessWide::Default(_) => None,
        })
    }
}

/// An idempotency key to hand to another service, for the call that `label` names.
///
/// It is the same on every attempt under one scope and key, and differs across scopes, keys and
/// labels. It is shaped as a UUID, which most APIs accept. `None` outside guarded work, and in
/// a request that sent no key.
///
/// ```
/// #[once::idempotent(key = order)]
/// async fn pay(order: u64) -> Result<Option<String>, once::Error> {
///     let key_for_the_bank = once::derived_key("capture");
///     Ok(key_for_the_bank)
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), once::Error> {
/// assert_ne!(pay(1).await?, pay(2).await?);
/// assert_eq!(once::derived_key("capture"), None);
/// # Ok(()) }
/// ```
pub fn derived_key(label: &str) -> Option<String> {
    TASK.try_with(|context| context.key).ok().flatten().map(|(id, _)| id.derived_key(label))
}
