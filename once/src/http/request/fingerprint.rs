//! The fingerprint of a request: method, target, caller and body.

use std::sync::Arc;

use axum::extract::OriginalUri;
use axum::http::request::Parts;
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderName, HeaderValue, Method, Uri, header};
use bytes::Bytes;
use memchr::memmem;

use super::content;
use crate::caller::{Caller, CallerHeaders};
use crate::format::{Compare, Compared, Fingerprint, Fingerprints, FramedHash, MismatchDetails};

impl Fingerprint {
    /// The fingerprint of a request that has no header which identifies a caller or a tenant.
    ///
    /// `content_type` matters only for a multipart body, whose boundary is left out.
    ///
    /// ```
    /// use axum::http::{Method, Uri};
    /// use once::Fingerprint;
    ///
    /// let of = |uri| Fingerprint::of_request(&Method::POST, &Uri::from_static(uri), None, b"{}");
    /// assert_ne!(of("/charges"), of("/charges?dry=1"));
    /// assert_eq!(of("/charges").to_string().len(), 64);
    /// ```
    pub fn of_request(method: &Method, uri: &Uri, content_type: Option<&str>, body: &[u8]) -> Self {
        let caller = Caller::new(&Arc::default(), uri.authority(), false);
        let content_type = content_type.and_then(|text| HeaderValue::from_str(text).ok());
        let body = Bytes::copy_from_slice(body);
        let request = ComparedRequest {
            method: method.clone(),
            uri: uri.clone(),
            caller,
            content_type,
            body,
            compare: Compare::Bytes,
            value: None,
        };
        request.version_4(request.rules(), None)
    }
}

/// What is compared of a request. It shares the request's bytes, and outlives it.
pub(crate) struct ComparedRequest {
    method: Method,
    uri: Uri,
    caller: Caller,
    content_type: Option<HeaderValue>,
    body: Bytes,
    compare: Compare,
    /// What a handler compares in place of the body.
    value: Option<Fingerprints>,
}

impl Compared for ComparedRequest {
    fn mismatch_details(&self) -> MismatchDetails {
        let older = match &self.value {
            Some(value) => value.all().flat_map(|value| self.under_every_rule(Some(value))).collect(),
            None => self.under_every_rule(None),
        };
        MismatchDetails { older, headers: Some(self.caller.header_names()) }
    }
}

impl ComparedRequest {
    /// Boxed at once, since it is large and would otherwise be copied with each future that holds it.
    pub(crate) fn new(
        head: &Parts,
        body: Bytes,
        compare: Compare,
        rules: &Arc<CallerHeaders>,
        key_header: &HeaderName,
        has_scope: bool,
    ) -> Box<Self> {
        // Under a comparison of bytes, the type matters only for a multipart body's boundary.
        let matters = |kind: &&HeaderValue| compare == Compare::Content || is_multipart(kind.as_bytes());
        let mut request = Box::new(Self {
            method: head.method.clone(),
            // `nest` strips its prefix from `head.uri`.
            uri: head.extensions.get::<OriginalUri>().map_or(&head.uri, |uri| &uri.0).clone(),
            content_type: head.headers.get(header::CONTENT_TYPE).filter(matters).cloned(),
            caller: Caller::new(rules, head.uri.authority(), has_scope),
            body,
            compare,
            value: None,
        });
        request.caller.read(&head.headers, Some(key_header));
        request
    }

    pub(crate) fn fingerprints(mut self: Box<Self>, value: Option<Fingerprints>) -> Fingerprints {
        let current = self.version_4(self.rules(), value.as_ref().map(|value| value.current));
        self.value = value;
        Fingerprints::with_details(current, self)
    }

    fn rules(&self) -> Rules {
        Rules { compare: self.compare, every_cookie: false }
    }

    /// No earlier format starts with this tag, so a record of this one never matches a fingerprint that tells fewer
    /// callers apart.
    fn version_4(&self, rules: Rules, value: Option<Fingerprint>) -> Fingerprint {
        let mut hash = FramedHash::default();
        add_target(hash.tag(b'4'), &self.method, &self.uri, rules.compare);
        self.caller.add_to(&mut hash, rules.every_cookie);
        match value {
            Some(value) => _ = hash.tag(b'J').fixed(*value.as_bytes()),
            None => self.add_body(&mut hash, rules.compare),
        }
        Fingerprint::from_bytes(hash.finish())
    }

