//! The step after the work: record the response, or free the key.

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;

use super::rejection::close_connection;
use super::replay;
use super::tee::Tee;
use crate::engine::{Ticket, WorkResult};
use crate::error::Error;
use crate::format::record;
use crate::http::OnOversize;
use crate::http::Rejection;
use crate::http::buffer::{Buffer, ReadError, known_length};
use crate::http::grpc::is_grpc_response;
use crate::http::guard::Guard;
use crate::instance::{Context, Keep, Runner};

/// When a response's record can be made.
enum Recording {
    Known(WorkResult),
    AfterReading(Keep),
    WhileSending,
}

impl Guard<'_> {
    /// Settles the call with the handler's response, and returns what the client gets.
    // No `async fn`, whose future would hold each argument twice.
    #[allow(clippy::manual_async_fn)]
    pub(crate) fn record<K: Ticket>(
        &self,
        mut runner: Runner<K>,
        mut response: Response,
    ) -> impl Future<Output = Response> {
        async move {
            let limit = self.options.max_response.unwrap_or(self.once.http().max_response);
            let result = match self.plan(&mut runner, &mut response, limit) {
                Recording::Known(result) => result,
                Recording::AfterReading(keep) => {
                    let mut buffer = Buffer::default();
                    let read = buffer.fill(response.body_mut(), limit).await;
                    keep(self.encode(&mut response, buffer, read))
                }
                Recording::WhileSending => {
                    let (head, body) = response.into_parts();
                    let tee = Tee::new(self, runner, &head, body, limit);
                    return Response::from_parts(head, Body::new(tee));
                }
            };
            let is_failure = matches!(result, WorkResult::Failed);
            let settled = runner.settle(result).await;
            self.deliver(response, settled, is_failure)
        }
    }

    fn plan(&self, runner: &mut Runner<impl Ticket>, response: &mut Response, limit: usize) -> Recording {
        let status = response.status();
        // A success must commit, whatever `store_if` says: the client is told that its writes were made.
        let must_commit = succeeded(status) && self.options.common.transaction;
        let keep = runner.keep(succeeded(status)).filter(|_| must_commit || self.is_final(response));
        let Some(keep) = keep else { return Recording::Known(WorkResult::Failed) };
        runner.note_work_done();

        Recording::Known(match known_length(response.headers(), response.body()) {
            _ if !runner.has_key() && succeeded(status) => WorkResult::Succeeded(Vec::new()),
            _ if !runner.has_key() => WorkResult::Failed,
            _ if is_live(response) => keep(record::not_replayable()),
            Some(length) if length <= limit as u64 => return Recording::AfterReading(keep),
            Some(_) if self.once.http().on_oversize == OnOversize::Reject => {
                *response = self.refuse_oversize(runner);
                WorkResult::Failed
            }
            Some(_) => keep(replay::too_large(status)),
            // No client will read a stream of unattended work, so the attempt reads it, and keeps its slot until then.
            None if runner.attempt().lock_run().is_unattended() => return Recording::AfterReading(keep),
            // A transaction cannot stay open at the pace of a client.
            None if self.options.common.transaction => keep(record::not_replayable()),
            None => return Recording::WhileSending,
        })
    }

    /// Makes the record of a response whose body has been read into `buffer`, and puts that body back.
    fn encode(&self, response: &mut Response, buffer: Buffer, read: Result<(), ReadError>) -> Vec<u8> {
        let record = match &read {
            Ok(()) => replay::encode(response.status(), response.headers(), &buffer, self.once.http()),
            Err(ReadError::TooLarge(_)) => replay::too_large(response.status()),
            Err(ReadError::Broken(_)) => record::not_replayable(),
        };
        *response.body_mut() = match read {
            Ok(()) => buffer.into_body(),
            Err(error) => buffer.resume(error, std::mem::take(response.body_mut())),
        };
        record
    }

    /// Returns `response`, or a rejection if the client must not have it.
    pub(crate) async fn settle<K: Ticket>(
        &self,
        runner: Runner<K>,
        result: WorkResult,
        response: Response,
    ) -> Response {
        let is_failure = matches!(result, WorkResult::Failed | WorkResult::Rejected);
        let settled = runner.settle(result).await;
        self.deliver(response, settled, is_failure)
    }

    fn deliver(&self, response: Response, settled: Result<(), Error>, is_failure: bool) -> Response {
        let (mut response, is_retried) = match settled {
            Ok(()) => (response, is_failure),
            Err(error) => (self.render(&error.into()), true),
        };
        if is_retried && self.once.engine().shutdown.initialized() {
            close_connection(&mut response);
        }
        response
    }

    pub(crate) fn is_final(&self, response: &Response) -> bool {
        // Nobody sees a webhook's answer. Its sender would have redelivered after an error, had it not got a 202.
        let is_webhook = self.options.background && self.options.common.key_from;
        match self.store_if {
            Some(is_final) => is_final(response),
            None => (!is_webhook || succeeded(response.status())) && (self.once.http().store_if)(response),
        }
    }

    /// The answer in place of a response that is over `max_response`, under `OnOversize::Reject`.
    pub(crate) fn refuse_oversize(&self, runner: &mut Runner<impl Ticket>) -> Response {
        let rejection = Rejection::response_refused();
        runner.count_as(Some(rejection.outcome()));
        self.render(&rejection)
    }
}

/// The answer to a request without a key. No ticket ends its attempt, so this refuses a success that lacks a step.
pub(crate) fn unless_incomplete(context: Option<Context>, response: Response) -> Response {
    match context.filter(|context| succeeded(response.status()) && context.has_skipped_a_step()) {
        Some(context) => {
            let guard = Guard { is_grpc: is_grpc_response(&response), ..Guard::plain(&context.once) };
            guard.render(&Error::InProgress.into())
        }
        None => response,
    }
}

fn succeeded(status: StatusCode) -> bool {
    status.as_u16() < 400
}

/// An upgrade or an event stream belongs to its connection, and may never end.
fn is_live(response: &Response) -> bool {
    const EVENT_STREAM: &[u8] = b"text/event-stream";
    let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(..EVENT_STREAM.len()));
    response.status() == StatusCode::SWITCHING_PROTOCOLS
        || media_type.is_some_and(|media_type| media_type.eq_ignore_ascii_case(EVENT_STREAM))
}
