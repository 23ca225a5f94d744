//! The tower layer.

mod annotated;
mod exceptions;
pub(super) mod handover;
mod routes;
mod unrouted;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{self, Poll};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::ACCEPT_ENCODING;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use tower_layer::Layer;
use tower_service::Service;

use self::exceptions::Exceptions;
use self::handover::{EndClaimOnDrop, Handover};
use self::routes::{Route, Routes};
use self::unrouted::Unrouted;
use crate::engine::{Lease, WorkResult};
use crate::error::BoxError;
use crate::format::Namespace;
use crate::http::grpc;
use crate::http::guard::Guard;
use crate::http::request::BoxedRequest;
use crate::http::request::identity::{OverriddenParts, ScopeAndFingerprint};
use crate::http::request::key::Key;
use crate::http::response::record::unless_incomplete;
use crate::instance::detach::Detachable;
use crate::instance::{Context, Extent, InContext, Once, Runner};
use crate::observe::Outcome;

/// Guards every route under it.
///
/// Routes replay *before* their extractors run, so put authentication outside this layer. Put
/// timeouts outside it too: one inside cancels the handler.
///
/// Keep handlers that have `#[idempotent]` or `#[no_idempotency]` out of it: merge them in after
/// the layer, or name them in [`except`](Self::except). They also work under it, with a warning,
/// but the layer's own checks apply until a request has reached them.
///
/// On a tonic server it guards unary calls: it reads `grpc-status`, and its rejections are statuses.
///
/// ```
/// use axum::{Extension, Router, routing::post};
/// use once::{IdempotencyLayer, Once, idempotent};
///
/// #[idempotent(ttl = "7d")]
/// async fn refund() {}
///
/// let once = Once::builder().build()?;
/// let app: Router = Router::new()
///     .route("/orders", post(async || "created"))
///     .layer(IdempotencyLayer::new(once.clone()))
///     .merge(Router::new().route("/refunds", post(refund)).layer(Extension(once)));
/// # Ok::<_, once::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct IdempotencyLayer(Arc<Config>);

#[derive(Debug, Clone)]
struct Config {
    once: Once,
    exceptions: Exceptions,
    routes: Arc<Routes>,
}

impl IdempotencyLayer {
    /// Guards routes with this instance's store and settings.
    pub fn new(once: Once) -> Self {
        Self(Arc::new(Config { once, exceptions: Exceptions::default(), routes: Arc::default() }))
    }

    /// Leaves a route alone: its key is not read or required, and its body is not buffered.
    /// An `#[idempotent]` handler there still guards itself.
    ///
    /// Write `path` as it is given to `Router::route`, behind the prefix of any `nest` below the layer.
    /// Around a whole `Router` or a `nest_service` the layer sees no routes, so there only a whole,
    /// literal path works; anything else is logged as a warning.
    #[must_use]
    pub fn except(mut self, path: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).exceptions.add(path.into());
        self
    }
}

impl Config {
    /// Calls `inner` without guarding. `routes` is `None` for an excepted path or an unguarded method.
    fn pass<S: Service<Request>>(
        &self,
        inner: &mut S,
        mut head: Parts,
        body: Body,
        routes: Option<&Arc<Routes>>,
        route: Option<Arc<Route>>,
    ) -> Unguarded<S::Future> {
        head.extensions.insert(self.once.clone());
        let can_learn = route.as_ref().is_some_and(|route| !route.is_plain());
        let is_watched =
            (can_learn || self.once.engine().monitor.observer.is_some()) && head.extensions.get::<Handover>().is_none();
        let watched = is_watched.then(|| (Handover::new(None, routes.cloned(), route), self.once.clone()));
        if let Some((handover, _)) = &watched {
            head.extensions.insert(handover.clone());
        }
        // An excepted route ignores keys, so steps there would silently run again.
        let is_excepted = routes.is_none() && self.exceptions.contain(&head);
        let extent = if is_excepted { Extent::Outside } else { Extent::WholeWork };
        let call = Context::within_task(self.once.clone(), extent).over(inner.call(Request::from_parts(head, body)));
        Unguarded { call, watched }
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
        let (head, body) = request.map(Body::new).into_parts();
        let (config, guard) = (&self.config, Guard::plain(&self.config.once));
        if !config.once.http().methods.contains(&head.method) || config.exceptions.contain(&head) {
            return Box::pin(config.pass(&mut self.inner, head, body, None, None));
        }
        let route = config.routes.find(&head);
        let (key, request) = (guard.key(&head), BoxedRequest { head, body });
        // The service that was polled ready is the one to call.
        let mut take_inner = || {
            let clone = self.inner.clone();
            std::mem::replace(&mut self.inner, clone)
        };
        match (key, route.as_ref().filter(|route| route.is_annotated())) {
            (Ok(Some(key)), None) => Box::pin(guarded(take_inner(), config.clone(), route, key, Box::new(request))),
            (Ok(Some(key)), Some(route)) if annotated::can_watch(config, &request) => {
                Box::pin(annotated::watched(take_inner(), config.clone(), route.clone(), key, Box::new(request)))
            }
            (Err(rejection), None) => {
                Box::pin(std::future::ready(Ok(Guard::for_request(&config.once, &request.head).reject(rejection))))
            }
            _ => Box::pin(config.pass(&mut self.inner, request.head, request.body, Some(&config.routes), route)),
        }
    }
}

