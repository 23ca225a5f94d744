//! The headers and cookies that identify a caller who has no scope.

use axum::http::{HeaderMap, HeaderName, header};

use crate::format::FramedHash;

/// Load balancers and CDNs rewrite these on each response. They identify nobody.
const INFRASTRUCTURE_COOKIES: [&str; 6] = ["AWSALB", "AWSALBCORS", "AWSALBTG", "AWSALBTGCORS", "__cf_bm", "_cfuvid"];

pub(crate) struct Credentials {
    pub(crate) headers: Vec<HeaderName>,
    /// The only cookies that count, if the builder names them.
    pub(crate) cookies: Option<Vec<String>>,
}

impl Default for Credentials {
    fn default() -> Self {
        Self {
            headers: vec![header::AUTHORIZATION, header::COOKIE, HeaderName::from_static("x-api-key")],
            cookies: None,
        }
    }
}

impl Credentials {
    /// The order of headers goes into fingerprints, so it must not depend on how they were listed.
    pub(crate) fn normalize(&mut self) {
        if self.cookies.as_ref().is_some_and(|cookies| !cookies.is_empty()) {
            self.headers.push(header::COOKIE);
        }
        self.headers.sort_by(|one, other| one.as_str().cmp(other.as_str()));
        self.headers.dedup();
    }

    /// Hashes a request's credentials. Returns whether a cookie was left out.
    pub(crate) fn add_to(&self, hash: &mut FramedHash, request: &HeaderMap, every_cookie: bool) -> bool {
        let mut skipped_a_cookie = false;
        for name in &self.headers {
            let is_cookie = name == header::COOKIE;
            for value in request.get_all(name) {
                // HTTP/2 sends each cookie as a header of its own, and HTTP/1.1 joins them.
                for part in value.as_bytes().split(|byte| is_cookie && *byte == b';') {
                    if is_cookie && !every_cookie && !self.counts(part) {
                        skipped_a_cookie = true;
                    } else {
                        hash.tag(b'C').field(name).field(part.trim_ascii());
                    }
                }
            }
        }
        skipped_a_cookie
    }

    fn counts(&self, cookie: &[u8]) -> bool {
        // A proxy may join cookies with commas, and the session must not be dropped with its neighbour.
        cookie.split(|byte| *byte == b',').any(|cookie| {
            let name = cookie.split(|byte| *byte == b'=').next().unwrap_or_default().trim_ascii();
            match &self.cookies {
                Some(only) => only.iter().any(|only| only.as_bytes() == name),
                None => !INFRASTRUCTURE_COOKIES.iter().any(|ignored| ignored.as_bytes() == name),
            }
        })
    }
}
