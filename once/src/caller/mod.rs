//! Who is calling, and for whom: the headers that must be the same in a retry.
//!
//! Credentials count for a caller who has no scope. Selectors, such as a tenant's id, always do.

mod host;
mod words;

use ::http::{HeaderMap, HeaderName, header};
use smallvec::SmallVec;

use self::words::Role;
use crate::format::{Fingerprint, FramedHash};

/// Load balancers and CDNs rewrite these on each response. They identify nobody.
const INFRASTRUCTURE_COOKIES: [&str; 6] = ["AWSALB", "AWSALBCORS", "AWSALBTG", "AWSALBTGCORS", "__cf_bm", "_cfuvid"];

/// The builder's settings.
pub(crate) struct CallerHeaders {
    /// The credentials that are known by their whole name, in order of name.
    pub(crate) credentials: Vec<HeaderName>,
    /// Whether others are known by the words in theirs.
    pub(crate) finds_credentials: bool,
    /// The only selectors, if the builder names them.
    pub(crate) selectors: Option<Vec<HeaderName>>,
    /// The only cookies that count, if the builder names them.
    pub(crate) cookies: Option<Vec<String>>,
}

/// What one request says of its caller.
pub(crate) struct Caller<'a> {
    pub(crate) headers: &'a HeaderMap,
    /// The host in the request's target, which is where HTTP/2 has it.
    pub(crate) target_host: Option<&'a str>,
    /// The header that holds the key, whose spelling does not count.
    pub(crate) key_header: Option<&'a HeaderName>,
    pub(crate) has_scope: bool,
}

impl Default for CallerHeaders {
    fn default() -> Self {
        let credentials = vec![header::AUTHORIZATION, header::COOKIE, HeaderName::from_static("x-api-key")];
        Self { credentials, finds_credentials: true, selectors: None, cookies: None }
    }
}

impl CallerHeaders {
    /// The order of headers goes into fingerprints, so it must not depend on how they were listed.
    pub(crate) fn normalized(mut self) -> Self {
        if self.cookies.as_ref().is_some_and(|cookies| !cookies.is_empty()) {
            self.credentials.push(header::COOKIE);
        }
        self.credentials.sort_by(|one, other| one.as_str().cmp(other.as_str()));
        self.credentials.dedup();
        self
    }

    /// Hashes the credentials that are known by their whole name. Returns whether a cookie was left out.
    pub(crate) fn add_credentials(&self, hash: &mut FramedHash, caller: &Caller, every_cookie: bool) -> bool {
        let mut skipped_a_cookie = false;
        for name in self.credentials.iter().filter(|_| !caller.has_scope) {
            let is_cookie = name == header::COOKIE;
            for value in caller.headers.get_all(name) {
                // HTTP/2 sends each cookie as a header of its own, and HTTP/1.1 joins them.
                for part in value.as_bytes().split(|byte| is_cookie && *byte == b';') {
                    if is_cookie && !every_cookie && !self.cookie_counts(part) {
                        skipped_a_cookie = true;
                    } else {
                        hash.tag(b'C').field(name).field(part.trim_ascii());
                    }
                }
            }
        }
        skipped_a_cookie
    }

    /// Adds all other credentials, and the selectors, to a fingerprint that has those.
    ///
    /// The result differs even if there are none. So a record of this format never matches the
    /// fingerprint that an earlier format gave to another tenant's request.
    pub(crate) fn bind(&self, fingerprint: Fingerprint, caller: &Caller) -> Fingerprint {
        let mut fields = SmallVec::<[_; 4]>::new();
        if let Some(target) = caller.target_host.filter(|_| self.counts(&header::HOST, caller)) {
            fields.extend(host::names_in(&header::HOST, target.as_bytes()).map(|host| ("host", host, true)));
        }
        for (name, value) in caller.headers.iter().filter(|(name, _)| self.counts(name, caller)) {
            if host::is_host_header(name) {
                fields.extend(host::names_in(name, value.as_bytes()).map(|host| (name.as_str(), host, true)));
            } else {
                fields.push((name.as_str(), value.as_bytes().trim_ascii(), false));
            }
        }
        // Stable, so that one name's values keep their order.
        fields.sort_by_key(|(name, ..)| *name);
        fields
            .dedup_by(|(name, value, is_host), last| *is_host && *name == last.0 && value.eq_ignore_ascii_case(last.1));

        let mut hash = FramedHash::default();
        hash.tag(b'3').fixed(*fingerprint.as_bytes());
        for &(name, value, is_host) in &fields {
            match is_host && value.iter().any(u8::is_ascii_uppercase) {
                true => hash.field(name).field(value.to_ascii_lowercase()),
                false => hash.field(name).field(value),
            };
        }
        Fingerprint::from_bytes(hash.finish())
    }

    /// Whether [`bind`](Self::bind) adds this header.
    fn counts(&self, name: &HeaderName, caller: &Caller) -> bool {
        if caller.key_header == Some(name) || (!caller.has_scope && self.credentials.contains(name)) {
            return false;
        }
        let Role { is_credential, is_selector } = words::role_of(name.as_str());
        let is_selector = match &self.selectors {
            Some(only) => only.contains(name),
            None => is_selector || host::is_host_header(name),
        };
        is_selector || (is_credential && self.finds_credentials && !caller.has_scope)
    }

    fn cookie_counts(&self, cookie: &[u8]) -> bool {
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
