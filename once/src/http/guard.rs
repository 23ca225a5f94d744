//! The steps before the work, which the attribute and the layer share.

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderName;
use axum::http::request::Parts;
use axum::response::Response;

use super::Rejection;
use super::buffer::{Buffer, ReadError, is_length_limit, known_length};
use super::request::fingerprint;
use super::request::key;
use super::request::key::Key;
use super::response::replay;
use crate::engine::{Admission, CallSettings, ClaimRequest, Options};
use crate::format::Fingerprints;
use crate::format::input::Text;
use crate::observe::Outcome;
use crate::{Compare, Error, Namespace, Once, RecordId};

/// A handler's overrides, as its attribute writes them.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct HandlerOptions {
    pub common: Options,
    pub require_key: Option<bool>,
    pub header: Option<HeaderName>,
    pub max_body: Option<usize>,
    pub max_response: Option<usize>,
}

/// A request, which is kept in a box because it would otherwise be copied at every step.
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

/// The settings in force for one request.
pub(crate) struct Guard<'a> {
    pub(crate) once: &'a Once,
    pub(crate) options: &'static HandlerOptions,
    pub(crate) store_if: Option<fn(&Response) -> bool>,
}

impl<'a> Guard<'a> {
    /// The builder's settings, with no overrides.
    pub(crate) fn plain(once: &'a Once) -> Self {
        static NONE: HandlerOptions = HandlerOptions {
            common: Options::NONE,
            require_key: None,
            header: None,
            max_body: None,
            max_response: None,
        };
        Self { once, options: &NONE, store_if: None }
    }

    pub(crate) fn call_settings(&self) -> CallSettings {
        self.once.engine().defaults.with(&self.options.common)
    }

    /// The key to guard this request with, or `None` to let it pass.
    pub(crate) fn key(&self, head: &Parts) -> Result<Option<Key>, Rejection> {
        let settings = self.once.http();
        if !settings.methods.contains(&head.method) {
            return Ok(None);
        }
        let header = self.options.header.as_ref().unwrap_or(&settings.header);
        match key::find(&head.headers, header, self.once.engine().max_key_len)? {
            None if self.options.require_key.unwrap_or(settings.require_key) => Err(Rejection::missing_key(header)),
            key => Ok(key),
        }
    }

    /// Reads what the request itself says of its identity, and leaves its body to be read again.
    /// `overridden` names the parts that a handler supplies.
    pub(crate) async fn identity(
        &self,
        key: Key,
        BoxedRequest { head, body }: &mut BoxedRequest,
        overridden: OverriddenParts,
    ) -> Result<RequestIdentity, Rejection> {
        let settings = self.once.http();
        let limit = self.options.max_body.unwrap_or(settings.max_body);
        if known_length(&head.headers, body).is_some_and(|length| length > limit as u64) {
            return Err(Rejection::request_too_large(limit));
        }
        let mut buffer = Buffer::default();
        buffer.fill(body, limit).await.map_err(|error| match error {
            ReadError::TooLarge(_) => Rejection::request_too_large(limit),
            ReadError::Broken(error) if is_length_limit(&error) => Rejection::request_cut_by_a_limit(),
            ReadError::Broken(_) => Rejection::request_unreadable(),
        })?;

        let scope = settings.scope.as_ref().filter(|_| !overridden.scope).and_then(|scope| scope(head));
        // A scope says who the caller is. Without one, only the same credentials get the result.
        let credentials = (!overridden.scope && scope.is_none()).then_some(&settings.credentials);
        let fingerprints = fingerprint::of(
            head,
            credentials,
            (!overridden.fingerprint).then(|| buffer.data()),
            self.call_settings().compare,
        );
        *body = buffer.into_body();
        Ok(RequestIdentity { key, scope: scope.map(Text::from), fingerprints })
    }

    /// The ticket to run with, or the response to give instead.
    pub(crate) fn ticket_or_response<K>(
        &self,
        admission: Result<Admission<K>, Error>,
    ) -> Result<(K, Outcome), Response> {
        let replay = match admission {
            Ok(Admission::Run(ticket, outcome)) => return Ok((ticket, outcome)),
            Ok(Admission::Replay(record)) => replay::replay(record, self.once.http()),
            Err(Error::Mismatch) if self.call_settings().compare == Compare::Bytes => Err(Rejection::bytes_differ()),
            Err(error) => Err(error.into()),
        };
        Err(match replay {
            Ok(response) => {
                self.once.engine().monitor.count(Outcome::Replayed);
                response
            }
            Err(rejection) => self.reject(rejection),
        })
    }

    pub(crate) fn reject(&self, rejection: impl Into<Rejection>) -> Response {
        let rejection = rejection.into();
        self.once.engine().monitor.count(rejection.outcome());
        rejection.render(Some(self.once.http()))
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

/// A request's identity, before its handler's extractors have had their say.
pub(crate) struct RequestIdentity {
    key: Key,
    scope: Option<Text>,
    fingerprints: Fingerprints,
}

impl RequestIdentity {
    pub(crate) fn finish(
        self,
        namespace: Namespace<'_>,
        supplied: ScopeAndFingerprint,
        call_settings: CallSettings,
    ) -> Result<ClaimRequest, Error> {
        let scope = supplied.scope.or(self.scope);
        let scope = scope.as_ref().map(Text::as_scope).transpose()?;
        let id_of = |key: &[u8]| RecordId::of_bytes(namespace, scope, key);
        let fingerprints = match supplied.fingerprint {
            Some(value) => fingerprint::joined(self.fingerprints, &value?),
            None => self.fingerprints,
        };
        Ok(ClaimRequest::new(id_of(&self.key.text), self.key.folded.as_deref().map(id_of), fingerprints, call_settings))
    }
}
