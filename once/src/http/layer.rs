//! The tower layer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{MatchedPath, NestedPath, OriginalUri, Request};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use tower_layer::Layer;
use tower_service::Service;

use super::detach::Detachable;
use super::guard::{Guard, Kept, Own, Supplied};
use super::handover::{AnnotatedRoutes, Handover, Offer, route};
use super::key::Key;
use crate::engine::{Admission, Bid, Lease, Tally, Terms, Verdict};
use crate::instance::Context;
use crate::observe::Outcome;
use crate::{BoxError, Error, Namespace, Once};

/// Time for a route's first request to reach its handler, and so show whether it is annotated.
const HANDOVER_GRACE: Duration = Duration::from_millis(20);

/// Guards every route under it, annotated or not.
///
/// A handler with `#[idempotent]` keeps its own options, and one with `#[no_idempotency]` runs
/// free. Other routes replay *before* their extractors run, so put authentication outside this
/// layer. Put timeouts outside it too: one inside cancels the handler.
///
/// ```
/// use axum::{Router, routing::post};
/// use once::{IdempotencyLayer, Once};
///
/// let app: Router = Router::new()
///     .route("/orders", post(async || "created"))
///     .route("/uploads/{id}", post(async || "stored"))
///     .layer(IdempotencyLayer::new(Once::builder().build()?).except("/uploads/{id}"));
/// # Ok::<_, once::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct IdempotencyLayer(Arc<Config>);

#[derive(Debug, Clone)]
struct Config {
    once: Once,
    exceptions: Vec<String>,
    annotated: Arc<AnnotatedRoutes>,
}

impl IdempotencyLayer {
    /// Guards routes with this instance's store and settings.
    pub fn new(once: Once) -> Self {
        Self(Arc::new(Config { once, exceptions: Vec::new(), annotated: Arc::default() }))
    }

    /// Leaves a route alone: its key is not read or required, and its body is not buffered.
    /// An `#[idempotent]` handler there still guards itself.
    ///
    /// Write `path` as it is given to `Router::route`, behind the prefix of any `nest` below the layer.
    #[must_use]
    pub fn except(mut self, path: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).exceptions.push(path.into());
        self
    }
}

impl Config {
    fn is_excepted(&self, head: &Parts) -> bool {
        if self.exceptions.is_empty() {
            return false;
        }
        // The matched route is exact: a pattern that merely fits the path could be another route's.
        let (full, local) = match head.extensions.get::<MatchedPath>().map(MatchedPath::as_str) {
            Some(route) => {
                let prefix = head.extensions.get::<NestedPath>().map_or("", |nest| nest.as_str().trim_end_matches('/'));
                (route, route.strip_prefix(prefix).map_or(route, |rest| if rest.is_empty() { "/" } else { rest }))
            }
            None => (head.extensions.get::<OriginalUri>().map_or(&head.uri, |uri| &uri.0).path(), head.uri.path()),
        };
        self.exceptions.iter().any(|path| path == full || path == local)
    }

    /// Waits out a claim that an annotated handler is about to free: it is no reason to refuse.
    async fn outwait_handover(&self, head: &Parts, bid: &Bid) -> Option<Result<Admission<Lease>, Error>> {
        let route = route(head)?;
        if !self.annotated.contains(&route) {
            tokio::time::sleep(HANDOVER_GRACE).await;
        }
        let engine = self.once.engine();
        let bid = Bid { terms: Terms { wait: engine.monitor.store_timeout, ..bid.terms }, ..bid.clone() };
        let busy = |error: &Error| matches!(error, Error::InProgress | Error::Mismatch);
        if self.annotated.contains(&route) { Some(engine.wait(&bid, busy).await) } else { None }
    }
}

impl<S> Layer<S> for IdempotencyLayer {
    type Service = IdempotencyService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        IdempotencyService { inner, config: self.0.clone() }
    }
}

/// The service that [`IdempotencyLayer`] makes.
#[derive(Debug, Clone)]
pub struct IdempotencyService<S> {
    inner: S,
    config: Arc<Config>,
}

