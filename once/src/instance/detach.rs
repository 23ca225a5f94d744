//! Work that goes on when its caller leaves.
//!
//! hyper drops a handler's future when the client disconnects, and tonic a method's at its deadline. The work is
//! polled in place, and moves to a task of its own only if it is dropped unfinished.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::Handle;
use tracing::{Instrument, Span};

use super::Once;
use crate::engine::detached_limit;

/// Runs `work` in a task, under this `detached_limit`. Without a runtime it is dropped, as an interruption.
pub(crate) fn detach(once: &Once, span: Span, limit: Duration, work: impl Future + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        once.engine().tasks.spawn_on(detached_limit::enforce(limit, work).instrument(span), &runtime);
    }
}

pub(crate) struct Detachable<'a, F: Future + Send + 'static> {
    work: Option<Pin<Box<F>>>,
    once: &'a Once,
    limit: Duration,
    /// The span that the work ran in. `None` until it first waits.
    span: Option<Span>,
    /// Once an annotated handler has taken a request over, the layer must not detach it.
    is_handed_over: Option<&'a AtomicBool>,
}

impl<'a, F: Future + Send + 'static> Detachable<'a, F> {
    pub(crate) fn new(
        once: &'a Once,
        limit: Duration,
        is_handed_over: Option<&'a AtomicBool>,
        work: Pin<Box<F>>,
    ) -> Self {
        Self { work: Some(work), once, limit, span: None, is_handed_over }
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
            self.span.get_or_insert_with(Span::current);
        }
        poll
    }
}

impl<F: Future + Send + 'static> Drop for Detachable<'_, F> {
    fn drop(&mut self) {
        if let (Some(work), Some(span)) = (self.work.take(), self.span.take())
            && !self.is_handed_over.is_some_and(|flag| flag.load(Ordering::Relaxed))
        {
            detach(self.once, span, self.limit, work);
        }
    }
}
