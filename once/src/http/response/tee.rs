//! A response of unknown length, copied as the client reads it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, response::Parts};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body::Frame;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::Span;

use super::replay;
use crate::engine::{Ticket, WorkResult};
use crate::format::record;
use crate::http::buffer::Buffer;
use crate::http::guard::Guard;
use crate::instance::detach::detach;
use crate::instance::{Once, Runner};

type Next = Option<Result<Frame<Bytes>, axum::Error>>;
/// Fails if the response must not be delivered.
type Recording = BoxFuture<'static, Result<(), crate::error::Error>>;
type SharedCopy = Arc<Mutex<Option<Box<ResponseCopy>>>>;

/// Reads its source only when it is read itself, so the client's pace reaches the handler.
pub(crate) struct Tee {
    source: Body,
    /// Shared with the task that ends the copy if the client stops reading.
    copying: SharedCopy,
    /// The last frame is held back until the record is stored, so a client that saw it gets a replay.
    recording: Option<(Recording, Next)>,
    _idle_timer: Option<AbortOnDropHandle<()>>,
}

struct ResponseCopy {
    once: Once,
    span: Span,
    detached_limit: Duration,
    /// Owns the runner, whatever its type.
    store_record: Box<dyn FnOnce(Vec<u8>) -> Recording + Send>,
    head: (StatusCode, HeaderMap),
    buffer: Buffer,
    limit: usize,
    /// When the client last got something. `None` while it is waiting for the source.
    unread_since: Option<Instant>,
}

impl ResponseCopy {
    /// Copies what the source gave. Returns the record, once it is known.
    fn see(&mut self, next: &Next) -> Option<Vec<u8>> {
        let (status, headers) = &self.head;
        match next {
            Some(Err(_)) => return Some(record::not_replayable()),
            Some(Ok(frame)) => {
                if let Some(data) = frame.data_ref() {
                    let copied = self.buffer.push(Frame::data(data.clone()), self.limit);
                    return copied.err().map(|_| replay::too_large(*status));
                }
                // Nothing follows trailers, and hyper does not ask.
                self.buffer.trailers = frame.trailers_ref().cloned().map(Box::new);
            }
            None => {}
        }
        Some(replay::encode(*status, headers, &self.buffer, self.once.http()))
    }

    /// Reads the rest for a client that has left, so that its retry gets all of it.
    async fn finish_alone(mut self: Box<Self>, mut source: Body) {
        loop {
            if let Some(record) = self.see(&source.frame().await) {
                return drop((self.store_record)(record).await);
            }
            // A source that is always ready must not keep `detached_limit` from firing.
            tokio::task::coop::consume_budget().await;
        }
    }
}

impl Tee {
    pub(crate) fn new(
        guard: &Guard,
        mut runner: Runner<impl Ticket>,
        head: &Parts,
        source: Body,
        limit: usize,
    ) -> Self {
        // The call is counted with its response, not with the end of its body.
        runner.count_as(None).inspect(|outcome| guard.once.engine().monitor.count(*outcome));
        let idle_limit = guard.settings().detached_limit;
        let copy = ResponseCopy {
            once: guard.once.clone(),
            span: Span::current(),
            detached_limit: idle_limit,
            store_record: Box::new(|record| runner.settle(WorkResult::Succeeded(record)).boxed()),
            head: (head.status, head.headers.clone()),
            buffer: Buffer::default(),
            limit,
            unread_since: Some(Instant::now()),
        };
        let copying = Arc::new(Mutex::new(Some(Box::new(copy))));
        let timer = Handle::try_current().map(|runtime| runtime.spawn(end_when_unread(copying.clone(), idle_limit)));
        Self { source, copying, recording: None, _idle_timer: timer.ok().map(AbortOnDropHandle::new) }
    }
}

/// A client that stays connected and reads nothing would keep its key in progress for ever.
async fn end_when_unread(copying: SharedCopy, limit: Duration) {
    let mut pause = limit;
    let copy = loop {
        tokio::time::sleep(pause).await;
        let mut copying = copying.lock();
        let Some(copy) = &*copying else { return };
        pause = limit.saturating_sub(copy.unread_since.map_or(Duration::ZERO, |since| since.elapsed()));
        if let Some(unread) = copying.take_if(|_| pause.is_zero()) {
            break unread;
        }
    };
    tracing::warn!("a client has not read its response for `detached_limit`; retries will get an error");
    let _ = (copy.store_record)(record::not_replayable()).await;
}

impl http_body::Body for Tee {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let Self { source, copying, recording, .. } = &mut *self;
        if recording.is_none() {
            let mut copying = copying.lock();
            // Taken out, so that a source that panics drops the ticket and is not polled again.
            let Some(mut copy) = copying.take() else { return Pin::new(source).poll_frame(cx) };
            let poll = Pin::new(source).poll_frame(cx);
            let record = if let Poll::Ready(next) = &poll { copy.see(next) } else { None };
            let Some(record) = record else {
                copy.unread_since = poll.is_ready().then(Instant::now);
                *copying = Some(copy);
                return poll;
            };
            *recording = Some(((copy.store_record)(record), ready!(poll)));
        }
        if let Some((write, next)) = recording
            && let Err(refusal) = ready!(write.poll_unpin(cx))
        {
            // The key has another answer, so this one breaks off and its client retries.
            *next = Some(Err(axum::Error::new(refusal)));
        }
        Poll::Ready(recording.take().and_then(|(_, next)| next))
    }
}

impl Drop for Tee {
    fn drop(&mut self) {
        if let Some(copy) = self.copying.lock().take() {
            detach(
                &copy.once.clone(),
                copy.span.clone(),
                copy.detached_limit,
                copy.finish_alone(std::mem::take(&mut self.source)),
            );
        }
    }
}
