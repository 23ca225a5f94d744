//! What the layer has learnt about each route: whether its handler has an attribute.
//!
//! axum erases handlers, so that shows only when a request reaches one. The layer steps aside for
//! such a route from then on, which is safe only if the route cannot lead to any other handler.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use axum::extract::{MatchedPath, NestedPath};
use axum::http::Method;
use axum::http::request::Parts;
use foldhash::fast::RandomState;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

/// Clients choose the path under a wildcard. Past this many, the layer keeps guarding.
const MAX_ROUTES_PER_PATTERN: usize = 64;

const UNKNOWN: u8 = 0;
const ANNOTATED: u8 = 1;
const PLAIN: u8 = 2;

#[derive(Debug, Default)]
pub(crate) struct Routes {
    by_pattern: RwLock<HashMap<Box<str>, Vec<Arc<Route>>, RandomState>>,
    warned: Mutex<HashSet<Box<str>>>,
}

impl Routes {
    /// The request's route. There is none in a fallback, above a `nest_service` or around a whole `Router`.
    pub(crate) fn find(&self, head: &Parts) -> Option<Arc<Route>> {
        let pattern = head.extensions.get::<MatchedPath>()?;
        let search = |routes: &[Arc<Route>]| routes.iter().find(|route| route.serves(head, pattern)).cloned();
        if let Some(routes) = self.by_pattern.read().get(pattern.as_str()) {
            let found = search(routes);
            if found.is_some() || routes.len() >= MAX_ROUTES_PER_PATTERN {
                return found;
            }
        }
        let mut by_pattern = self.by_pattern.write();
        let routes = by_pattern.entry(pattern.as_str().into()).or_default();
        search(routes).or_else(|| {
            routes.push(Arc::new(Route::new(head, pattern)));
            routes.last().cloned()
        })
    }

    /// Warns, once for each route, that an annotated handler has this request.
    pub(crate) fn warn_of_annotated(&self, head: &Parts) {
        let route = head.extensions.get::<MatchedPath>().map_or("the fallback", MatchedPath::as_str);
        let mut warned = self.warned.lock();
        if !warned.contains(route) {
            warned.insert(route.into());
            tracing::warn!(
                route,
                "a handler with `#[idempotent]` or `#[no_idempotency]` is under `IdempotencyLayer`, which may refuse \
                 its first requests; `merge` its route after the layer, or name it in `.except(..)`"
            );
        }
    }
}

/// One method on one route of one router.
#[derive(Debug)]
pub(crate) struct Route {
    method: Method,
    pattern: MatchedPath,
    nest: Option<NestedPath>,
    /// Set under a wildcard, which often leads to another router.
    path: Option<Box<str>>,
    kind: AtomicU8,
    first_requests: watch::Sender<FirstRequests>,
}

#[derive(Debug, Default)]
struct FirstRequests {
    /// How many are between their claim and the handler.
    under_way: usize,
    one_has_arrived: bool,
}

impl Route {
    fn new(head: &Parts, pattern: &MatchedPath) -> Self {
        Self {
            method: head.method.clone(),
            pattern: pattern.clone(),
            nest: head.extensions.get().cloned(),
            path: pattern.as_str().contains("{*").then(|| head.uri.path().into()),
            kind: AtomicU8::new(UNKNOWN),
            first_requests: watch::Sender::default(),
        }
    }

    /// Two routers can share a layer and a pattern, so patterns are compared by address. Inside a
    /// `nest_service` axum builds the pattern anew for each request, and it is the prefix that stays.
    fn serves(&self, head: &Parts, pattern: &MatchedPath) -> bool {
        let is_same_nest = || {
            let nests = self.nest.as_ref().zip(head.extensions.get::<NestedPath>());
            nests.is_some_and(|(one, other)| std::ptr::eq(one.as_str(), other.as_str()))
        };
        self.method == head.method
            && (std::ptr::eq(self.pattern.as_str(), pattern.as_str()) || is_same_nest())
            && self.path.as_ref().is_none_or(|path| **path == *head.uri.path())
    }

    pub(crate) fn is_annotated(&self) -> bool {
        self.kind.load(Ordering::Acquire) == ANNOTATED
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.kind.load(Ordering::Acquire) == PLAIN
    }

    /// Notes that a request reached an annotated handler, unless another router picked that handler.
    pub(crate) fn note_annotated(&self, head_at_handler: &Parts) {
        if head_at_handler
            .extensions
            .get::<MatchedPath>()
            .is_some_and(|pattern| pattern.as_str() == self.pattern.as_str())
            && head_at_handler.extensions.get::<NestedPath>().map(NestedPath::as_str)
                == self.nest.as_ref().map(NestedPath::as_str)
        {
            let _ = self.kind.compare_exchange(UNKNOWN, ANNOTATED, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    /// Notes that a handler without an attribute has answered. That is never forgotten.
    pub(crate) fn note_plain(&self) {
        if !self.is_plain() && self.kind.swap(PLAIN, Ordering::AcqRel) == ANNOTATED {
            tracing::error!(
                route = self.pattern.as_str(),
                "this route leads to both annotated and plain handlers, and a request may have run unguarded; \
                 give each handler a route of its own"
            );
        }
    }

    /// Counts a request while the route's kind is `UNKNOWN`.
    pub(crate) fn first_request(self: &Arc<Self>) -> Option<FirstRequest> {
        (self.kind.load(Ordering::Acquire) == UNKNOWN).then(|| {
            self.first_requests.send_modify(|requests| requests.under_way += 1);
            FirstRequest(self.clone())
        })
    }

    /// Waits up to `limit` until a first request has polled the inner service, or none is left.
    pub(crate) async fn settled(&self, limit: Duration) {
        let mut requests = self.first_requests.subscribe();
        let settled = requests.wait_for(|requests| requests.one_has_arrived || requests.under_way == 0);
        let _ = tokio::time::timeout(limit, settled).await;
    }
}

pub(crate) struct FirstRequest(Arc<Route>);

impl FirstRequest {
    /// The inner service has been polled. Unless middleware made it wait, the handler has the request.
    pub(crate) fn arrived(self) {
        self.0.first_requests.send_modify(|requests| requests.one_has_arrived = true);
    }
}

impl Drop for FirstRequest {
    fn drop(&mut self) {
        self.0.first_requests.send_modify(|requests| requests.under_way -= 1);
    }
}
