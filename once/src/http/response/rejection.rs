//! The responses that `once` gives in place of a handler's.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};

use crate::error::Error;
use crate::format::RecordId;
use crate::http::settings::HttpSettings;
use crate::instance::{Once, unsettled};
use crate::observe::Outcome;
use crate::problem::Problem;

pub(crate) const PROBLEM_JSON: &str = "application/problem+json";

const KEY_REUSED: &str = "This key was first used with another method, path, query, body, credentials or tenant. Repeat \
    that request exactly, or use a new key for a new one. A server whose callers refresh their credentials should set `scope`.";
const CHECK_FIRST: &str = "Check its effect before you send it with a new key.";

/// Why a request got an answer from `once` and not from its handler.
///
/// As a response it is an RFC 9457 problem, unless
/// [`on_rejection`](crate::OnceBuilder::on_rejection) renders it. Its text never holds the key or
/// a store's error.
///
/// ```
/// let rejection = once::http::Rejection::from(once::Error::InProgress);
/// assert_eq!(rejection.status(), 409);
/// assert_eq!(rejection.code(), "idempotency_in_progress");
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rejection {
    problem: &'static Problem,
    detail: Cow<'static, str>,
    record: Option<Box<RecordId>>,
    /// Whether the retry must reach another instance.
    closes_connection: bool,
}

impl Rejection {
    /// The HTTP status.
    pub fn status(&self) -> StatusCode {
        self.problem.status
    }

