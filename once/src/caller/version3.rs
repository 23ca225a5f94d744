//! How formats 1 to 3 told callers apart. Their records still replay, so nothing here may change.

use ::http::{HeaderName, header};

use super::search::{Meaning, Table};
use super::{Caller, host};
use crate::format::{Fingerprint, FramedHash};

#[rustfmt::skip]
pub(super) static TABLE: Table = Table::new(&[
    (Meaning::Volatile, &[
        "user-agent", "sec-fetch", "idempoten", "nonce", "csrf", "xsrf", "forgery", "authenticity", "request-verification",
        "captcha", "turnstile", "waf-token", "signature-token", " trace-token", "correlation-token", "ssl-session", "tls-session",
    ]),
    (Meaning::VolatileEnding, &[
        "request-id ", "transaction-id ", "correlation", " trace", " span", " ip ", "client-ip ", " addr ", "retry", "retries",
        "attempt", "timestamp", " time ", " date ", "expir", "signature", " sig ", "hmac",
    ]),
    (Meaning::Nothing, &["forge"]),
    (Meaning::Selector, &[
        "tenant", "account", "org", "workspace", "project", "merchant", "customer", "company", " team", "shop-domain",
        "stripe-context", "behalf", "impersonat", " as-user", " act-as", " sudo",
    ]),
    (Meaning::Credential, &[
        "auth", "token", "api-key", "app-key", "application-key", "access-key", "subscription", "secret", "password", "credential",
        "user", "e-mail", "principal", "identity", "consumer", "session", "client-id", "cert", "ssl-client", "tls-client",
    ]),
]);

impl Caller {
    /// Hashes the credentials that are known by their whole name, as version 2 did. Version 1 took every cookie.
    pub(crate) fn add_named_credentials(&self, hash: &mut FramedHash, every_cookie: bool) {
        for (name, value) in self.headers(|header| self.is_named_credential(&header.name)) {
            let is_cookie = name == header::COOKIE;
            for part in value.split(|byte| is_cookie && *byte == b';') {
                if !is_cookie || every_cookie || self.rules.cookie_counts(part) {
                    hash.tag(b'C').field(name).field(part.trim_ascii());
                }
            }
        }
    }

    /// Version 3's fingerprint, which adds the other credentials and the selectors to version 2's.
    pub(crate) fn version_3(&self, version_2: Fingerprint) -> Fingerprint {
        let counts = |name: &HeaderName| !self.is_named_credential(name) && self.counted_in_version_3(name);
        let mut fields = Vec::new();
        if let Some(target) = self.target.as_ref().filter(|_| counts(&header::HOST)) {
            fields.extend(host::names_in(&header::HOST, target.host().as_bytes()).map(|host| ("host", host, true)));
        }
        for (name, value) in self.headers(|header| counts(&header.name)) {
            if host::is_host_header(name) {
                fields.extend(host::names_in(name, value).map(|host| (name.as_str(), host, true)));
            } else {
                fields.push((name.as_str(), value.trim_ascii(), false));
            }
        }
        // Stable, so that one name's values keep their order.
        fields.sort_by_key(|(name, ..)| *name);
        fields
            .dedup_by(|(name, value, is_host), last| *is_host && *name == last.0 && value.eq_ignore_ascii_case(last.1));

        let mut hash = FramedHash::default();
        hash.tag(b'3').fixed(*version_2.as_bytes());
        for (name, value, is_host) in fields {
            hash.field(name).field(if is_host { value.to_ascii_lowercase() } else { value.to_vec() });
        }
        Fingerprint::from_bytes(hash.finish())
    }

    pub(super) fn counted_in_version_3(&self, name: &HeaderName) -> bool {
        self.counts(name, TABLE.search(name.as_str()))
    }
}
