//! The step after a gRPC method: record its response, or free the key.

use std::time::Duration;

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;

use super::STATUS;
use super::unary::{self, Unfinished};
use crate::engine::{Lease, WorkResult};
use crate::format::record;
use crate::http::OnOversize;
use crate::http::buffer::Buffer;
use crate::http::guard::Guard;
use crate::http::response::replay;
use crate::instance::{Keep, Runner};

/// A unary method has its whole response ready when it returns. A stream's start is held back for this long.
const PATIENCE: Duration = Duration::from_millis(250);

impl Guard<'_> {
    /// Settles the call with the method's response, and returns what the client gets.
    pub(crate) async fn record_grpc(&self, mut runner: Runner<Lease>, mut response: Response) -> Response {
        let settings = self.once.http();
        let result = if !runner.has_key() || !(settings.store_if)(&response) {
            WorkResult::Failed
        } else {
            // A method that fails before its first message has its status in the headers: "trailers-only".
            if !response.headers().contains_key(STATUS) {
                runner.note_work_done();
            }
            match unary::read(response.body_mut(), settings.max_response, PATIENCE).await {
                Ok(body) => {
                    let status = body.trailers.as_ref().and_then(|trailers| trailers.get(STATUS));
                    let result = match status.or_else(|| response.headers().get(STATUS)) {
                        Some(status) => self.result_of(keep(&runner, status), &response, &body),
                        None => WorkResult::Succeeded(record::not_replayable()),
                    };
                    *response.body_mut() = body.into_body();
                    result
                }
                Err(Unfinished::TooLarge) if settings.on_oversize == OnOversize::Reject => {
                    response = self.refuse_oversize(&mut runner);
                    WorkResult::Failed
                }
                Err(Unfinished::TooLarge) => WorkResult::Succeeded(replay::too_large(response.status())),
                // The client gets the rest as it comes, and a retry must not take a part for the whole.
                Err(_) => WorkResult::Succeeded(record::not_replayable()),
            }
        };
        runner.settle(result).await.map_or_else(|error| self.render(&error.into()), |()| response)
    }

    fn result_of(&self, keep: Option<Keep>, response: &Response, body: &Buffer) -> WorkResult {
        let Some(keep) = keep else { return WorkResult::Failed };
        if !unary::is_whole(body.data()) {
            return keep(record::not_replayable());
        }
        // A client cannot read a replay without the protocol's own fields.
        let is_replayed = |name: &HeaderName| {
            name == CONTENT_TYPE || name.as_str().starts_with("grpc-") || (self.once.http().replay_header_if)(name)
        };
        keep(replay::encode_with(response.status(), response.headers(), body, &is_replayed))
    }
}

/// `None` unless this `grpc-status` is final.
fn keep(runner: &Runner<Lease>, status: &HeaderValue) -> Option<Keep> {
    match status.as_bytes() {
        b"0" => runner.keep(true),
        // INVALID_ARGUMENT, NOT_FOUND, ALREADY_EXISTS, PERMISSION_DENIED, FAILED_PRECONDITION, OUT_OF_RANGE
        b"3" | b"5" | b"6" | b"7" | b"9" | b"11" => runner.keep(false),
        _ => None,
    }
}
