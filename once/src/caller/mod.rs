//! Who is calling, and for whom: the headers that must be the same in a retry.
//!
//! Credentials count for a caller who has no scope. Selectors, such as a tenant's id, always do.

mod certificate;
mod host;
mod jwt;
mod recent_names;
mod search;
mod version3;
mod words;

use std::ops::Range;
use std::sync::Arc;

use ::http::uri::Authority;
use ::http::{HeaderMap, HeaderName, header};
use smallvec::SmallVec;

use self::certificate::Part;
use self::search::Role;
use crate::format::FramedHash;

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
    /// Whether those lists have a name that most requests send. If not, such headers need no look.
    lists_a_common_name: bool,
}

impl Default for CallerHeaders {
    fn default() -> Self {
        let credentials = vec![header::AUTHORIZATION, header::COOKIE, HeaderName::from_static("x-api-key")];
        Self { credentials, finds_credentials: true, selectors: None, cookies: None, lists_a_common_name: false }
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
        let mut listed = self.credentials.iter().chain(self.selectors.iter().flatten());
        self.lists_a_common_name = listed.any(|name| words::is_common(name.as_str()));
        self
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

/// What one request says of its caller. It outlives the request, for the fingerprints of earlier formats.
pub(crate) struct Caller {
    rules: Arc<CallerHeaders>,
    has_scope: bool,
    /// The host in the request's target, which is where HTTP/2 has it.
    target: Option<Authority>,
    /// Those that count now or may have in an earlier format, in a stable order of name.
    headers: SmallVec<[KeptHeader; 4]>,
    /// Their values, end to end. Copying a few costs less than sharing each, which allocates.
    values: SmallVec<[u8; 128]>,
}

struct KeptHeader {
    name: HeaderName,
    value: Range<usize>,
    counts: bool,
    /// Set if it counts, and describes a certificate.
    certificate_part: Option<Part>,
}

impl Caller {
    /// A caller of whom no header has been read.
    #[inline]
    pub(crate) fn new(rules: &Arc<CallerHeaders>, target: Option<&Authority>, has_scope: bool) -> Self {
        Self {
            rules: rules.clone(),
            has_scope,
            target: target.cloned(),
            headers: SmallVec::new(),
            values: SmallVec::new(),
        }
    }

    /// `key_header` holds the key, whose spelling does not count.
    pub(crate) fn read(&mut self, headers: &HeaderMap, key_header: Option<&HeaderName>) {
        for (name, value) in headers {
            let text = name.as_str();
            if words::is_common(text) && !self.rules.lists_a_common_name && name != header::HOST {
                continue;
            }
            if key_header == Some(name) && !self.is_named_credential(name) {
                continue;
            }
            let mut role = words::role_of(text);
            role.is_credential = role.is_credential || (!role.is_volatile && jwt::is_in(value.as_bytes()));
            let counts = self.counts(name, role);
            if counts || role.has_word {
                let start = self.values.len();
                self.values.extend_from_slice(value.as_bytes());
                let may_be_certificate = counts && name != header::AUTHORIZATION && name != header::HOST;
                let certificate_part = may_be_certificate.then(|| Part::of(name, value.as_bytes())).flatten();
                let value = start..self.values.len();
                self.headers.push(KeptHeader { name: name.clone(), value, counts, certificate_part });
            }
        }
        if self.headers.len() > 1 {
            self.headers.sort_by(|one, other| one.name.as_str().cmp(other.name.as_str()));
            self.leave_out_certificate_hashes();
        }
    }

    fn value(&self, header: &KeptHeader) -> &[u8] {
        &self.values[header.value.clone()]
    }

    /// The name and the value of each header that `is_wanted`.
    fn headers(&self, is_wanted: impl Fn(&KeptHeader) -> bool) -> impl Iterator<Item = (&HeaderName, &[u8])> {
        self.headers.iter().filter(move |header| is_wanted(header)).map(|header| (&header.name, self.value(header)))
    }

    fn is_named_credential(&self, name: &HeaderName) -> bool {
        !self.has_scope && self.rules.credentials.contains(name)
    }

    fn counts(&self, name: &HeaderName, role: Role) -> bool {
        let is_selector = match &self.rules.selectors {
            Some(only) => only.contains(name),
            None => role.is_selector || host::is_host_header(name),
        };
        is_selector
            || self.is_named_credential(name)
            || (role.is_credential && self.rules.finds_credentials && !self.has_scope)
    }

    /// Some proxies give each part of a certificate a header. Its hash then counts only if it names nobody.
    ///
    /// A request may have two certificates, the user's and a CDN's, so a subject stands only for its own.
    fn leave_out_certificate_hashes(&mut self) {
        for at in (0..self.headers.len()).filter(|_| self.rules.finds_credentials) {
            let is = |part, header: &KeptHeader| header.certificate_part == Some(part);
            let header = &self.headers[at];
            let is_its_subject = |other: &KeptHeader| {
                is(Part::Subject, other)
                    && certificate::stem(other.name.as_str()) == certificate::stem(header.name.as_str())
            };
            if is(Part::Instance, header) && self.headers.iter().any(is_its_subject) {
                self.headers[at].counts = false;
            }
        }
    }

    /// Adds the headers that count to a fingerprint.
    pub(crate) fn add_to(&self, hash: &mut FramedHash, every_cookie: bool) {
        let mut hosts = SmallVec::<[_; 2]>::new();
        if let Some(target) = self.target.as_ref().filter(|_| self.counts(&header::HOST, Role::default())) {
            hosts.extend(host::names_in(&header::HOST, target.host().as_bytes()).map(|host| ("host", host)));
        }
        for header in self.headers.iter().filter(|header| header.counts) {
            let name = &header.name;
            let value = self.value(header);
            if name == header::AUTHORIZATION && self.is_named_credential(name) {
                // Nearly every request has this one, and it needs none of the checks below.
                hash.tag(b'C').field(name).field(value.trim_ascii());
            } else if host::is_host_header(name) {
                hosts.extend(host::names_in(name, value).map(|host| (name.as_str(), host)));
            } else if name == header::COOKIE {
                // HTTP/2 sends each cookie as a header of its own, and HTTP/1.1 joins them.
                let counts = |cookie: &&[u8]| every_cookie || self.rules.cookie_counts(cookie);
                for cookie in value.split(|byte| *byte == b';').filter(counts) {
                    hash.tag(b'C').field(name).field(cookie.trim_ascii());
                }
            } else if let Some(identity) = self.identity_in_token(name, value) {
                hash.tag(b'W').field(name).field(identity);
            } else if header.certificate_part.is_some() {
                hash.tag(b'C').field(name).field(certificate::identity(value));
            } else {
                hash.tag(b'C').field(name).field(value.trim_ascii());
            }
        }
        hosts.sort_by_key(|(name, _)| *name);
        hosts.dedup_by(|(name, host), last| *name == last.0 && host.eq_ignore_ascii_case(last.1));
        for (name, host) in hosts {
            let mut host = SmallVec::<[u8; 64]>::from_slice(host);
            host.make_ascii_lowercase();
            hash.tag(b'H').field(name).field(host);
        }
    }

    /// A gateway mints a new token for each request. A header such as `Authorization` holds the client's own, which
    /// nothing may have verified yet, so all of it counts.
    fn identity_in_token(&self, name: &HeaderName, value: &[u8]) -> Option<Vec<u8>> {
        (jwt::may_be_in(value) && !self.counted_in_version_3(name)).then(|| jwt::identity(value))?
    }

    /// The names of the headers that count, for the log.
    pub(crate) fn header_names(&self) -> String {
        let mut names: Vec<_> = self.headers.iter().filter(|it| it.counts).map(|it| it.name.as_str()).collect();
        if self.target.is_some() && self.counts(&header::HOST, Role::default()) {
            names.push(header::HOST.as_str());
        }
        names.sort_unstable();
        names.dedup();
        names.join(", ")
    }
}