pin_project_lite::pin_project! {
    /// Not an async block, which would hold and copy the large call twice.
    struct Unguarded<F> {
        #[pin]
        call: InContext<F>,
        // Tells whether an annotated handler got the request, and so has counted it.
        watched: Option<(Handover, Once)>,
    }
}

impl<F: Future<Output = Result<R, E>>, R: IntoResponse, E> Future for Unguarded<F> {
    type Output = Result<Response, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let result = task::ready!(this.call.as_mut().poll(cx));
        let result = result.map(|response| unless_incomplete(this.call.take_value(), response.into_response()));
        if let Some((handover, once)) = this.watched.take_if(|(handover, _)| !handover.is_accepted()) {
            once.engine().monitor.count(Outcome::Bypassed);
            if let Ok(response) = &result {
                handover.note_unannotated_answer(response.status());
            }
        }
        Poll::Ready(result)
    }
}

/// A retry may accept other encodings than this request does, and every client can read a plain body.
fn ask_for_no_compression(headers: &mut HeaderMap, is_grpc: bool) {
    let name = if is_grpc { grpc::ACCEPT_ENCODING } else { ACCEPT_ENCODING };
    if headers.contains_key(&name) {
        let _ = headers.try_insert(name, HeaderValue::from_static("identity"));
    }
}

async fn guarded<S>(
    mut inner: S,
    config: Arc<Config>,
    route: Option<Arc<Route>>,
    key: Key,
    mut request: Box<BoxedRequest>,
) -> Result<Response, S::Error>
where
    S: Service<Request, Response: IntoResponse, Error: Send, Future: Send> + Send + 'static,
{
    let guard = Guard::for_request(&config.once, &request.head);
    // Under another layer, the one nearest the handler decides.
    Handover::free(&mut request.head).await;
    let is_grpc = guard.is_grpc;
    // The gRPC steps are boxed, so that they add nothing to the future of a plain request.
    if is_grpc
        && let Err(rejection) = Box::pin(grpc::request::buffer(&mut request.body, config.once.http().max_body)).await
    {
        return Ok(guard.reject(rejection));
    }
    // In a block, so that the claim and its share of the body are not kept while the work runs.
    let (admitted, mut first_request) = {
        let identity = match guard.identity(&mut request, OverriddenParts::default()).await {
            Ok(identity) => identity,
            Err(rejection) => return Ok(guard.reject(rejection)),
        };
        let claim = match identity.finish(&guard, Namespace::Layer, &key, ScopeAndFingerprint::default()) {
            Ok(claim) => claim,
            Err(error) => return Ok(guard.reject(error)),
        };
        let first_request = route.as_ref().and_then(Route::first_request);
        (Runner::<Lease>::admit(&config.once, &claim).await, first_request)
    };
    if let Some(known) = route.as_ref().filter(|_| admitted.is_err()) {
        // The claim in the way may be one that an annotated handler is about to free.
        if first_request.take().is_some() {
            Box::pin(known.settled(config.once.engine().monitor.store_timeout)).await;
        }
        if known.is_annotated() {
            let BoxedRequest { head, body } = *request;
            return Box::pin(config.pass(&mut inner, head, body, Some(&config.routes), route)).await;
        }
    }
    let runner = match admitted {
        Ok(runner) => runner,
        Err(not_run) => return Ok(guard.answer(not_run)),
    };

    let unrouted = Unrouted::of(&request.head);
    let context = runner.context();
    let handover = Handover::new(Some(runner), Some(config.routes.clone()), route);
    request.head.extensions.insert(config.once.clone());
    request.head.extensions.insert(handover.clone());
    ask_for_no_compression(&mut request.head.headers, is_grpc);
    let sent = handover.clone();
    let once = config.once.clone();
    let work = async move {
        let _end_claim = EndClaimOnDrop(&sent);
        // In a block, so that the call and the recording share their place in this future.
        let result = {
            let mut call = pin!(inner.call(request.into_request()));
            poll_fn(|cx| {
                let poll = call.as_mut().poll(cx);
                if let Some(first_request) = first_request.take() {
                    first_request.arrived();
                }
                poll.map_ok(IntoResponse::into_response)
            })
            .await
        };
        let Some(runner) = sent.take() else { return result };
        let reached_a_handler = match (&result, unrouted) {
            (Err(_), _) => false,
            (Ok(response), None) => !sent.note_unannotated_answer(response.status()),
            (Ok(response), Some(unrouted)) => !unrouted.found_no_route(response),
        };
        let guard = Guard { is_grpc, ..Guard::plain(&once) };
        match result {
            Ok(response) if reached_a_handler && is_grpc && grpc::is_grpc_response(&response) => {
                Ok(Box::pin(guard.record_grpc(runner, response)).await)
            }
            // The layer cannot see extractors. A 4xx that asks for the request again is taken for one's rejection.
            Ok(response) if reached_a_handler && response.status().is_client_error() && !guard.is_final(&response) => {
                Ok(Box::pin(guard.settle(runner, WorkResult::Rejected, response)).await)
            }
            Ok(response) if reached_a_handler => Ok(guard.record(runner, response).await),
            result => {
                let _ = Box::pin(runner.settle(if result.is_ok() { WorkResult::Rejected } else { WorkResult::Failed }))
                    .await;
                result
            }
        }
    };
    let work = Box::pin(context.over(work));
    Detachable::new(&config.once, guard.settings().detached_limit, Some(handover.accepted()), work).await
}
