//! Tells "no such route" from a handler's own 404. Only the second is final.

use std::sync::LazyLock;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{MatchedPath, OriginalUri, Request};
use axum::http::request::Parts;
use axum::http::{Extensions, StatusCode};
use axum::response::Response;
use futures_util::FutureExt;
use tower_service::Service;

/// The extensions of a request that has matched no route so far.
pub(crate) struct Unrouted(Extensions);

impl Unrouted {
    pub(crate) fn of(head: &Parts) -> Option<Self> {
        head.extensions.get::<MatchedPath>().is_none().then(|| Self(head.extensions.clone()))
    }

    /// Any 404 of a fallback is "no such route". Where a router inside the layer may have found a
    /// handler, only a 404 like axum's own is: one with no body.
    pub(crate) fn found_no_route(self, response: &Response) -> bool {
        response.status() == StatusCode::NOT_FOUND && (response.body().is_end_stream() || self.went_to_a_fallback())
    }

    fn went_to_a_fallback(self) -> bool {
        // Detects `nest_service`: axum hides its prefix, but prepends it to the pattern of this probe route.
        static NEXT_ROUTER: LazyLock<Router> = LazyLock::new(|| {
            let has_prefix =
                async |route: MatchedPath| if route.as_str() == "/" { StatusCode::NOT_FOUND } else { StatusCode::OK };
            Router::new().route("/", axum::routing::get(has_prefix))
        });
        let is_in_a_router = self.0.get::<OriginalUri>().is_some();
        let mut request = Request::new(Body::empty());
        *request.extensions_mut() = self.0;
        let answer = NEXT_ROUTER.clone().call(request).now_or_never();
        is_in_a_router && matches!(answer, Some(Ok(response)) if response.status() == StatusCode::NOT_FOUND)
    }
}