impl<S, B> Service<Request<B>> for IdempotencyService<S>
where
    S: Service<Request, Response: IntoResponse, Error: Send, Future: Send> + Clone + Send + 'static,
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.map(Body::new).into_parts();
        let (config, guard) = (&self.config, Guard::plain(&self.config.once));
        head.extensions.insert(config.once.clone());
        match if config.is_excepted(&head) { Ok(None) } else { guard.key(&head) } {
            Ok(Some(key)) => {
                // The service that was polled ready is the one to call.
                let clone = self.inner.clone();
                let ready = std::mem::replace(&mut self.inner, clone);
                Box::pin(guarded(ready, config.clone(), key, Box::new(Kept { head, body })))
            }
            Ok(None) => {
                // With no claim to hand over, a handover only keeps the request from counting twice.
                let is_counted =
                    config.once.engine().monitor.observer.is_some() && head.extensions.get::<Handover>().is_none();
                let counted =
                    is_counted.then(|| (Handover::new(Lease::KEYLESS, config.annotated.clone()), config.once.clone()));
                if let Some((handover, _)) = &counted {
                    head.extensions.insert(handover.clone());
                }
                let call =
                    Context::within_task(config.once.clone()).over(self.inner.call(Request::from_parts(head, body)));
                Box::pin(Unguarded { call, counted })
            }
            Err(rejection) => Box::pin(std::future::ready(Ok(guard.reject(rejection)))),
        }
    }
}

pin_project_lite::pin_project! {
    /// Not an async block, which would hold and copy the large call twice.
    struct Unguarded<F> {
        #[pin]
        call: F,
        counted: Option<(Handover, Once)>,
    }
}

impl<F: Future<Output = Result<R, E>>, R: IntoResponse, E> Future for Unguarded<F> {
    type Output = Result<Response, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = task::ready!(this.call.poll(cx));
        if let Some((_, once)) = this.counted.take_if(|(handover, _)| !handover.is_accepted()) {
            once.engine().monitor.count(Outcome::Bypassed);
        }
        Poll::Ready(result.map(IntoResponse::into_response))
    }
}

async fn guarded<S>(mut inner: S, config: Arc<Config>, key: Key, mut request: Box<Kept>) -> Result<Response, S::Error>
where
    S: Service<Request, Response: IntoResponse, Error: Send, Future: Send> + Send + 'static,
{
    let (guard, engine) = (Guard::plain(&config.once), config.once.engine());
    // Under another layer, the one nearest the handler decides.
    Handover::accept(&mut request.head).await;
    let draft = guard.draft(key, &mut request, Own::default()).await;
    let mut bid = match draft.and_then(|draft| Ok(draft.finish(Namespace::Layer, Supplied::default(), engine.terms)?)) {
        Ok(bid) => bid,
        Err(rejection) => return Ok(guard.reject(rejection)),
    };
    let admission = match engine.admit::<Lease>(&mut bid).await {
        Err(refusal @ (Error::InProgress | Error::Mismatch)) => {
            Box::pin(config.outwait_handover(&request.head, &bid)).await.unwrap_or(Err(refusal))
        }
        admission => admission,
    };
    let (lease, outcome) = match guard.ticket_or_response(admission) {
        Ok(admitted) => admitted,
        Err(response) => return Ok(response),
    };

    let handover = Handover::new(lease, config.annotated.clone());
    request.head.extensions.insert(handover.clone());
    let (offered, once) = (handover.clone(), config.once.clone());
    let work = async move {
        let offer = Offer { handover: &offered, monitor: &once.engine().monitor, outcome };
        let result = inner.call(request.into_request()).await.map(IntoResponse::into_response);
        let Some(lease) = offer.handover.take() else { return result };
        let mut tally = Tally::new(offer.monitor, Some(outcome));
        match result {
            Ok(response) => Ok(Guard::plain(&once).record(lease, response, &mut tally).await),
            Err(error) => {
                lease.end(Verdict::Failed).await;
                Err(error)
            }
        }
    };
    Detachable::new(&config.once, Some(&handover), Box::pin(Context::new(config.once.clone(), Some(bid.id)).over(work)))
        .await
}
