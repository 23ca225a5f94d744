//! The task's context: its [`Once`], and the guarded work that it is running.

use std::cell::OnceCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use tokio::task::futures::TaskLocalFuture;

use super::Once;
use crate::engine::ActiveAttempt;
use crate::engine::run::{Mode, Origin, StepId};
use crate::format::RecordId;

tokio::task_local! {
    static TASK: Context;
}

pub(crate) struct Context {
    pub(crate) once: Once,
    pub(crate) extent: Extent,
    /// That of the innermost guarded work. Work without a key gets one only when it needs it.
    attempt: OnceCell<Arc<ActiveAttempt>>,
}

/// How much of some guarded work a context covers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    Outside,
    WholeWork,
    /// A `task_scope` in the work.
    PartOfWork,
    Step(StepId),
}

impl Context {
    /// A context for work without a key, or for code that is no guarded work.
    pub(crate) fn new(once: Once, extent: Extent) -> Self {
        Self { once, extent, attempt: OnceCell::new() }
    }

    pub(super) fn of_work(once: Once, attempt: Arc<ActiveAttempt>) -> Self {
        Self { once, extent: Extent::WholeWork, attempt: attempt.into() }
    }

    pub(crate) fn of_step(once: Once, attempt: Arc<ActiveAttempt>, step: StepId) -> Self {
        Self { once, extent: Extent::Step(step), attempt: attempt.into() }
    }

    /// A context for `once` that stays part of this task's work. If there is no such work, it has this extent.
    pub(crate) fn within_task(once: Once, otherwise: Extent) -> Self {
        match Self::with_work(|outer| (outer.extent, outer.attempt().clone())) {
            Some((Extent::WholeWork, attempt)) => Self { once, extent: Extent::PartOfWork, attempt: attempt.into() },
            Some((extent, attempt)) => Self { once, extent, attempt: attempt.into() },
            None => Self::new(once, otherwise),
        }
    }

    /// Reads the task's context, if the task is running a guarded handler or function, with or without a key.
    pub(crate) fn with_work<T>(read: impl FnOnce(&Self) -> T) -> Option<T> {
        TASK.try_with(|context| (context.extent != Extent::Outside).then(|| read(context))).ok().flatten()
    }

    pub(super) fn once() -> Option<Once> {
        TASK.try_with(|context| context.once.clone()).ok()
    }

    /// The record of the work that the task is running, if that has a key.
    pub(super) fn record_id() -> Option<RecordId> {
        Self::with_work(|context| context.attempt_if_made()?.record_id())?
    }

    pub(crate) fn attempt(&self) -> &Arc<ActiveAttempt> {
        self.attempt.get_or_init(|| ActiveAttempt::unclaimed(self.once.engine(), None, Mode::Steps, Origin::CALLER))
    }

    pub(crate) fn attempt_if_made(&self) -> Option<&Arc<ActiveAttempt>> {
        self.attempt.get()
    }

    /// Whether this is work without a key that has ignored a step which an unfinished call held back.
    #[cfg(feature = "axum")]
    pub(crate) fn has_skipped_a_step(&self) -> bool {
        self.extent == Extent::WholeWork
            && self.attempt.get().is_some_and(|attempt| attempt.lock_run().has_skipped_a_step())
    }

    /// The step whose closure this is.
    pub(crate) fn step(&self) -> Option<StepId> {
        if let Extent::Step(step) = self.extent { Some(step) } else { None }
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
                if context.extent == Extent::WholeWork && context.attempt.get().is_some_and(|it| it.work_is_pending()) {
                    cx.waker().wake_by_ref();
                }
            });
        }
        poll
    }
}
