//! JSON Web Tokens in headers. They are read and not verified: that is for the gateway that sets them.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT;
use serde_json::{Map, Value};

use super::words;

/// Whether a value is a JWT, alone or after a scheme such as `Bearer`, or a list that starts with one.
pub(super) fn is_in(value: &[u8]) -> bool {
    // A signed token has three parts, and an encrypted one five.
    candidates(value)
        .any(|token| matches!(parts(token).count(), 3 | 5) && parts(token).next().and_then(object).is_some())
}

/// A quick test that is true for every token, and for a payload alone.
pub(super) fn may_be_in(value: &[u8]) -> bool {
    candidates(value).next().is_some()
}

/// In Base64, `{` before a quote or white space starts with `ey` or `ew`.
fn candidates(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    let words = value.trim_ascii().split(|byte| matches!(byte, b' ' | b','));
    words.take(2).filter(|word| matches!(word, [b'e', b'y' | b'w', ..]))
}

/// Who a token names, if it has a subject: that, its issuer, and any claim that selects a tenant.
///
/// The value may also be a token's payload alone, as Envoy forwards it.
pub(super) fn identity(value: &[u8]) -> Option<Vec<u8>> {
    let token = match value.trim_ascii().split(|byte| *byte == b' ').collect::<Vec<_>>()[..] {
        [token] => token,
        [scheme, token] if scheme.iter().all(u8::is_ascii_alphabetic) => token,
        _ => return None,
    };
    let ([payload] | [_, payload, _]) = parts(token).collect::<Vec<_>>()[..] else { return None };
    let claims = object(payload)?;
    // A float may have lost digits.
    let names_someone = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty()) || value.is_u64();
    // Cloudflare gives every service the empty subject, and names it in `common_name`.
    let subject = ["sub", "common_name"].into_iter().find(|claim| claims.get(*claim).is_some_and(names_someone))?;
    let counts = |name: &str| name == subject || matches!(name, "iss" | "tid") || selects_a_tenant(name);
    let mut counted: Vec<_> = claims.iter().filter(|(name, _)| counts(name)).collect();
    counted.sort_by_key(|(name, _)| *name);
    serde_json::to_vec(&counted).ok()
}

/// A custom claim's name is often a URL, whose host says nothing of the claim.
fn selects_a_tenant(claim: &str) -> bool {
    words::role_of(&claim.rsplit('/').next().unwrap_or(claim).to_ascii_lowercase()).is_selector
}

fn parts(token: &[u8]) -> impl Iterator<Item = &[u8]> {
    token.split(|byte| *byte == b'.')
}

fn object(part: &[u8]) -> Option<Map<String, Value>> {
    serde_json::from_slice(&URL_SAFE_NO_PAD_INDIFFERENT.decode(part).ok()?).ok()
}
