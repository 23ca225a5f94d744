//! The step after the work: record the response, or free the key.

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;

use super::rejection::close_connection;
use super::replay;
use super::tee::Tee;
use crate::engine::{OutcomeCounter, Ticket, WorkResult};
use crate::format::record;
use crate::http::OnOversize;
use crate::http::Rejection;
use crate::http::buffer::{Buffer, ReadError, known_length};
use crate::http::guard::Guard;
use crate::instance::Context;

impl Guard<'_> {
    /// Settles `ticket` with the handler's response, and returns what the client gets.
    pub(crate) async fn record<K: Ticket>(
        &self,
        mut ticket: K,
        mut response: Response,
        counter: &mut OutcomeCounter<'_>,
    ) -> Response {
        let settings = self.once.http();
        let status = response.status();
        let limit = self.options.max_response.unwrap_or(settings.max_response);
        let keep = if succeeded(status) { WorkResult::Succeeded } else { WorkResult::Declined };
        let is_final = match succeeded(status) {
            // A success must commit, whatever `store_if` says: the client is told that its writes were made.
            true if self.options.common.transaction => true,
            false if Context::has_refused_call() => false,
            _ => self.is_final(&response),
        };
        if is_final {
            ticket.work_done();
        }

        let result = match known_length(response.headers(), response.body()) {
            _ if !ticket.has_key() && succeeded(status) => WorkResult::Succeeded(Vec::new()),
            _ if !ticket.has_key() || !is_final => WorkResult::Failed,
            _ if is_live(&response) => keep(record::not_replayable()),
            Some(length) if length <= limit as u64 => {
                let mut buffer = Buffer::default();
                let read = buffer.fill(response.body_mut(), limit).await;
                let record = match &read {
                    Ok(()) => replay::encode(status, response.headers(), &buffer, settings),
                    Err(ReadError::TooLarge(_)) => replay::too_large(status),
                    Err(ReadError::Broken(_)) => record::not_replayable(),
                };
                response = response.map(|rest| match read {
                    Ok(()) => buffer.into_body(),
                    Err(error) => buffer.resume(error, rest),
                });
                keep(record)
            }
            Some(_) if settings.on_oversize == OnOversize::Reject => {
                response = self.replace(Rejection::response_refused(), counter);
                WorkResult::Failed
            }
            Some(_) => keep(replay::too_large(status)),
            // A transaction cannot stay open at the pace of a client.
            None if self.options.common.transaction => keep(record::not_replayable()),
            None => {
                let (head, body) = response.into_parts();
                let tee = Tee::new(self, ticket, &head, body, limit);
                return Response::from_parts(head, Body::new(tee));
            }
        };
        let settled = ticket.settle(result).await;
        let is_retried = !is_final || settled.is_err();
        if let Err(error) = settled {
            response = self.replace(error.into(), counter);
        }
        if is_retried && self.once.engine().shutdown.initialized() {
            close_connection(&mut response);
        }
        response
    }

    fn is_final(&self, response: &Response) -> bool {
        // Nobody sees a webhook's answer. Its sender would have redelivered after an error, had it not got a 202.
        let is_webhook = self.options.background && self.options.common.key_from;
        match self.store_if {
            Some(is_final) => is_final(response),
            None => (!is_webhook || succeeded(response.status())) && (self.once.http().store_if)(response),
        }
    }

    /// Answers with `rejection` in place of the handler's response.
    pub(crate) fn replace(&self, rejection: Rejection, counter: &mut OutcomeCounter<'_>) -> Response {
        counter.outcome = Some(rejection.outcome());
        // Any record that it picked up from the handler's context is that of a call which the handler made.
        self.render(&rejection.without_record())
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
