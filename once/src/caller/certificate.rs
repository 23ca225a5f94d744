//! Client certificates that a proxy forwards. Each pod and each renewal has a new one, for the same names.

use ::http::HeaderName;

/// What a header that describes a certificate holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Part {
    /// Who the certificate names.
    Subject,
    /// What differs between two certificates for one subject, such as a hash or a serial number.
    Instance,
    Other,
}

const SUBJECT_WORDS: [&str; 8] = ["subject", "dn", "cn", "san", "sans", "dns", "uri", "spiffe"];
#[rustfmt::skip]
const INSTANCE_WORDS: [&str; 11] = [
    "hash", "fingerprint", "thumbprint", "sha1", "sha256", "serial", "validity", "before", "notbefore", "after", "notafter",
];
/// How a whole certificate starts: in PEM, in Base64, and as RFC 9440 sends it.
const ENCODED: [&[u8]; 3] = [b"-----BEGIN", b"MII", b":MII"];

impl Part {
    /// `None` for a header that is not about a certificate.
    pub(super) fn of(name: &HeaderName, value: &[u8]) -> Option<Self> {
        let name = name.as_str();
        let has_any = |words: &[&str]| name.split(['-', '_']).any(|word| words.contains(&word));
        stem(name).map(|_| match () {
            () if has_any(&["issuer", "i"]) => Self::Other,
            () if ENCODED.iter().any(|start| value.starts_with(start)) => Self::Instance,
            () if has_any(&INSTANCE_WORDS) => Self::Instance,
            () if has_any(&SUBJECT_WORDS) && names_someone(value) => Self::Subject,
            () => Self::Other,
        })
    }
}

/// The start of a header's name, which all headers about one certificate share. `None` if it is not about one.
pub(super) fn stem(name: &str) -> Option<&str> {
    // Every request has a header that comes here, so only the places where a word could end are tried.
    let bytes = name.as_bytes();
    let is_end = |end: &usize| {
        let start = &bytes[..*end];
        start.ends_with(b"cert") || start.ends_with(b"ssl-client") || start.ends_with(b"tls-client")
    };
    name.get(..(1..=bytes.len()).filter(|end| bytes[end - 1] == b't').find(is_end)?)
}

/// Whether a proxy had a subject to put in its header.
fn names_someone(value: &[u8]) -> bool {
    !matches!(value.trim_ascii(), b"" | b"\"\"" | b"-" | b"(null)")
}

/// Envoy's list, `Hash=..;Subject="..";URI=..,Hash=..`, with only the names of each certificate that has any.
/// Any other value comes back as it is.
pub(super) fn identity(value: &[u8]) -> Vec<u8> {
    let is_name = |pair: &&[u8]| {
        let mut halves = pair.trim_ascii().splitn(2, |byte| *byte == b'=');
        let key = halves.next().unwrap_or_default();
        ["subject", "uri", "dns"].iter().any(|name| key.eq_ignore_ascii_case(name.as_bytes()))
            && halves.next().is_some_and(names_someone)
    };
    let is_hash = |pair: &[u8]| pair.trim_ascii().get(..5).is_some_and(|key| key.eq_ignore_ascii_case(b"hash="));
    let identity_of = |certificate: &[u8]| {
        let names: Vec<_> = split_outside_quotes(certificate, b';').filter(is_name).collect();
        match !names.is_empty() && split_outside_quotes(certificate, b';').any(is_hash) {
            true => names.join(&b';'),
            false => certificate.to_vec(),
        }
    };
    split_outside_quotes(value.trim_ascii(), b',').map(identity_of).collect::<Vec<_>>().join(&b',')
}

fn split_outside_quotes(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    text.split(move |byte| {
        is_quoted ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        *byte == separator && !is_quoted
    })
}
