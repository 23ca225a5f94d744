//! Digests of what a JSON document or a form says, however it is spelled.
//!
//! Each gives `None` for input that it cannot read without loss, which is then compared as bytes.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::format::FramedHash;

const MAX_DEPTH: usize = 128;

type Digest = [u8; 32];

pub(crate) fn body(content_type: &[u8], body: &[u8]) -> Option<Digest> {
    let media_type = content_type.split(|byte| *byte == b';').next()?.trim_ascii().to_ascii_lowercase();
    match &*media_type {
        b"application/x-www-form-urlencoded" => form(body),
        name if name == b"application/json" || name.ends_with(b"+json") => json(body),
        _ => None,
    }
}

pub(crate) fn form(text: &[u8]) -> Option<Digest> {
    let mut pairs: Vec<_> = form_urlencoded::parse(text).collect();
    // The parser turns all bytes that are not UTF-8 into this one character.
    if pairs.iter().any(|(name, value)| [name, value].iter().any(|text| text.contains(char::REPLACEMENT_CHARACTER))) {
        return None;
    }
    // Stable, so that one name's values keep their order.
    pairs.sort_by(|(one, _), (other, _)| one.cmp(other));
    let mut hash = FramedHash::default();
    hash.tag(b'=');
    for (name, value) in pairs {
        hash.field(&*name).field(&*value);
    }
    Some(hash.finish())
}

fn json(text: &[u8]) -> Option<Digest> {
    let (mut rest, mut hash) = (str::from_utf8(text).ok()?, FramedHash::default());
    let mut parser = serde_json::Deserializer::from_str(rest);
    // Its own limit is one less than `MAX_DEPTH`.
    parser.disable_recursion_limit();
    JsonValue { rest: &mut rest, hash: &mut hash, depth: 0 }.deserialize(&mut parser).ok()?;
    parser.end().ok().map(|()| hash.finish())
}

/// Hashes the next value that serde_json reads.
///
/// Numbers are taken as raw text, since an `f64` would lose digits. Taking arrays and objects raw
/// too would scan the text once for each level, so `rest` follows the parser to see which is next.
struct JsonValue<'a, 'de> {
    rest: &'a mut &'de str,
    hash: &'a mut FramedHash,
    depth: usize,
}

impl<'de> JsonValue<'_, 'de> {
    fn peek(&mut self) -> Option<u8> {
        *self.rest = self.rest.trim_start_matches([' ', '\t', '\r', '\n', ',', ':', ']', '}']);
        self.rest.bytes().next()
    }

    fn skip(&mut self, len: usize) {
        self.peek();
        *self.rest = self.rest.get(len..).unwrap_or_default();
    }
}

impl<'de> DeserializeSeed<'de> for JsonValue<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, parser: D) -> Result<(), D::Error> {
        if let Some(b'[' | b'{') = self.peek() {
            self.skip(1);
            self.depth += 1;
            return if self.depth > MAX_DEPTH {
                Err(de::Error::custom("too deep"))
            } else {
                parser.deserialize_any(self)
            };
        }
        let raw = <&RawValue>::deserialize(parser)?.get();
        self.skip(raw.len());
        if raw.starts_with('"') {
            self.hash.tag(b's').field(&*unescape(raw)?);
        } else {
            self.hash.tag(b'l').field(raw);
        }
        Ok(())
    }
}

impl<'de> Visitor<'de> for JsonValue<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        self.hash.tag(b'[');
        while elements.next_element_seed(JsonValue { rest: self.rest, hash: self.hash, depth: self.depth })?.is_some() {
        }
        self.hash.tag(b'.');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<(), A::Error> {
        let (mut members, mut value) = (Vec::new(), FramedHash::default());
        while let Some(name) = object.next_key::<&RawValue>()? {
            self.skip(name.get().len());
            object.next_value_seed(JsonValue { rest: self.rest, hash: &mut value, depth: self.depth })?;
            members.push((unescape(name.get())?, value.finish()));
        }
        // Stable, so that a repeated name keeps the order that decides which value wins.
        members.sort_by(|(one, _), (other, _)| one.cmp(other));
        self.hash.tag(b'{');
        for (name, digest) in members {
            self.hash.tag(b's').field(&*name).fixed(digest);
        }
        self.hash.tag(b'.');
        Ok(())
    }
}

fn unescape<E: de::Error>(quoted: &str) -> Result<Cow<'_, str>, E> {
    if quoted.contains('\\') {
        serde_json::from_str(quoted).map(Cow::Owned).map_err(E::custom)
    } else {
        Ok(Cow::Borrowed(quoted.trim_matches('"')))
    }
}
