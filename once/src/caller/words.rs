//! What a header's name says about its value. The table is part of the stored format.

/// What a header tells of the caller. It can be both, as `X-Tenant-User` is.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Role {
    pub(super) is_credential: bool,
    pub(super) is_selector: bool,
}

#[derive(Clone, Copy)]
enum Meaning {
    /// The header changes between attempts, whatever else its name says: `X-CSRF-Token`.
    Volatile,
    /// It does if this is the name's last known word: `X-Auth-Timestamp`, but not `X-Signature-User`.
    VolatileEnding,
    /// Listed only so that `org` is not found in it.
    Nothing,
    Selector,
    Credential,
}

/// In a word, `-` stands for `-`, `_` or nothing, and a space for the start or the end of a word.
/// Where two fit at one place, the first counts.
#[rustfmt::skip]
const TABLE: [(Meaning, &[&str]); 5] = [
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
];

/// For each byte, the words that have it as their first letter, and as their second. A word's bit is its
/// place in the table. Every header of every request is read, and this rules out most places in two loads.
static CANDIDATES: [[u128; 256]; 2] = {
    let (mut candidates, mut bit, mut row) = ([[0; 256]; 2], 1, 0);
    while row < TABLE.len() {
        let mut words = TABLE[row].1;
        while let [word, rest @ ..] = words {
            let letters = word.as_bytes().trim_ascii_start();
            candidates[0][letters[0] as usize] |= bit;
            candidates[1][letters[1] as usize] |= bit;
            if letters[1] == b'-' {
                candidates[1][b'_' as usize] |= bit;
                candidates[1][letters[2] as usize] |= bit;
            }
            (words, bit) = (rest, bit << 1);
        }
        row += 1;
    }
    candidates
};

/// Names that most requests have, and in which [`search`] finds nothing. Comparing them is quicker.
#[rustfmt::skip]
const COMMON: [&str; 14] = [
    "accept", "accept-encoding", "accept-language", "connection", "content-length", "content-type", "host", "traceparent",
    "user-agent", "x-forwarded-for", "x-forwarded-port", "x-forwarded-proto", "x-real-ip", "x-request-id",
];

/// `name` is in lower case.
pub(super) fn role_of(name: &str) -> Role {
    if COMMON.contains(&name) { Role::default() } else { search(name.as_bytes()) }
}

fn search(name: &[u8]) -> Role {
    let (mut role, mut at, mut end_of_last_word) = (Role::default(), 0, 0);
    while let [first, second, ..] = name[at..] {
        let candidates = CANDIDATES[0][usize::from(first)] & CANDIDATES[1][usize::from(second)];
        let starts_a_word = || at == end_of_last_word || is_separator(name[at - 1]);
        let found = (candidates != 0).then(|| first_match(candidates, &name[at..], starts_a_word())).flatten();
        let Some((meaning, len)) = found else {
            at += 1;
            continue;
        };
        match meaning {
            Meaning::Volatile => return Role::default(),
            Meaning::VolatileEnding => role = Role::default(),
            Meaning::Nothing => {}
            Meaning::Selector => role.is_selector = true,
            Meaning::Credential => role.is_credential = true,
        }
        at += len;
        end_of_last_word = at;
    }
    role
}

/// The meaning and the length of the first of `candidates` that `text` starts with.
fn first_match(mut candidates: u128, text: &[u8], starts_a_word: bool) -> Option<(Meaning, usize)> {
    for (meaning, words) in TABLE {
        while let Some(word) = words.get(candidates.trailing_zeros() as usize) {
            let word = if starts_a_word { word.trim_ascii_start() } else { word };
            if let Some(rest) = strip_word(text, word) {
                return Some((meaning, text.len() - rest.len()));
            }
            candidates &= candidates - 1;
        }
        candidates >>= words.len();
    }
    None
}

fn strip_word<'a>(text: &'a [u8], word: &str) -> Option<&'a [u8]> {
    word.bytes().try_fold(text, |text, letter| match (letter, text) {
        (b'-', [next, rest @ ..]) if is_separator(*next) => Some(rest),
        (b'-', _) => Some(text),
        (b' ', _) => text.first().is_none_or(|next| is_separator(*next)).then_some(text),
        _ => text.strip_prefix(&[letter]),
    })
}

fn is_separator(byte: u8) -> bool {
    !byte.is_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_common_name_has_the_role_that_the_table_gives_it() {
        for name in COMMON {
            assert_eq!(role_of(name), search(name.as_bytes()), "{name}");
        }
    }
}
