//! Work that goes on when its caller leaves.
//!
//! hyper drops a handler's future when the client disconnects, and tonic a method's at its deadline. The work is
//! polled in place, and moves to a task of its own only if it is dropped unfinished.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, Span};

use super::Once;
use crate::engine::{CallSettings, detached_limit};

/// What work takes along to its own task.
pub(crate) struct DetachHandle {
    span: Span,
    drain_token: TaskTrackerToken,
    pub(crate) limit: Duration,
}

impl DetachHandle {
    /// Make it before the claim. A shutdown must wait for work that has been let in, even while its claim is in flight.
    pub(crate) fn new(once: &Once, settings: &CallSettings) -> Self {
        Self { span: Span::current(), drain_token: once.engine().tasks.token(), limit: settings.detached_limit }
    }

    /// Runs `work` under its `detached_limit`. Without a runtime it is dropped, as an interruption.
    pub(crate) fn detach(self, work: impl Future + Send + 'static) {
        let Ok(runtime) = Handle::try_current() else { return };
        let task = async move {
            detached_limit::enforce(self.limit, work).await;
            drop(self.drain_token);
        };
        runtime.spawn(task.instrument(self.span));
    }
}

pub(crate) struct Detachable<'a, F: Future + Send + 'static> {
    work: Option<Pin<Box<F>>>,
    detach_handle: Option<DetachHandle>,
    /// Once an annotated handler has taken a request over, the layer must not detach it.
    is_handed_over: Option<&'a AtomicBool>,
}

impl<'a, F: Future + Send + 'static> Detachable<'a, F> {
    pub(crate) fn new(detach_handle: DetachHandle, is_handed_over: Option<&'a AtomicBool>, work: Pin<Box<F>>) -> Self {
        Self { work: Some(work), detach_handle: Some(detach_handle), is_handed_over }
    }
}

impl<F: Future + Send + 'static> Future for Detachable<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out, so that a panic drops the work instead of detaching it.
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let poll = work.as_mut().poll(cx);
        if poll.is_pending() {
            self.work = Some(work);
            if self.is_handed_over.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
                self.detach_handle = None;
            }
        }
        poll
    }
}

impl<F: Future + Send + 'static> Drop for Detachable<'_, F> {
    fn drop(&mut self) {
        if let (Some(work), Some(detach_handle)) = (self.work.take(), self.detach_handle.take()) {
            detach_handle.detach(work);
        }
    }
}
