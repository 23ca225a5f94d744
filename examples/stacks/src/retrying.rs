//! A reqwest client whose retries are safe. Copy this file: it does not depend on `once`.

use std::time::{Duration, SystemTime};

use http::header::{CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER};
use http::{Extensions, HeaderMap, StatusCode};
use reqwest::{Request, Response, ResponseBuilderExt};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next, Result};
use reqwest_retry::{RetryPolicy, RetryTransientMiddleware, Retryable, RetryableStrategy};
use tokio::time::Instant;

pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// An answer that asks for a longer wait goes to the caller.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Wraps `client` so that all attempts at a request carry one key. `policy` limits the attempts.
pub fn with_retries(client: reqwest::Client, policy: impl RetryPolicy + Send + Sync + 'static) -> ClientWithMiddleware {
    ClientBuilder::new(client)
        // The order matters: inside the retries, each attempt would get a key of its own.
        .with(AddKey)
        .with(RetryTransientMiddleware::new_with_policy_and_strategy(policy, WhenSafe))
        .with(Attempt)
        .build()
}

/// Gives a request a random key, unless its caller has chosen one.
struct AddKey;

#[async_trait::async_trait]
impl Middleware for AddKey {
    async fn handle(&self, mut request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        if !request.method().is_safe() && !request.headers().contains_key(IDEMPOTENCY_KEY) {
            let key = HeaderValue::try_from(uuid::Uuid::new_v4().to_string()).map_err(Error::middleware)?;
            request.headers_mut().insert(IDEMPOTENCY_KEY, key);
        }
        next.run(request, extensions).await
    }
}

/// Does what `reqwest-retry` cannot: it waits for `Retry-After`, and reads the body.
struct Attempt;

/// In the request's extensions, which its attempts share.
#[derive(Clone)]
struct NotBefore(Instant);

/// In the extensions of a response that is worth a retry.
#[derive(Clone)]
struct TryAgain;

#[async_trait::async_trait]
impl Middleware for Attempt {
    async fn handle(&self, request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        // Waiting before an attempt lets the backoff count towards it, and returns the last answer at once.
        if let Some(NotBefore(instant)) = extensions.remove() {
            tokio::time::sleep_until(instant).await;
        }
        let mut response = next.run(request, extensions).await?;

        let mut whole = http::Response::builder()
            .status(response.status())
            .version(response.version())
            .url(response.url().clone())
            .body(())
            .map_err(Error::middleware)?;
        whole.extensions_mut().extend(std::mem::take(response.extensions_mut()));
        *whole.headers_mut() = std::mem::take(response.headers_mut());
        // Read here, so that a body which breaks off is retried too.
        let body = response.bytes().await?;

        let delay = retry_after(whole.headers()).unwrap_or_default();
        if is_retryable(whole.status(), whole.headers(), &body) && delay <= MAX_RETRY_AFTER {
            extensions.insert(NotBefore(Instant::now() + delay));
            whole.extensions_mut().insert(TryAgain);
        }
        Ok(whole.map(|()| body).into())
    }
}

fn is_retryable(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> bool {
    // A replay is the same every time.
    if status.as_u16() < 400 || headers.contains_key("idempotency-replayed") {
        return false;
    }
    retryable_of_problem(headers, body).unwrap_or(match status.as_u16() {
        // Without `Retry-After` it is the application's own conflict.
        409 => headers.contains_key(RETRY_AFTER),
        408 | 429 | 500.. => true,
        _ => false,
    })
}

fn retryable_of_problem(headers: &HeaderMap, body: &[u8]) -> Option<bool> {
    headers.get(CONTENT_TYPE).filter(|kind| kind.as_bytes().starts_with(b"application/problem+json"))?;
    serde_json::from_slice::<serde_json::Value>(body).ok()?.get("retryable")?.as_bool()
}

/// `once` sends seconds. A gateway in front of it may send a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
    }
}

struct WhenSafe;

impl RetryableStrategy for WhenSafe {
    fn handle(&self, result: &Result<Response>) -> Option<Retryable> {
        let try_again = match result {
            Ok(response) => response.extensions().get::<TryAgain>().is_some(),
            // With a key it does not matter how far the request got.
            Err(Error::Reqwest(error)) => !error.is_builder() && !error.is_redirect(),
            Err(Error::Middleware(_)) => false,
        };
        try_again.then_some(Retryable::Transient)
    }
}
