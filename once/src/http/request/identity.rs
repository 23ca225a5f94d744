//! Turns a request into the id and fingerprint that the engine claims.

use axum::extract::MatchedPath;
use bytes::Bytes;

use super::BoxedRequest;
use super::fingerprint::ComparedRequest;
use super::key::Key;
use crate::engine::{ClaimRequest, WorkName};
use crate::error::Error;
use crate::format::input::Text;
use crate::format::{Fingerprints, Namespace, RecordId};
use crate::http::Rejection;
use crate::http::buffer::{Buffer, ReadError, is_length_limit, known_length};
use crate::http::guard::Guard;

impl Guard<'_> {
    /// Reads what the request itself says of its identity, and leaves its body to be read again.
    /// `overridden` names the parts that a handler supplies.
    pub(crate) async fn identity(
        &self,
        BoxedRequest { head, body }: &mut BoxedRequest,
        overridden: OverriddenParts,
    ) -> Result<RequestIdentity, Rejection> {
        let http = self.once.http();
        let limit = self.options.max_body.unwrap_or(http.max_body);
        if known_length(&head.headers, body).is_some_and(|length| length > limit as u64) {
            return Err(Rejection::request_too_large(limit));
        }
        let mut buffer = Buffer::default();
        buffer.fill(body, limit).await.map_err(|error| match error {
            ReadError::TooLarge(_) => Rejection::request_too_large(limit),
            ReadError::Broken(error) => Rejection::request_broke_off(is_length_limit(&error)),
        })?;

        let scope = http.scope.as_ref().filter(|_| !overridden.scope).and_then(|scope| scope(head));
        let has_scope = overridden.scope || scope.is_some();
        let compared_body = if overridden.fingerprint { Bytes::new() } else { buffer.share() };
        let rules = self.once.caller_headers();
        let compared = ComparedRequest::new(head, compared_body, self.compare(), rules, self.key_header(), has_scope);
        *body = buffer.into_body();
        let name = WorkName::Route(head.method.clone(), head.extensions.get::<MatchedPath>().cloned());
        Ok(RequestIdentity { name, scope: scope.map(Text::from), compared })
    }
}

/// Which parts of its identity a handler's options supply.
#[derive(Debug, Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct OverriddenParts {
    pub scope: bool,
    pub fingerprint: bool,
}

/// The values of a handler's `scope` and `fingerprint`.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct ScopeAndFingerprint {
    pub scope: Option<Text>,
    pub fingerprint: Option<Result<Fingerprints, Error>>,
}

/// A request's identity, still without its key, and without the `scope` and `fingerprint` that its handler may supply.
pub(crate) struct RequestIdentity {
    name: WorkName,
    scope: Option<Text>,
    compared: Box<ComparedRequest>,
}

impl RequestIdentity {
    pub(crate) fn finish(
        self,
        guard: &Guard<'_>,
        namespace: Namespace<'_>,
        key: &Key,
        supplied: ScopeAndFingerprint,
    ) -> Result<ClaimRequest, Error> {
        let scope = supplied.scope.or(self.scope);
        let scope = scope.as_ref().map(Text::as_scope).transpose()?;
        let id_of = |key: &[u8]| RecordId::of_bytes(namespace, scope, key);
        let fingerprints = self.compared.fingerprints(supplied.fingerprint.transpose()?);
        Ok(ClaimRequest::new(
            id_of(&key.text),
            key.folded.as_deref().map(id_of),
            fingerprints,
            guard.settings(),
            self.name,
        ))
    }
}
