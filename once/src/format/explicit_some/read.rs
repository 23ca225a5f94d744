//! The deserializer. It reads containers and `Some`, and leaves all else to `rmp-serde`.

use bytes::Buf;
use rmp_serde::decode::Error;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};

use super::{ARRAY, MAP, NIL, SOME};

/// A value has fewer than 1,024 levels, and each takes at most a `Some`, a variant and its fields.
const MAX_DEPTH: u16 = 3 * 1024;

type Read<T> = Result<T, Error>;
type Name = &'static str;

pub(crate) fn from_slice<T: DeserializeOwned>(rest: &[u8]) -> Read<T> {
    T::deserialize(&mut Reader { rest, depth: 0 })
}

struct Reader<'a> {
    rest: &'a [u8],
    depth: u16,
}

impl<'a> Reader<'a> {
    /// Skips a marker, and reads what it opens.
    fn enter<T>(&mut self, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<T> {
        if self.depth == MAX_DEPTH {
            return Err(Error::DepthLimitExceeded);
        }
        self.rest.advance(1);
        self.depth += 1;
        read(self).inspect(|_| self.depth -= 1)
    }

    fn container<T>(&mut self, read: impl FnOnce(&mut Members<'_, 'a>) -> Read<T>) -> Read<T> {
        self.enter(|reader| {
            let mut members = Members { left: reader.rest.try_get_u32().map_err(Error::custom)?, reader };
            let value = read(&mut members)?;
            if members.left == 0 { Ok(value) } else { Err(Error::LengthMismatch(members.left)) }
        })
    }
}

macro_rules! leaves {
    ($($method:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
            rmp_serde::Deserializer::new(&mut self.rest).$method(visitor)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Reader<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        match self.rest {
            [SOME, ..] => self.enter(|reader| visitor.visit_some(reader)),
            [ARRAY, ..] => self.container(|members| visitor.visit_seq(members)),
            [MAP, ..] => self.container(|members| visitor.visit_map(members)),
            _ => rmp_serde::Deserializer::new(&mut self.rest).deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        match self.rest {
            [SOME, ..] => self.deserialize_any(visitor),
            [NIL, ..] => self.enter(|_| visitor.visit_none()),
            // The field has become optional since it was stored.
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Read<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: Name, _: &[Name], visitor: V) -> Read<V::Value> {
        match self.rest {
            [MAP, ..] => self.container(|members| visitor.visit_enum(MapAccessDeserializer::new(members))),
            _ => visitor.visit_enum(String::deserialize(self)?.into_deserializer()),
        }
    }

    leaves!(deserialize_i128, deserialize_u128);

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf
        unit unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

struct Members<'r, 'a> {
    reader: &'r mut Reader<'a>,
    left: u32,
}

impl<'de> de::SeqAccess<'de> for Members<'_, '_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.reader).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Members<'_, '_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<S::Value> {
        seed.deserialize(&mut *self.reader)
    }
}
