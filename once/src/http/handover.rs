//! How an annotated handler takes a request over from the layer.
//!
//! axum erases handlers, so the layer cannot see attributes. It claims the key and sends the claim
//! along. An annotated handler frees it before any of its extractors can reject.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::MatchedPath;
use axum::http::Method;
use axum::http::request::Parts;
use parking_lot::Mutex;

use crate::engine::{Lease, Monitor, Verdict};
use crate::observe::Outcome;

/// The layer's claim on a request, as an extension.
#[derive(Debug, Clone)]
pub(super) struct Handover(Arc<Slot>);

#[derive(Debug)]
struct Slot {
    lease: Mutex<Option<Lease>>,
    accepted: AtomicBool,
    routes: Arc<AnnotatedRoutes>,
}

impl Handover {
    pub(super) fn new(lease: Lease, routes: Arc<AnnotatedRoutes>) -> Self {
        Self(Arc::new(Slot { lease: Mutex::new(Some(lease)), accepted: AtomicBool::new(false), routes }))
    }

    /// Frees the layer's claim on this request, if there is one.
    pub(super) async fn accept(head: &mut Parts) {
        let Some(handover) = head.extensions.remove::<Self>() else { return };
        handover.0.accepted.store(true, Ordering::Relaxed);
        if let Some(lease) = handover.take() {
            if lease.holds_a_key() {
                handover.0.routes.add(head);
            }
            Box::pin(lease.end(Verdict::Failed)).await;
        }
    }

    pub(super) fn take(&self) -> Option<Lease> {
        self.0.lease.lock().take()
    }

    pub(super) fn is_accepted(&self) -> bool {
        self.0.accepted.load(Ordering::Relaxed)
    }
}

/// The layer's own end of a [`Handover`]. The claim ends with it, even if a copy of the request's
/// extensions lives on somewhere.
pub(super) struct Offer<'a> {
    pub(super) handover: &'a Handover,
    pub(super) monitor: &'a Monitor,
    pub(super) outcome: Outcome,
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        // Only interrupted work leaves its claim here.
        if self.handover.take().is_some() {
            self.monitor.count(self.outcome);
        }
    }
}

/// Routes that have taken a request over, where the layer's claims are therefore brief.
///
/// It only tells the layer when to wait for such a claim. It never skips the guard, because one
/// route can lead to several handlers.
#[derive(Debug, Default)]
pub(super) struct AnnotatedRoutes(Mutex<HashSet<(Method, Box<str>)>>);

impl AnnotatedRoutes {
    /// Clients can make up methods, and a route may accept them all.
    const MAX: usize = 10_000;

    fn add(&self, head: &Parts) {
        let mut routes = self.0.lock();
        if routes.len() < Self::MAX {
            routes.extend(route(head));
        }
    }

    pub(super) fn contains(&self, route: &(Method, Box<str>)) -> bool {
        self.0.lock().contains(route)
    }
}

pub(super) fn route(head: &Parts) -> Option<(Method, Box<str>)> {
    Some((head.method.clone(), head.extensions.get::<MatchedPath>()?.as_str().into()))
}
