//! How an annotated handler takes a request over from the layer.
//!
//! Until the layer knows a route, it claims the key and sends the claim along. An annotated handler
//! frees it before any of its extractors can reject.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::StatusCode;
use axum::http::request::Parts;
use parking_lot::Mutex;

use super::routes::{Route, Routes};
use crate::engine::Lease;
use crate::instance::Runner;

/// The layer's claim on a request, as an extension.
#[derive(Clone)]
pub(crate) struct Handover(Arc<Slot>);

struct Slot {
    /// `None` if the layer has no claim, or it has been taken.
    runner: Mutex<Option<Runner<Lease>>>,
    accepted: AtomicBool,
    /// `None` for a request that the layer was told to leave alone.
    routes: Option<Arc<Routes>>,
    route: Option<Arc<Route>>,
}

impl Handover {
    pub(crate) fn new(runner: Option<Runner<Lease>>, routes: Option<Arc<Routes>>, route: Option<Arc<Route>>) -> Self {
        Self(Arc::new(Slot { runner: Mutex::new(runner), accepted: AtomicBool::new(false), routes, route }))
    }

    /// Takes the request over for an annotated handler, and frees the layer's claim on it.
    pub(crate) async fn accept(head: &mut Parts) {
        if let Some(Self(slot)) = head.extensions.get::<Self>()
            && let Some(routes) = &slot.routes
            && !slot.route.as_ref().is_some_and(|route| route.is_annotated())
        {
            routes.warn_of_annotated(head);
            slot.route.iter().for_each(|route| route.note_annotated(head));
        }
        Self::free(head).await;
    }

    /// Frees the layer's claim on this request, if there is one.
    pub(crate) async fn free(head: &mut Parts) {
        let Some(handover) = head.extensions.remove::<Self>() else { return };
        handover.0.accepted.store(true, Ordering::Relaxed);
        if let Some(runner) = handover.take() {
            Box::pin(runner.withdraw()).await;
        }
    }

    pub(crate) fn take(&self) -> Option<Runner<Lease>> {
        self.0.runner.lock().take()
    }

    pub(crate) fn is_accepted(&self) -> bool {
        self.accepted().load(Ordering::Relaxed)
    }

    pub(crate) fn accepted(&self) -> &AtomicBool {
        &self.0.accepted
    }

    /// Takes note of a response that no annotated handler gave. Returns whether it can only be
    /// middleware's, because the route's handler is annotated.
    pub(crate) fn note_unannotated_answer(&self, status: StatusCode) -> bool {
        let Some(route) = &self.0.route else { return false };
        // On a route that is known to be annotated, only a refusal before any handler is taken for middleware's.
        let is_refusal = matches!(status.as_u16(), 401 | 403 | 405 | 407 | 408 | 413 | 415 | 429 | 431 | 503);
        if status.as_u16() < 400 || (route.is_annotated() && !is_refusal) {
            route.note_plain();
        }
        route.is_annotated()
    }
}

/// Ends the claim of interrupted work, even if a copy of the request's extensions lives on somewhere.
pub(crate) struct EndClaimOnDrop<'a>(pub(crate) &'a Handover);

impl Drop for EndClaimOnDrop<'_> {
    fn drop(&mut self) {
        self.0.take();
    }
}
