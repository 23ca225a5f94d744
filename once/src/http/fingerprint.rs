//! The fingerprint of a request: method, target, credentials and body.

use axum::extract::OriginalUri;
use axum::http::request::Parts;
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderName, Method, Uri, header};
use memchr::memmem;

use crate::Fingerprint;
use crate::identity::Framed;

impl Fingerprint {
    /// The fingerprint of a request that has a scope, or sends no credentials.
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
        let mut hash = Framed::default();
        add_target(&mut hash, method, uri);
        add_body(&mut hash, content_type.map(str::as_bytes), body);
        Self::from_bytes(hash.finish())
    }

    /// Joins the fingerprint of a request without its body to that of the value which replaces it.
    pub(super) fn joined(self, value: Self) -> Self {
        Self::from_bytes(Framed::default().tag(b'J').fixed(*self.as_bytes()).fixed(*value.as_bytes()).finish())
    }
}

pub(super) fn of(head: &Parts, credentials: &[HeaderName], body: Option<&[u8]>) -> Fingerprint {
    let mut hash = Framed::default();
    // `nest` strips its prefix from `head.uri`.
    add_target(&mut hash, &head.method, head.extensions.get::<OriginalUri>().map_or(&head.uri, |uri| &uri.0));
    for name in credentials {
        for value in head.headers.get_all(name) {
            // HTTP/2 sends each cookie as a header of its own, and HTTP/1.1 joins them.
            let is_cookie = name == header::COOKIE;
            for part in value.as_bytes().split(|byte| is_cookie && *byte == b';') {
                hash.tag(b'C').field(name).field(part.trim_ascii());
            }
        }
    }
    if let Some(body) = body {
        add_body(&mut hash, head.headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes()), body);
    }
    Fingerprint::from_bytes(hash.finish())
}

fn add_target(hash: &mut Framed, method: &Method, uri: &Uri) {
    match method.as_str() {
        method if method.bytes().any(|byte| byte.is_ascii_lowercase()) => hash.field(method.to_ascii_uppercase()),
        method => hash.field(method),
    };
    hash.field(uri.path_and_query().map_or("", PathAndQuery::as_str));
}

fn add_body(hash: &mut Framed, content_type: Option<&[u8]>, body: &[u8]) {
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
