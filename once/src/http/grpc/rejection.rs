//! A rejection as a gRPC status.

use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderValue;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;

use super::{MEDIA_TYPE, STATUS};
use crate::grpc::{CODE_METADATA, RECORD_METADATA, message, status_of};
use crate::http::Rejection;

/// A "trailers-only" response: headers that end the call.
pub(crate) fn render(rejection: &Rejection, retry_after: Duration) -> Response {
    let mut response = Response::new(Body::empty());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
    headers.insert(STATUS, status_of(rejection.outcome()).into());
    headers.insert(CODE_METADATA, HeaderValue::from_static(rejection.code()));
    let record = rejection.record_id();
    // Clients read the delay as a 32-bit integer, and take anything else for "do not retry".
    let delay = i32::try_from(retry_after.as_millis()).unwrap_or(i32::MAX);
    let texts = [
        ("grpc-message", Some(percent_encode(&message(rejection.code(), rejection.detail(), record)))),
        (RECORD_METADATA, record.map(|id| id.to_string())),
        ("grpc-retry-pushback-ms", rejection.asks_to_wait().then(|| delay.to_string())),
    ];
    for (name, text) in texts {
        if let Some(value) = text.and_then(|text| HeaderValue::try_from(text).ok()) {
            headers.insert(name, value);
        }
    }
    response
}

fn percent_encode(text: &str) -> String {
    let mut encoded = String::with_capacity(text.len());
    for byte in text.bytes() {
        match byte {
            b' '..=b'~' if byte != b'%' => encoded.push(byte.into()),
            _ => encoded.push_str(&format!("%{byte:02X}")),
        }
    }
    encoded
}
