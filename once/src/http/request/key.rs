//! Reading the key from its header.

use std::borrow::Cow;

use axum::http::{HeaderMap, HeaderName};
use smallvec::SmallVec;

use crate::error::Error;
use crate::format::check_key_length;
use crate::format::input::Text;

const DIFFERENT_KEYS: Error = Error::InvalidKey("was sent twice, with different values");
const TRAILING_TEXT: Error = Error::InvalidKey("has text after its closing quote");
/// Bounds the search for repeats in a header that is mostly commas.
const MAX_COMMAS: usize = 64;

#[derive(Debug)]
pub(crate) struct Key {
    /// A UUID fits without an allocation.
    pub(crate) text: SmallVec<[u8; 36]>,
    /// The header `K, K` as it came. Format version 1 took all of it for the key.
    pub(crate) folded: Option<Box<[u8]>>,
}

impl Key {
    /// The value of a handler's `key_from`. Like a function's key, it may be any text.
    pub(crate) fn of_argument(text: &Text, max_len: usize) -> Result<Self, Error> {
        let text = text.as_key()?.as_bytes();
        check_key_length(text, max_len).map(|()| Self { text: SmallVec::from_slice(text), folded: None })
    }
}

/// The request's key, if it sent one. A header that is repeated must repeat the same key.
pub(crate) fn find(headers: &HeaderMap, name: &HeaderName, max_len: usize) -> Result<Option<Key>, Error> {
    let mut values = headers.get_all(name).iter().map(|value| value.as_bytes().trim_ascii());
    let Some(first) = values.next() else { return Ok(None) };
    let key = parse(first)?;
    check_key_length(&key, max_len)?;
    for other in values {
        if parse(other)? != key {
            return Err(DIFFERENT_KEYS);
        }
    }
    let is_folded = !first.starts_with(b"\"") && *first != *key;
    Ok(Some(Key { text: SmallVec::from_slice(&key), folded: is_folded.then(|| first.into()) }))
}

/// The IETF draft sends an RFC 9651 string, and most SDKs send the bare text. Both are one key.
/// A proxy may join repeated headers with commas, so a list of equal keys is that key too.
fn parse(value: &[u8]) -> Result<Cow<'_, [u8]>, Error> {
    let value = value.trim_ascii();
    // No early exit, which lets the check run on many bytes at a time.
    if !value.iter().fold(true, |printable, byte| printable & (b' '..=b'~').contains(byte)) {
        return Err(Error::InvalidKey("has a control or non-ASCII character"));
    }
    let [b'"', quoted @ ..] = value else { return Ok(Cow::Borrowed(first_of_repeats(value))) };
    let (key, rest) = unquote(quoted)?;
    match skip_parameters(rest)? {
        rest if only_repeats(rest, &key) => Ok(Cow::Owned(key)),
        rest if rest.trim_ascii_start().starts_with(b",") => Err(DIFFERENT_KEYS),
        _ => Err(TRAILING_TEXT),
    }
}

/// `K` of `K, K`. A bare key may hold commas of its own, so any other list is one key.
fn first_of_repeats(value: &[u8]) -> &[u8] {
    let mut firsts = memchr::memchr_iter(b',', value).take(MAX_COMMAS).map(|comma| value[..comma].trim_ascii_end());
    firsts.find(|first| !first.is_empty() && only_repeats(&value[first.len()..], first)).unwrap_or(value)
}

/// Whether `rest` is `, key` any number of times, each quoted or bare.
fn only_repeats(mut rest: &[u8], key: &[u8]) -> bool {
    while let [b',', next @ ..] = rest.trim_ascii_start() {
        let after = match next.trim_ascii_start() {
            [b'"', quoted @ ..] => {
                unquote(quoted).ok().and_then(|(other, rest)| skip_parameters(rest).ok().filter(|_| other == key))
            }
            bare => bare.strip_prefix(key),
        };
        let Some(after) = after else { return false };
        rest = after;
    }
    rest.is_empty()
}

