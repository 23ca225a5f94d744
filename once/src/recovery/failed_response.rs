//! What a handler's answer says of its failure.

use std::time::{Duration, SystemTime};

use axum::http::HeaderValue;
use axum::http::header::RETRY_AFTER;
use axum::response::Response;
use futures_util::FutureExt;

use super::observed::note_error;
use crate::format::failure::MAX_TEXT;
use crate::http::buffer::{Buffer, ReadError};
use crate::instance::retry_after;

/// A longer body is put back as a stream, without its exact length.
const MAX_READ: usize = 1 << 20;

/// Notes the answer as the attempt's error, and its `Retry-After`. It reads only what the body has ready, and puts that back.
pub(super) fn note(response: &mut Response) {
    response.headers().get(RETRY_AFTER).and_then(wait_of).into_iter().for_each(retry_after);
    let mut buffer = Buffer::default();
    let read = buffer.fill(response.body_mut(), MAX_READ).now_or_never();
    let start = match &read {
        Some(Err(ReadError::TooLarge(frame))) if buffer.data().is_empty() => frame,
        _ => buffer.data(),
    };
    note_error(response.status().to_string(), String::from_utf8_lossy(&start[..start.len().min(MAX_TEXT)]).into());
    let rest = std::mem::take(response.body_mut());
    *response.body_mut() = match read {
        Some(Ok(())) => buffer.into_body(),
        Some(Err(error)) => buffer.resume(error, rest),
        None => buffer.followed_by(rest),
    };
}

/// The header holds seconds or a date.
fn wait_of(value: &HeaderValue) -> Option<Duration> {
    let value = value.to_str().ok()?.trim();
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}
