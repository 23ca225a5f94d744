//! Reading the key from its header.

use std::borrow::Cow;

use axum::http::{HeaderMap, HeaderName};

use crate::Error;
use crate::identity::check_key_length;

/// The request's key, if it sent one. A header that is repeated must repeat the same key.
pub(super) fn find<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
    max_len: usize,
) -> Result<Option<Cow<'a, [u8]>>, Error> {
    let mut values = headers.get_all(name).iter();
    let Some(first) = values.next() else { return Ok(None) };
    let key = parse(first.as_bytes())?;
    check_key_length(&key, max_len)?;
    for other in values {
        if parse(other.as_bytes())? != key {
            return Err(Error::InvalidKey("was sent twice, with different values"));
        }
    }
    Ok(Some(key))
}

/// The IETF draft sends an RFC 9651 string, and most SDKs send the bare text. Both are one key.
fn parse(value: &[u8]) -> Result<Cow<'_, [u8]>, Error> {
    let value = value.trim_ascii();
    // No early exit, which lets the check run on many bytes at a time.
    if !value.iter().fold(true, |printable, byte| printable & (b' '..=b'~').contains(byte)) {
        return Err(Error::InvalidKey("has a control or non-ASCII character"));
    }
    match value {
        [b'"', quoted @ ..] => unquote(quoted).map(Cow::Owned),
        bare => Ok(Cow::Borrowed(bare)),
    }
}

fn unquote(mut rest: &[u8]) -> Result<Vec<u8>, Error> {
    let mut key = Vec::with_capacity(rest.len());
    loop {
        rest = match rest {
            [b'"'] => return Ok(key),
            [] => return Err(Error::InvalidKey("opens a quote and does not close it")),
            [b'"', ..] => return Err(Error::InvalidKey("has text after its closing quote")),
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn quoted_keys_agree_with_a_structured_field_parser(value in r#""[a \\";=]{0,5}"?"#) {
            let oracle = sfv::Parser::new(&value).parse::<sfv::Item>().ok().filter(|item| item.params.is_empty());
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
        fn any_bytes_give_printable_text_or_an_error(value in prop::collection::vec(any::<u8>(), 0..6)) {
            if let Ok(key) = parse(&value) {
                prop_assert!(key.iter().all(|byte| byte.is_ascii_graphic() || *byte == b' '));
            }
        }
    }
}