/// Reads a string whose opening quote is already taken. Returns it and what follows it.
fn unquote(mut rest: &[u8]) -> Result<(Vec<u8>, &[u8]), Error> {
    let mut key = Vec::new();
    loop {
        rest = match rest {
            [b'"', rest @ ..] => return Ok((key, rest)),
            [] => return Err(Error::InvalidKey("opens a quote and does not close it")),
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] => {
                key.push(*byte);
                rest
            }
            [b'\\', ..] => {
                return Err(Error::InvalidKey("has a backslash that escapes neither a quote nor a backslash"));
            }
            [byte, rest @ ..] => {
                key.push(*byte);
                rest
            }
        };
    }
}

/// Skips each `;name` or `;name=value`. RFC 9651 lets any item carry them, and they are no part of the key.
fn skip_parameters(mut rest: &[u8]) -> Result<&[u8], Error> {
    fn skip_word(text: &[u8], is_end: impl Fn(&u8) -> bool) -> Result<&[u8], Error> {
        match text.iter().position(is_end).unwrap_or(text.len()) {
            0 => Err(TRAILING_TEXT),
            len => Ok(&text[len..]),
        }
    }
    while let [b';', parameter @ ..] = rest {
        let ends_name = |byte: &u8| !matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'.' | b'*');
        rest = match skip_word(parameter.trim_ascii_start(), ends_name)? {
            [b'=', b'"', quoted @ ..] | [b'=', b'%', b'"', quoted @ ..] => unquote(quoted)?.1,
            [b'=', value @ ..] => skip_word(value, |byte| b" ;,\"\\".contains(byte))?,
            rest => rest,
        };
    }
    Ok(rest)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::property_tests::seeded())]

        #[test]
        fn quoted_keys_agree_with_a_structured_field_parser(value in r#""[a \\";=]{0,5}"?"#) {
            let oracle = sfv::Parser::new(&value).parse::<sfv::Item>().ok();
            let expected = oracle.as_ref().and_then(|item| item.bare_item.as_string()).map(|key| key.as_str().as_bytes());
            let parsed = parse(value.as_bytes()).ok();
            prop_assert_eq!(parsed.as_deref(), expected);
        }

        #[test]
        fn the_quoted_and_the_bare_form_are_one_key(key in "[!#-~]([ -~]{0,40}[!-~])?") {
            let quoted = sfv::ItemSerializer::new().bare_item(sfv::StringRef::from_str(&key).unwrap()).finish();
            prop_assert_eq!(parse(quoted.as_bytes()).unwrap(), key.as_bytes());
            prop_assert_eq!(parse(key.as_bytes()).unwrap(), key.as_bytes());
        }

        #[test]
        fn parameters_are_no_part_of_the_key(value in r#""K"(; ?[a-c*](=(-?1(\.5)?|a/b|\?1|@1|:YQ==:|%?"[a;, ]{0,3}"))?){1,3}"#) {
            prop_assert!(sfv::Parser::new(&value).parse::<sfv::Item>().is_ok());
            prop_assert_eq!(parse(value.as_bytes()).unwrap(), &b"K"[..]);
        }

        #[test]
        fn a_list_of_equal_keys_is_that_key(key in "a(, ?b)?", forms in prop::collection::vec((any::<bool>(), " ?, ?"), 2..5)) {
            let spell = |(quoted, comma): &(bool, String)| if *quoted { format!("{comma}{key:?}") } else { format!("{comma}{key}") };
            let list: String = forms.iter().map(spell).collect();
            prop_assert_eq!(parse(list.trim_start_matches([' ', ',']).as_bytes()).unwrap(), key.as_bytes());
        }

        #[test]
        fn any_bytes_give_printable_text_or_an_error(value in prop::collection::vec(any::<u8>(), 0..6)) {
            if let Ok(key) = parse(&value) {
                prop_assert!(key.iter().all(|byte| byte.is_ascii_graphic() || *byte == b' '));
            }
        }
    }
}
