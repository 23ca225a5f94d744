//! The settings in force for one request. `request/` and `response/` add the steps before and after its handler.

use axum::http::header::RETRY_AFTER;
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};

use super::request::key::{self, Key};
use super::response::rejection::whole_seconds;
use super::response::replay;
use super::{Rejection, grpc};
use crate::engine::{CallSettings, Options};
use crate::error::Error;
use crate::format::Compare;
use crate::instance::{NotRun, Once};
use crate::observe::Outcome;

/// A handler's overrides, as its attribute writes them.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct HandlerOptions {
    pub common: Options,
    /// Whether it has `recover` or `background`.
    pub recover: bool,
    pub background: bool,
    pub require_key: Option<bool>,
    pub header: Option<HeaderName>,
    pub max_body: Option<usize>,
    pub max_response: Option<usize>,
}

/// The settings in force for one request.
pub(crate) struct Guard<'a> {
    pub(crate) once: &'a Once,
    pub(crate) options: &'static HandlerOptions,
    pub(crate) store_if: Option<fn(&Response) -> bool>,
    /// Whether rejections are gRPC statuses.
    pub(crate) is_grpc: bool,
}

impl<'a> Guard<'a> {
    /// The builder's settings, with no overrides.
    pub(crate) fn plain(once: &'a Once) -> Self {
        static NONE: HandlerOptions = HandlerOptions {
            common: Options::NONE,
            recover: false,
            background: false,
            require_key: None,
            header: None,
            max_body: None,
            max_response: None,
        };
        Self { once, options: &NONE, store_if: None, is_grpc: false }
    }

    /// The builder's settings, answering in the protocol of this request.
    pub(crate) fn for_request(once: &'a Once, head: &Parts) -> Self {
        Self { is_grpc: grpc::is_grpc(&head.headers), ..Self::plain(once) }
    }

    #[inline]
    pub(crate) fn settings(&self) -> CallSettings {
        self.once.engine().defaults.with(&self.options.common)
    }

    pub(crate) fn compare(&self) -> Compare {
        self.options.common.compare.unwrap_or(self.once.engine().defaults.compare)
    }

    pub(crate) fn key_header(&self) -> &HeaderName {
        self.options.header.as_ref().unwrap_or(&self.once.http().header)
    }

    /// The key to guard this request with, or `None` to let it pass.
    pub(crate) fn key(&self, head: &Parts) -> Result<Option<Key>, Rejection> {
        let settings = self.once.http();
        let HandlerOptions { recover, background, require_key, .. } = *self.options;
        // Recovery finishes a request of any method, so its retry must find the same key.
        if !recover && !settings.methods.contains(&head.method) {
            return Ok(None);
        }
        // After a 5xx the work is still owed, and a retry without a key would order it again.
        let require_key = require_key.unwrap_or(settings.require_key || (recover && !background));
        let header = self.key_header();
        match key::find(&head.headers, header, self.once.engine().max_key_len)? {
            None if require_key => Err(Rejection::missing_key(header)),
            key => Ok(key),
        }
    }

    /// The 202 of `background` work. It says when to ask again.
    pub(crate) fn accepted(&self) -> Response {
        (StatusCode::ACCEPTED, [(RETRY_AFTER, whole_seconds(self.once.http().retry_after))]).into_response()
    }

    /// The response to a request whose handler does not run.
    pub(crate) fn answer(&self, not_run: NotRun) -> Response {
        let monitor = &self.once.engine().monitor;
        let (id, rejection) = match not_run {
            NotRun::Replay(id, record) => match replay::replay(record, self.once.http()) {
                Ok(response) => {
                    monitor.count(Outcome::Replayed);
                    return response;
                }
                Err(rejection) => (id, rejection),
            },
            NotRun::Accepted(_, outcome) => {
                monitor.count(outcome);
                return self.accepted();
            }
            NotRun::Refused(id, Error::Mismatch) if self.compare() == Compare::Bytes => (id, Rejection::bytes_differ()),
            NotRun::Refused(id, error) => (id, error.into()),
        };
        self.reject(rejection.of_record(id))
    }

    pub(crate) fn reject(&self, rejection: impl Into<Rejection>) -> Response {
        let rejection = rejection.into();
        self.once.engine().monitor.count(rejection.outcome());
        self.render(&rejection)
    }

    pub(crate) fn render(&self, rejection: &Rejection) -> Response {
        let settings = self.once.http();
        if self.is_grpc {
            grpc::rejection::render(rejection, settings.retry_after)
        } else {
            rejection.render(Some(settings))
        }
    }
}
