//! A request with a key, on a route whose handler has been seen to be annotated.
//!
//! The layer claims nothing for it. But the application's own code may send it to a plain handler
//! instead. The layer then records that response afterwards, and guards the route from then on.

use std::sync::Arc;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tower_service::Service;

use super::routes::Route;
use super::{Config, guarded};
use crate::engine::Lease;
use crate::format::Namespace;
use crate::http::buffer::known_length;
use crate::http::guard::Guard;
use crate::http::request::BoxedRequest;
use crate::http::request::identity::{OverriddenParts, ScopeAndFingerprint};
use crate::http::request::key::Key;
use crate::instance::Runner;

/// Whether the body can be read first, without holding up a stream or refusing what the handler allows.
pub(super) fn can_watch(config: &Config, BoxedRequest { head, body }: &BoxedRequest) -> bool {
    known_length(&head.headers, body).is_some_and(|length| length <= config.once.http().max_body as u64)
}

pub(super) async fn watched<S>(
    mut inner: S,
    config: Arc<Config>,
    route: Arc<Route>,
    key: Key,
    mut request: Box<BoxedRequest>,
) -> Result<Response, S::Error>
where
    S: Service<Request, Response: IntoResponse, Error: Send, Future: Send> + Send + 'static,
{
    let guard = Guard::plain(&config.once);
    let identity = match guard.identity(&mut request, OverriddenParts::default()).await {
        Ok(_) if route.is_plain() => return Box::pin(guarded(inner, config, Some(route), key, request)).await,
        Ok(identity) => identity,
        Err(rejection) => return Ok(guard.reject(rejection)),
    };
    let call = config.pass(&mut inner, request.head, request.body, Some(&config.routes), Some(route.clone()));
    let handover = call.watched.as_ref().map(|(handover, _)| handover.clone());
    let response = call.await?;
    if route.is_plain()
        && handover.is_some_and(|handover| !handover.is_accepted())
        && let Ok(mut claim) = identity.finish(&guard, Namespace::Layer, &key, ScopeAndFingerprint::default())
    {
        // The work has run, so a shutdown must let its record in. The request is counted already.
        claim.origin.is_part_of_running_work = true;
        if let Ok(mut runner) = Runner::<Lease>::admit(&config.once, &claim).await {
            runner.count_as(None);
            return Ok(guard.record(runner, response).await);
        }
    }
    Ok(response)
}
