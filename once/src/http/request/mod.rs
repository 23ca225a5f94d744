//! Which record a request belongs to: its key, its caller and its fingerprint.

mod content;
mod fingerprint;
pub(super) mod identity;
pub(crate) mod key;

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;

/// A request in a box, because each future that holds a bare one would copy all of it.
pub(crate) struct BoxedRequest {
    pub(crate) head: Parts,
    pub(crate) body: Body,
}

impl BoxedRequest {
    pub(crate) fn new(request: Request) -> Box<Self> {
        let (head, body) = request.into_parts();
        Box::new(Self { head, body })
    }

    pub(crate) fn into_request(self) -> Request {
        Request::from_parts(self.head, self.body)
    }
}
