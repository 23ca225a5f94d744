//! gRPC under the layer. Every answer is HTTP 200, and its real status is a header or a trailer.

mod record;
pub(super) mod rejection;
pub(super) mod request;
mod unary;

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::Response;

const MEDIA_TYPE: &str = "application/grpc";
pub(super) const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");
const STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// Whether these are the headers of a gRPC request or response. gRPC-Web is another protocol.
pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    let parts = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().split_at_checked(MEDIA_TYPE.len()));
    parts.is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(MEDIA_TYPE.as_bytes()) && matches!(rest, [] | [b'+' | b';' | b' ', ..])
    })
}

/// Middleware may answer a gRPC request in plain HTTP, such as with a 401.
pub(super) fn is_grpc_response(response: &Response) -> bool {
    response.headers().contains_key(STATUS) || (response.status() == StatusCode::OK && is_grpc(response.headers()))
}
