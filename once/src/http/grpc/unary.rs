//! Reading one side of a call, if it is unary.
//!
//! Nothing on the wire says whether a method streams. A stream shows itself only by sending a second
//! message, or by staying open with nothing to send.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use crate::http::buffer::{Buffer, ReadError, is_length_limit};

/// A flag for compression, and the message's length as four bytes.
const PREFIX: usize = 5;
/// How long a message that has begun may make no progress. This is a slow network, not a stream.
const STALL_LIMIT: Duration = Duration::from_secs(10);

/// Why a body was not read to its end.
pub(super) enum Unfinished {
    SecondMessage,
    StayedOpen,
    TooLarge,
    /// The body failed, and fails again when it is read. `by_limit` if other middleware limits its size.
    Broken {
        by_limit: bool,
    },
}

/// Reads a body of at most one message and `limit` bytes. It may pause for `patience` before and after the message.
///
/// On an error, `body` still gives everything that it would have given.
pub(super) async fn read(body: &mut Body, limit: usize, patience: Duration) -> Result<Buffer, Unfinished> {
    let mut buffer = Buffer::default();
    let mut deadline = Instant::now() + patience;
    let unfinished = loop {
        if body.is_end_stream() || buffer.trailers.is_some() {
            return Ok(buffer);
        }
        let before = buffer.data().len();
        let pushed = match timeout_at(deadline, body.frame()).await {
            Ok(Some(frame)) => frame.map_err(ReadError::Broken).and_then(|frame| buffer.push(frame, limit)),
            Ok(None) => return Ok(buffer),
            Err(_) => break Unfinished::StayedOpen,
        };
        if let Err(error) = pushed {
            let unfinished = explain(&buffer, &error, limit);
            *body = buffer.resume(error, std::mem::take(body));
            return Err(unfinished);
        }
        let read = buffer.data().len() as u64;
        deadline = match end_of_first_message(buffer.data()) {
            // Empty frames are no progress.
            _ if read == before as u64 && Instant::now() >= deadline && buffer.trailers.is_none() => {
                break Unfinished::StayedOpen;
            }
            _ if read == before as u64 => deadline,
            Some(end) if end > limit as u64 => break Unfinished::TooLarge,
            Some(end) if read > end => break Unfinished::SecondMessage,
            Some(end) if read == end => Instant::now() + patience,
            _ => Instant::now() + STALL_LIMIT,
        };
    };
    *body = buffer.followed_by(std::mem::take(body));
    Err(unfinished)
}

fn explain(buffer: &Buffer, error: &ReadError, limit: usize) -> Unfinished {
    match error {
        ReadError::Broken(error) => Unfinished::Broken { by_limit: is_length_limit(error) },
        ReadError::TooLarge(next) => {
            // One frame can hold many small messages.
            let start: Vec<u8> = buffer.data().iter().chain(next).take(PREFIX).copied().collect();
            match end_of_first_message(&start) {
                Some(end) if end <= limit as u64 => Unfinished::SecondMessage,
                _ => Unfinished::TooLarge,
            }
        }
    }
}

/// Whether `data` is one whole message, or nothing.
pub(super) fn is_whole(data: &[u8]) -> bool {
    data.is_empty() || end_of_first_message(data) == Some(data.len() as u64)
}

fn end_of_first_message(data: &[u8]) -> Option<u64> {
    let [_, length @ ..] = *data.first_chunk::<PREFIX>()?;
    Some(PREFIX as u64 + u64::from(u32::from_be_bytes(length)))
}