    /// A stable name for programs, such as `idempotency_key_conflict`.
    pub fn code(&self) -> &'static str {
        self.problem.code
    }

    /// A short name for people.
    pub fn title(&self) -> &'static str {
        self.problem.title
    }

    /// What happened, and what the client should do.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// Whether the same request may succeed if it is simply sent again, with the same key.
    pub fn is_retryable(&self) -> bool {
        self.asks_to_wait() || self.outcome() == Outcome::RequestUnreadable
    }

    /// The record that an operator must look at, if retries get this rejection until one does.
    /// It is the problem's `instance`.
    ///
    /// An [`Error`] that is converted inside guarded work names that work's record, even if a call of that work gave it.
    pub fn record_id(&self) -> Option<RecordId> {
        self.record.as_deref().copied()
    }

    /// Names the record, here and in the log, if this answer to a claim needs an operator.
    pub(crate) fn of_record(mut self, id: RecordId) -> Self {
        if self.outcome().needs_operator() {
            tracing::warn!(%id, code = self.code(), "an idempotency key needs an operator");
            self.record = Some(Box::new(id));
        }
        self
    }

    fn new(outcome: Outcome, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { problem: Problem::of(outcome), detail: detail.into(), record: None, closes_connection: false }
    }

    pub(crate) fn missing_key(header: &HeaderName) -> Self {
        Self::new(
            Outcome::MissingKey,
            format!("Send a unique value, such as a UUID, in the `{header}` header, and repeat it on retries."),
        )
    }

    pub(crate) fn bytes_differ() -> Self {
        Self::new(
            Outcome::Mismatch,
            format!("{KEY_REUSED} Requests are compared byte for byte, so order and white space count."),
        )
    }

    pub(crate) fn request_too_large(limit: usize) -> Self {
        Self::new(Outcome::RequestTooLarge, format!("The request did not run. Send a body of at most {limit} bytes."))
    }

    pub(crate) fn request_broke_off(by_limit: bool) -> Self {
        match by_limit {
            true => Self::new(Outcome::RequestTooLarge, "The request did not run. Send a smaller body."),
            false => {
                Self::new(Outcome::RequestUnreadable, "The body broke off, and the request did not run. Send it again.")
            }
        }
    }

    pub(crate) fn key_on_a_stream() -> Self {
        Self::new(
            Outcome::InvalidKey,
            "The call did not run: only a unary call can have a key. Send a streaming call without one.",
        )
    }

    /// A stream that waits cannot be told from a unary request that the network holds up.
    pub(crate) fn request_stayed_open() -> Self {
        Self::new(
            Outcome::RequestUnreadable,
            "The call did not run: its request did not end. Send a streaming call without a key, or a unary call again.",
        )
    }

    pub(crate) fn response_too_large(status: StatusCode) -> Self {
        let status = status.as_u16();
        let detail =
            format!("The request has run, with status {status}, but its response is too large to keep. {CHECK_FIRST}");
        Self::new(Outcome::ResponseTooLarge, detail)
    }

    pub(crate) fn response_refused() -> Self {
        Self::new(
            Outcome::ResponseTooLarge,
            "The response is too large to keep, and was discarded. A retry runs the request again.",
        )
    }

    pub(crate) fn not_replayable() -> Self {
        Self::new(
            Outcome::NotReplayable,
            format!("The request has run, but its response cannot be sent again. {CHECK_FIRST}"),
        )
    }

    pub(crate) fn outcome(&self) -> Outcome {
        self.problem.outcome
    }

    /// Whether the client is told how long to wait before its retry.
    pub(crate) fn asks_to_wait(&self) -> bool {
        matches!(self.outcome(), Outcome::InProgress | Outcome::StoreUnavailable)
    }

    pub(crate) fn render(&self, settings: Option<&HttpSettings>) -> Response {
        let mut response = match settings.and_then(|settings| settings.on_rejection.as_ref()) {
            Some(render) => render(self),
            None => self.problem_json(),
        };
        if self.asks_to_wait() {
            let delay = settings.map_or(Duration::from_secs(1), |settings| settings.retry_after);
            response.headers_mut().entry(RETRY_AFTER).or_insert(whole_seconds(delay));
        }
        if self.closes_connection {
            close_connection(&mut response);
        }
        response
    }

    fn problem_json(&self) -> Response {
        let mut body = serde_json::json!({
            "type": format!("urn:once:{}", self.code()),
            "title": self.title(),
            "status": self.status().as_u16(),
            "detail": self.detail(),
            "code": self.code(),
            "retryable": self.is_retryable(),
            // Stripe's Node SDK takes any body without `error` for a success, whatever its status.
            "error": { "code": self.code(), "message": self.detail() },
        });
        if let Some(id) = &self.record {
            body["instance"] = id.to_string().into();
        }
        (self.status(), [(CONTENT_TYPE, PROBLEM_JSON)], body.to_string()).into_response()
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        let record = unsettled::report_response(&error).map(Box::new);
        let detail: Cow<_> = match &error {
            Error::InProgress => "A request with this key is still running. Retry with the same key.".into(),
            Error::Mismatch => KEY_REUSED.into(),
            Error::OutcomeUnknown => format!("The first request with this key was interrupted. {CHECK_FIRST}").into(),
            Error::StepFailed(_) => format!("A part of the first request with this key failed. {CHECK_FIRST}").into(),
            Error::Cancelled => {
                format!("The request with this key was cancelled, perhaps midway. {CHECK_FIRST}").into()
            }
            Error::InvalidKey(cause) => format!("The idempotency key {cause}. Send one key, such as a UUID.").into(),
            Error::InvalidScope => "The key belongs to no caller. Authenticate, and retry.".into(),
            Error::Store(_) => "The request was not completed. Retry with the same key.".into(),
            Error::Commit(_) => {
                "The commit was not confirmed. A retry is safe if this request had a key, and repeats it.".into()
            }
            Error::Codec(_) | Error::RecordUnreadable => {
                format!("A request with this key is on record, but the record cannot be read. {CHECK_FIRST}").into()
            }
            Error::InputTooLarge => "The request did not run. It is too large to be saved, so send less.".into(),
            Error::Fingerprint(_)
            | Error::InputNotSaved(..)
            | Error::Config(_)
            | Error::AlreadyComplete
            | Error::NotFound(_) => "The request did not run. The server's log names the cause.".into(),
        };
        let closes_connection = matches!(&error, Error::Store(error) if error.is_shutting_down());
        Self { record, closes_connection, ..Self::new(error.outcome(), detail) }
    }
}

/// A wait as `Retry-After` has it, rounded up.
pub(crate) fn whole_seconds(delay: Duration) -> HeaderValue {
    delay.as_secs().saturating_add((delay.subsec_nanos() > 0).into()).into()
}

/// Makes a keep-alive client connect anew for its retry. hyper leaves the header out of HTTP/2.
pub(super) fn close_connection(response: &mut Response) {
    let _ = response.headers_mut().try_insert(CONNECTION, HeaderValue::from_static("close"));
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.title(), self.detail())
    }
}

impl std::error::Error for Rejection {}

/// The RFC 9457 problem. `on_rejection` is not applied, so that it can fall back on this.
impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        self.render(None)
    }
}

/// The error's [`Rejection`], rendered as the task's or the installed [`Once`] would.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        Rejection::from(self).render(Once::configured().as_ref().map(Once::http))
    }
}
