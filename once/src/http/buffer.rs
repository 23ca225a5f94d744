//! Reading a body into memory, up to a limit, without losing any of it.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_LENGTH;
use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::LengthLimitError;

/// A body's length, if the body or its headers state one.
pub(crate) fn known_length(headers: &HeaderMap, body: &Body) -> Option<u64> {
    body.size_hint().exact().or_else(|| headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok())
}

/// Whether a body broke off because other middleware limits its size.
pub(crate) fn is_length_limit(error: &(dyn Error + 'static)) -> bool {
    std::iter::successors(Some(error), |error| (*error).source()).any(|error| error.is::<LengthLimitError>())
}

/// Why a body was not read to its end.
pub(crate) enum ReadError {
    /// This frame would pass the limit.
    TooLarge(Bytes),
    Broken(axum::Error),
}

/// The frames seen so far.
#[derive(Default)]
pub(crate) struct Buffer {
    /// Most bodies are one frame, which is kept as it is.
    only: Bytes,
    joined: Vec<u8>,
    pub(crate) trailers: Option<Box<HeaderMap>>,
}

impl Buffer {
    pub(crate) fn data(&self) -> &[u8] {
        if self.joined.is_empty() { &self.only } else { &self.joined }
    }

    /// Adds a frame, unless the total would pass `limit`.
    pub(crate) fn push(&mut self, frame: Frame<Bytes>, limit: usize) -> Result<(), ReadError> {
        match frame.into_data() {
            Ok(data) if data.len() > limit - self.data().len() => return Err(ReadError::TooLarge(data)),
            Ok(data) if self.data().is_empty() => self.only = data,
            Ok(data) => {
                self.joined.extend_from_slice(&std::mem::take(&mut self.only));
                self.joined.extend_from_slice(&data);
            }
            Err(frame) => self.trailers = frame.into_trailers().ok().map(Box::new),
        }
        Ok(())
    }

    /// Reads `body` to its end.
    pub(crate) fn fill(&mut self, body: &mut Body, limit: usize) -> impl Future<Output = Result<(), ReadError>> {
        std::future::poll_fn(move |cx| {
            while !body.is_end_stream() {
                match ready!(Pin::new(&mut *body).poll_frame(cx)) {
                    // An endless run of empty frames would never reach the limit, and must not block the task's timers.
                    Some(Ok(frame)) if frame.data_ref().is_some_and(Bytes::is_empty) => {
                        cx.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                    Some(frame) => self.push(frame.map_err(ReadError::Broken)?, limit)?,
                    None => break,
                }
            }
            Poll::Ready(Ok(()))
        })
    }

    /// The data, without a copy.
    pub(crate) fn share(&mut self) -> Bytes {
        self.only = self.take_data();
        self.only.clone()
    }

    pub(crate) fn into_body(mut self) -> Body {
        let data = self.take_data();
        with_trailers(data, self.trailers.map(|trailers| *trailers))
    }

    /// Puts the body together again: the frames read, then the frame or error that stopped the read, then the rest.
    pub(crate) fn resume(mut self, error: ReadError, rest: Body) -> Body {
        let (next, rest) = match error {
            ReadError::TooLarge(data) => (Ok(Frame::data(data)), Some(rest)),
            ReadError::Broken(error) => (Err(error), None),
        };
        Body::new(Frames { queued: vec![next, Ok(Frame::data(self.take_data()))], rest })
    }

    /// Puts the body together again: the data read, then the rest.
    pub(crate) fn followed_by(mut self, rest: Body) -> Body {
        let read = Some(self.take_data()).filter(|data| !data.is_empty());
        Body::new(Frames { queued: read.into_iter().map(|data| Ok(Frame::data(data))).collect(), rest: Some(rest) })
    }

    fn take_data(&mut self) -> Bytes {
        if self.joined.is_empty() { std::mem::take(&mut self.only) } else { std::mem::take(&mut self.joined).into() }
    }
}

pub(crate) fn with_trailers(data: Bytes, trailers: Option<HeaderMap>) -> Body {
    match trailers {
        None => Body::from(data),
        Some(trailers) => {
            Body::new(Frames { queued: vec![Ok(Frame::trailers(trailers)), Ok(Frame::data(data))], rest: None })
        }
    }
}

struct Frames {
    /// In reverse order, so that `pop` gives the next.
    queued: Vec<Result<Frame<Bytes>, axum::Error>>,
    rest: Option<Body>,
}

impl http_body::Body for Frames {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        match (self.queued.pop(), &mut self.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(cx),
            (frame, _) => Poll::Ready(frame),
        }
    }

    // No exact length: HTTP/1.1 sends trailers only after a chunked body.
    fn size_hint(&self) -> SizeHint {
        SizeHint::default()
    }
}
