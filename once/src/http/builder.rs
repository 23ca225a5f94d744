//! The builder's HTTP settings.

use std::fmt::Display;
use std::time::Duration;

use axum::http::request::Parts;
use axum::http::{HeaderName, Method};
use axum::response::{IntoResponse, Response};

use super::OnOversize;
use super::Rejection;
use super::settings::HttpSettings;
use crate::instance::OnceBuilder;

/// Settings for handlers and the layer.
impl OnceBuilder {
    fn with_http(mut self, change: impl FnOnce(&mut HttpSettings)) -> Self {
        change(&mut self.http);
        self
    }

    /// Whose key it is, from the request's head. `None` means no scope; an empty one is refused.
    ///
    /// The layer replays before any extractor runs, so read only what authentication middleware
    /// *outside* it has verified, such as an extension. Never trust a header that the client sets.
    ///
    /// ```
    /// #[derive(Clone)]
    /// struct UserId(u64);
    ///
    /// let once = once::Once::builder()
    ///     .scope(|head| head.extensions.get::<UserId>().map(|user| user.0))
    ///     .build()?;
    /// # Ok::<_, once::ConfigError>(())
    /// ```
    pub fn scope<S: Display>(self, scope: impl Fn(&Parts) -> Option<S> + Send + Sync + 'static) -> Self {
        self.with_http(|http| http.scope = Some(Box::new(move |head| scope(head).map(|scope| scope.to_string()))))
    }

    /// The request header that holds the key; `Idempotency-Key` by default.
    pub fn header(mut self, name: impl AsRef<str>) -> Self {
        let Some(name) = self.header_name("header", name) else { return self };
        self.with_http(|http| http.header = name)
    }

    /// The response header that is `true` on a replay; `Idempotency-Replayed` by default.
    pub fn replayed_header(mut self, name: impl AsRef<str>) -> Self {
        let Some(name) = self.header_name("replayed_header", name) else { return self };
        self.with_http(|http| http.replayed_header = name)
    }

    /// The methods that are guarded: POST, PUT, PATCH and DELETE by default. Others pass through.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.with_http(|http| http.methods = methods.into_iter().collect())
    }

    /// Answer 400 to a guarded request without a key. By default it runs unguarded.
    pub fn require_key(self, require_key: bool) -> Self {
        self.with_http(|http| http.require_key = require_key)
    }

    /// The largest body of a request with a key, in bytes; 1 MiB by default. More is a 413.
    pub fn max_body(self, bytes: usize) -> Self {
        self.with_http(|http| http.max_body = bytes)
    }

    /// The largest response body that is kept for a replay, in bytes; 1 MiB by default.
    pub fn max_response(self, bytes: usize) -> Self {
        self.with_http(|http| http.max_response = bytes)
    }

    /// What happens to a response over [`max_response`](Self::max_response).
    pub fn on_oversize(self, on_oversize: OnOversize) -> Self {
        self.with_http(|http| http.on_oversize = on_oversize)
    }

    /// Which responses are final, and so replayed; [`is_final`](super::is_final) by default.
    /// Any other response frees the key. A gRPC response must have a final `grpc-status` as well.
    pub fn store_if(self, is_final: impl Fn(&Response) -> bool + Send + Sync + 'static) -> Self {
        self.with_http(|http| http.store_if = Box::new(is_final))
    }

    /// Which response headers are stored and replayed; [`is_replayed_header`](super::is_replayed_header)
    /// by default. Hop-by-hop headers never are.
    pub fn replay_header_if(self, keep: impl Fn(&HeaderName) -> bool + Send + Sync + 'static) -> Self {
        self.with_http(|http| http.replay_header_if = Box::new(keep))
    }

    /// The `Retry-After` of a 409 or 503, rounded up to whole seconds; 1 second by default.
    pub fn retry_after(self, retry_after: Duration) -> Self {
        self.with_http(|http| http.retry_after = retry_after)
    }

    /// Renders rejections in your API's own shape. `Retry-After` is added where it is due.
    /// The layer answers a gRPC request with a status instead.
    ///
    /// ```
    /// let once = once::Once::builder()
    ///     .on_rejection(|rejection| (rejection.status(), format!("error: {}", rejection.code())))
    ///     .build()?;
    /// # Ok::<_, once::ConfigError>(())
    /// ```
    pub fn on_rejection<R: IntoResponse>(self, render: impl Fn(&Rejection) -> R + Send + Sync + 'static) -> Self {
        self.with_http(|http| http.on_rejection = Some(Box::new(move |rejection| render(rejection).into_response())))
    }
}