    /// With every cookie and by bytes, the first is version 1's.
    fn versions_2_and_3(&self, rules: Rules, value: Option<Fingerprint>) -> [Fingerprint; 2] {
        let mut hash = FramedHash::default();
        add_target(&mut hash, &self.method, &self.uri, rules.compare);
        self.caller.add_named_credentials(&mut hash, rules.every_cookie);
        if value.is_none() {
            self.add_body(&mut hash, rules.compare);
        }
        let version_2 = Fingerprint::from_bytes(hash.finish());
        [version_2, self.caller.version_3(version_2)].map(|request| {
            let Some(value) = value else { return request };
            Fingerprint::from_bytes(hash.tag(b'J').fixed(*request.as_bytes()).fixed(*value.as_bytes()).finish())
        })
    }

    /// In every format, and under the stricter settings that the key may have been claimed with.
    fn under_every_rule(&self, value: Option<Fingerprint>) -> Vec<Fingerprint> {
        let by_bytes = [false, true].map(|every_cookie| Rules { compare: Compare::Bytes, every_cookie });
        let by_content = (self.compare != Compare::Bytes).then(|| self.rules());
        let in_every_format =
            |rules| self.versions_2_and_3(rules, value).into_iter().chain([self.version_4(rules, value)]);
        by_bytes.into_iter().chain(by_content).flat_map(in_every_format).collect()
    }

    fn add_body(&self, hash: &mut FramedHash, compare: Compare) {
        add_body(hash, self.content_type.as_ref().map(HeaderValue::as_bytes), &self.body, compare);
    }
}

#[derive(Clone, Copy)]
struct Rules {
    compare: Compare,
    /// Whether the cookies that identify nobody count too.
    every_cookie: bool,
}

fn add_target(hash: &mut FramedHash, method: &Method, uri: &Uri, compare: Compare) {
    match method.as_str() {
        method if method.bytes().any(|byte| byte.is_ascii_lowercase()) => hash.field(method.to_ascii_uppercase()),
        method => hash.field(method),
    };
    match uri.query().filter(|_| compare == Compare::Content).and_then(|query| content::form(query.as_bytes())) {
        Some(query) => hash.field(uri.path()).tag(b'Q').fixed(query),
        None => hash.field(uri.path_and_query().map_or("", PathAndQuery::as_str)),
    };
}

fn add_body(hash: &mut FramedHash, content_type: Option<&[u8]>, body: &[u8], compare: Compare) {
    if let Some(content) =
        content_type.filter(|_| compare == Compare::Content).and_then(|kind| content::body(kind, body))
    {
        hash.tag(b'K').fixed(content);
        return;
    }
    let Some(delimiter) = content_type.and_then(multipart_delimiter) else {
        hash.tag(b'B').field(body);
        return;
    };
    // Clients draw a new boundary for each attempt, so only what lies between boundaries counts.
    // The first one needs no line break before it.
    let (tag, body) = body.strip_prefix(&delimiter.as_bytes()[2..]).map_or((b'P', body), |rest| (b'M', rest));
    hash.tag(tag);
    let mut start = 0;
    for end in memmem::find_iter(body, &delimiter) {
        hash.field(&body[start..end]);
        start = end + delimiter.len();
    }
    hash.field(&body[start..]);
}

fn is_multipart(content_type: &[u8]) -> bool {
    const MULTIPART: &[u8] = b"multipart/";
    content_type.get(..MULTIPART.len()).is_some_and(|start| start.eq_ignore_ascii_case(MULTIPART))
}

fn multipart_delimiter(content_type: &[u8]) -> Option<String> {
    if !is_multipart(content_type) {
        return None;
    }
    let mime: mime::Mime = str::from_utf8(content_type).ok()?.parse().ok()?;
    Some(format!("\r\n--{}", mime.get_param(mime::BOUNDARY)?))
}
