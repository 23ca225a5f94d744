//! The fingerprint of a request: method, target, caller and body.

use axum::extract::OriginalUri;
use axum::http::request::Parts;
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderMap, Method, Uri, header};
use memchr::memmem;

use super::content;
use crate::caller::{Caller, CallerHeaders};
use crate::format::{Compare, Fingerprint, Fingerprints, FramedHash};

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
        let mut hash = FramedHash::default();
        add_target(&mut hash, method, uri, Compare::Bytes);
        add_body(&mut hash, content_type.map(str::as_bytes), body, Compare::Bytes);
        let caller = Caller { headers: &HeaderMap::new(), target_host: uri.host(), key_header: None, has_scope: false };
        CallerHeaders::default().bind(Self::from_bytes(hash.finish()), &caller)
    }
}

/// `body` is `None` for a request whose handler replaces it.
pub(crate) fn of(
    head: &Parts,
    (caller_headers, caller): (&CallerHeaders, &Caller),
    body: Option<&[u8]>,
    compare: Compare,
) -> Fingerprints {
    // `nest` strips its prefix from `head.uri`.
    let uri = head.extensions.get::<OriginalUri>().map_or(&head.uri, |uri| &uri.0);
    let under = |compare, every_cookie| {
        let mut hash = FramedHash::default();
        add_target(&mut hash, &head.method, uri, compare);
        let skipped_a_cookie = caller_headers.add_credentials(&mut hash, caller, every_cookie);
        if let Some(body) = body {
            add_body(&mut hash, head.headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes()), body, compare);
        }
        (Fingerprint::from_bytes(hash.finish()), skipped_a_cookie)
    };
    let (version_2, skipped_a_cookie) = under(compare, false);
    let as_bytes = (compare != Compare::Bytes).then(|| under(Compare::Bytes, false).0);
    let version_1 = skipped_a_cookie.then(|| under(Compare::Bytes, true).0);
    Fingerprints::new(version_2, as_bytes.into_iter().chain(version_1))
        .upgraded(|each| caller_headers.bind(each, caller))
}

/// Joins the fingerprint of a request without its body to that of the value which replaces it.
pub(crate) fn joined(request: &Fingerprints, value: &Fingerprints) -> Fingerprints {
    let join = |(request, value): (Fingerprint, Fingerprint)| {
        Fingerprint::from_bytes(
            FramedHash::default().tag(b'J').fixed(*request.as_bytes()).fixed(*value.as_bytes()).finish(),
        )
    };
    let pairs = request.all().flat_map(|request| value.all().map(move |value| (request, value)));
    Fingerprints::new(join((request.current, value.current)), pairs.skip(1).map(join))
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

fn multipart_delimiter(content_type: &[u8]) -> Option<String> {
    const MULTIPART: &[u8] = b"multipart/";
    if !content_type.get(..MULTIPART.len())?.eq_ignore_ascii_case(MULTIPART) {
        return None;
    }
    let mime: mime::Mime = str::from_utf8(content_type).ok()?.parse().ok()?;
    Some(format!("\r\n--{}", mime.get_param(mime::BOUNDARY)?))
}
