//! The HTTP settings of a `Once`, and their defaults.

use std::time::Duration;

use axum::http::Method;
use axum::http::header::{self, HeaderName};
use axum::http::request::Parts;
use axum::response::Response;

use super::Rejection;
use crate::engine::check_duration;
use crate::error::ConfigError;

/// What happens to a response of known length that is over `max_response`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnOversize {
    /// The client gets it whole. A retry gets a 500 that names its status, and does not run.
    #[default]
    Deliver,
    /// The client gets a 500 and the key is freed, so **a retry runs again**.
    Reject,
}

type Callback<Input, Output> = Box<dyn Fn(&Input) -> Output + Send + Sync>;

pub(crate) struct HttpSettings {
    pub(crate) header: HeaderName,
    pub(crate) replayed_header: HeaderName,
    pub(crate) methods: Vec<Method>,
    pub(crate) require_key: bool,
    pub(crate) max_body: usize,
    pub(crate) max_response: usize,
    pub(crate) on_oversize: OnOversize,
    pub(crate) retry_after: Duration,
    pub(crate) scope: Option<Callback<Parts, Option<String>>>,
    pub(crate) store_if: Callback<Response, bool>,
    pub(crate) replay_header_if: Callback<HeaderName, bool>,
    pub(crate) on_rejection: Option<Callback<Rejection, Response>>,
}

impl Default for HttpSettings {
    fn default() -> Self {
        Self {
            header: HeaderName::from_static("idempotency-key"),
            replayed_header: HeaderName::from_static("idempotency-replayed"),
            methods: vec![Method::POST, Method::PUT, Method::PATCH, Method::DELETE],
            require_key: false,
            max_body: 1 << 20,
            max_response: 1 << 20,
            on_oversize: OnOversize::Deliver,
            retry_after: Duration::from_secs(1),
            scope: None,
            store_if: Box::new(is_final),
            replay_header_if: Box::new(is_replayed_header),
            on_rejection: None,
        }
    }
}

impl HttpSettings {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        check_duration("retry_after", self.retry_after)?;
        let amounts =
            [("methods", self.methods.len()), ("max_body", self.max_body), ("max_response", self.max_response)];
        if let Some((setting, _)) = amounts.into_iter().find(|(_, amount)| *amount == 0) {
            return Err(ConfigError::new(setting, "must not be zero or empty"));
        }
        Ok(())
    }
}

/// The default of `store_if`: every response is final, except those that ask for the request again.
///
/// Those are 5xx, any 4xx with `Retry-After`, and 307, 308, 401, 405, 407, 408, 411, 415, 421,
/// 425, 426, 428, 429 and 431. Each of these says that the request was not acted on, and that it
/// can succeed later, elsewhere or with other headers.
pub fn is_final(response: &Response) -> bool {
    match response.status() {
        status
            if matches!(
                status.as_u16(),
                307 | 308 | 401 | 405 | 407 | 408 | 411 | 415 | 421 | 425 | 426 | 428 | 429 | 431
            ) =>
        {
            false
        }
        status if status.is_client_error() => !response.headers().contains_key(header::RETRY_AFTER),
        status => !status.is_server_error(),
    }
}

/// The default of `replay_header_if`: every header but `Set-Cookie` and `Date`.
pub fn is_replayed_header(name: &HeaderName) -> bool {
    name != header::SET_COOKIE && name != header::DATE
}
