//! What a header's name says about its value. The table is part of the stored format.

use super::recent_names;
use super::search::{Meaning, Role, Table};

/// In a word, `-` stands for `-`, `_` or nothing, a space for the start or the end of a word, and `$` for the end of
/// the name. Where two fit at one place, the first counts.
#[rustfmt::skip]
static TABLE: Table = Table::new(&[
    (Meaning::Volatile, &[
        "user-agent", "sec-fetch", "idempoten", "nonce", "csrf", "xsrf", "forgery", "authenticity", "request-verification",
        "captcha", "turnstile", "waf-token", "signature-token", " trace-token", "correlation-token", "ssl-session", "tls-session",
        "dpop", "websocket-key", " trace-key", "correlation-key", "plaid-verification", " ip-org", "cf-as-org", "client-as-org",
        " x-as-org", "geo-ip-user-type", "site-deployment",
    ]),
    // These come before the shorter words that they start with. A guest may have no identity but a device's.
    (Meaning::Credential, &["user-device-id", "user-device-uuid", "user-platform-id", "shopper"]),
    (Meaning::VolatileEnding, &[
        "request-id ", "request-uid ", "transaction-id ", "correlation", " trace", " span", "retry", "retries", "attempt",
        "timestamp", " time ", " date ", "expir", "signature", " sig ", " sign$", "hmac", " iat ", " exp ", " nbf ", "claim-jti ", "jwt-jti ",
        // The device, and preferences.
        "user-device", "device-type", "user-platform", " os ", "browser", " risk", " score", "time-zone", " tz ", "locale",
        "language", " lang ", "theme", "preference", "user-location", "country", " city ", "user-region",
        "latitude", "longitude", "postal", "reputation", "utc-offset", "currency",
    ]),
    (Meaning::Network, &[" ip ", "client-ip ", " addr ", " asn", " isp ", "geo-ip", " geo ", "geoloc", " ip-info", "maxmind", "autonomous", "network"]),
    (Meaning::Nothing, &["forge", "shopify", "restore", "stored", "visit", "composite"]),
    (Meaning::Organization, &["org", "company"]),
    (Meaning::Selector, &[
        "tenant", "account", "workspace", "project", "merchant", "customer", " team", "stripe-context", "behalf", "impersonat",
        " as-user", " act-as", " sudo", "shop", "store", "site", "namespace",
    ]),
    (Meaning::Credential, &[
        "auth", "token", "api-key", "app-key", "application-key", "access-key", "subscription", "secret", "password", "credential",
        "user", "e-mail", "principal", "identity", "consumer", "session", "client-id", "cert", "ssl-client", "tls-client",
        "jwt", "claim", "assertion", "oidc", "open-id", "spiffe", " uid ", " sub ", "subject", " upn ", "login", " dn ", "client-dn",
        "distinguished", " cn ", "client-cn", "common-name", " san ", "svid", "ssl-fingerprint", " member", "caller", " actor",
        "cognito", " oid ", "app-id", "key-id", "key$",
    ]),
]);

macro_rules! common_names {
    ($($name:literal),* $(,)?) => {
        #[cfg(test)]
        const COMMON: &[&str] = &[$($name),*];

        /// Whether most requests have this name, which tells nothing of the caller. This is quicker than a search.
        pub(super) fn is_common(name: &str) -> bool {
            matches!(name, $($name)|*)
        }
    };
}

common_names! {
    "accept", "accept-encoding", "accept-language", "connection", "content-length", "content-type", "host", "traceparent",
    "user-agent", "x-forwarded-for", "x-forwarded-port", "x-forwarded-proto", "x-real-ip", "x-request-id",
}

/// `name` is in lower case.
pub(super) fn role_of(name: &str) -> Role {
    match name {
        "authorization" => Role { is_credential: true, has_word: true, ..Role::default() },
        _ if is_common(name) => Role { is_volatile: true, ..Role::default() },
        _ => recent_names::role_or(name, || TABLE.search(name)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::caller::version3;

    #[test]
    fn no_table_takes_a_common_name_for_a_credential_or_a_selector() {
        for name in COMMON {
            for role in [TABLE.search(name), version3::TABLE.search(name)] {
                assert!(!role.is_credential && !role.is_selector, "{name}");
            }
        }
    }

    #[test]
    fn a_remembered_role_is_that_of_its_own_name() {
        // More names than there are slots, with prefixes of each other and some that are too long to keep.
        let names = || TABLE.words().flat_map(|word| (0..50).step_by(7).map(move |len| "x".repeat(len) + word.trim()));
        for name in names().chain(names()).flat_map(|name| [name.clone(), name]).filter(|name| !is_common(name)) {
            assert_eq!(role_of(&name), TABLE.search(&name), "{name}");
        }
    }

    /// Only such headers are kept for the older fingerprints.
    #[test]
    fn a_name_that_counted_in_version_3_has_a_word() {
        for word in version3::TABLE.words() {
            let name = format!("x-{}", word.trim());
            assert!(TABLE.search(&name).has_word, "{name}");
        }
    }
}
