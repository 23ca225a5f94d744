//! A response of unknown length, copied as the client reads it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body::Frame;
use http_body_util::BodyExt;

use super::body::Buffer;
use super::detach::Pending;
use super::stored;
use crate::engine::{Lease, Verdict};
use crate::{Once, record};

type Next = Option<Result<Frame<Bytes>, axum::Error>>;

/// Reads its source only when it is read itself, so the client's pace reaches the handler.
pub(super) struct Tee {
    source: Body,
    state: State,
}

enum State {
    Copying(Box<Copy>, Pending),
    /// The frame that ended the copy waits for the record, so a client that saw it gets a replay.
    Recording(BoxFuture<'static, ()>, Next),
    Passing,
}

struct Copy {
    once: Once,
    lease: Lease,
    status: StatusCode,
    headers: HeaderMap,
    buffer: Buffer,
    limit: usize,
}

impl Copy {
    /// Takes note of what the source gave. Returns the record, once it is known.
    fn see(&mut self, next: &Next) -> Option<Vec<u8>> {
        match next {
            Some(Err(_)) => return Some(record::not_replayable()),
            Some(Ok(frame)) => {
                if let Some(data) = frame.data_ref() {
                    let copied = self.buffer.push(Frame::data(data.clone()), self.limit);
                    return copied.err().map(|_| stored::too_large(self.status));
                }
                // Nothing follows trailers, and hyper does not ask.
                self.buffer.trailers = frame.trailers_ref().cloned().map(Box::new);
            }
            None => {}
        }
        Some(stored::encode(self.status, &self.headers, &self.buffer, self.once.http()))
    }

    /// Reads the rest for a client that has left, so that its retry gets all of it.
    async fn finish_alone(mut self: Box<Self>, mut source: Body) {
        loop {
            if let Some(record) = self.see(&source.frame().await) {
                return self.lease.end(Verdict::Succeeded(record)).await;
            }
            // A source that is always ready must not keep `detached_limit` from firing.
            tokio::task::coop::consume_budget().await;
        }
    }
}

impl Tee {
    pub(super) fn new(
        once: Once,
        lease: Lease,
        status: StatusCode,
        headers: HeaderMap,
        source: Body,
        limit: usize,
    ) -> Self {
        let pending = Pending::new(&once);
        let copy = Copy { once, lease, status, headers, buffer: Buffer::default(), limit };
        Self { source, state: State::Copying(Box::new(copy), pending) }
    }
}

impl http_body::Body for Tee {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let Self { source, state } = &mut *self;
        loop {
            // Taken out, so that a source that panics drops the lease and is not polled again.
            match std::mem::replace(state, State::Passing) {
                State::Passing => return Pin::new(source).poll_frame(cx),
                State::Recording(mut write, next) => {
                    if write.poll_unpin(cx).is_ready() {
                        return Poll::Ready(next);
                    }
                    *state = State::Recording(write, next);
                    return Poll::Pending;
                }
                State::Copying(mut copy, pending) => {
                    let poll = Pin::new(&mut *source).poll_frame(cx);
                    let record = if let Poll::Ready(next) = &poll { copy.see(next) } else { None };
                    let Some(record) = record else {
                        *state = State::Copying(copy, pending);
                        return poll;
                    };
                    let write = async move {
                        copy.lease.end(Verdict::Succeeded(record)).await;
                        drop(pending);
                    };
                    *state = State::Recording(write.boxed(), ready!(poll));
                }
            }
        }
    }
}

impl Drop for Tee {
    fn drop(&mut self) {
        if let State::Copying(copy, pending) = std::mem::replace(&mut self.state, State::Passing) {
            let once = copy.once.clone();
            pending.detach(&once, copy.finish_alone(std::mem::take(&mut self.source)));
        }
    }
}
