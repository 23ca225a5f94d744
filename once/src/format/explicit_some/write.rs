//! The serializer. A struct is a map, and a variant its name or a map of one entry, as in `rmp-serde`.

use rmp_serde::encode::Error;
use serde::ser::{self, Error as _, Serialize};

use super::{ARRAY, MAP, SOME};

type Written<T = ()> = Result<T, Error>;
type Name = &'static str;

/// Appends `value` to `start`.
pub(crate) fn to_vec(start: &[u8], value: &(impl Serialize + ?Sized)) -> Written<Vec<u8>> {
    let mut writer = Writer(start.to_vec());
    value.serialize(&mut writer).map(|()| writer.0)
}

struct Writer(Vec<u8>);

impl Writer {
    fn open(&mut self, marker: u8) -> Written<Container<'_>> {
        self.0.extend([marker, 0, 0, 0, 0]);
        Ok(Container { start: self.0.len(), writer: self, count: 0 })
    }

    /// Opens a map whose one value follows.
    fn variant(&mut self, name: Name) -> Written<&mut Self> {
        self.0.extend([MAP, 0, 0, 0, 1]);
        name.serialize(&mut *self).map(|()| self)
    }
}

macro_rules! leaves {
    ($($method:ident($($value:ident: $type:ty)?),)*) => {$(
        fn $method(self $(, $value: $type)?) -> Written {
            rmp_serde::Serializer::new(&mut self.0).$method($($value)?)
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Writer {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Container<'a>;
    type SerializeTuple = Container<'a>;
    type SerializeTupleStruct = Container<'a>;
    type SerializeTupleVariant = Container<'a>;
    type SerializeMap = Container<'a>;
    type SerializeStruct = Container<'a>;
    type SerializeStructVariant = Container<'a>;

    leaves! {
        serialize_bool(v: bool), serialize_char(v: char), serialize_str(v: &str), serialize_bytes(v: &[u8]),
        serialize_i8(v: i8), serialize_i16(v: i16), serialize_i32(v: i32), serialize_i64(v: i64), serialize_i128(v: i128),
        serialize_u8(v: u8), serialize_u16(v: u16), serialize_u32(v: u32), serialize_u64(v: u64), serialize_u128(v: u128),
        serialize_f32(v: f32), serialize_f64(v: f64), serialize_none(), serialize_unit(),
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        self.0.push(SOME);
        value.serialize(self)
    }

    fn serialize_unit_struct(self, _: Name) -> Written {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Written {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Written {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: Name, _: u32, variant: Name, value: &T) -> Written {
        value.serialize(self.variant(variant)?)
    }

    fn serialize_seq(self, _: Option<usize>) -> Written<Container<'a>> {
        self.open(ARRAY)
    }

    fn serialize_tuple(self, _: usize) -> Written<Container<'a>> {
        self.open(ARRAY)
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Written<Container<'a>> {
        self.open(ARRAY)
    }

    fn serialize_tuple_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Written<Container<'a>> {
        self.variant(variant)?.open(ARRAY)
    }

    fn serialize_map(self, _: Option<usize>) -> Written<Container<'a>> {
        self.open(MAP)
    }

    fn serialize_struct(self, _: Name, _: usize) -> Written<Container<'a>> {
        self.open(MAP)
    }

    fn serialize_struct_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Written<Container<'a>> {
        self.variant(variant)?.open(MAP)
    }
}

struct Container<'a> {
    writer: &'a mut Writer,
    /// Where its count ends.
    start: usize,
    count: usize,
}

macro_rules! containers {
    ($($kind:ident::$method:ident($($name:ident)?) { $($more:item)? })*) => {$(
        impl ser::$kind for Container<'_> {
            type Ok = ();
            type Error = Error;

            $($more)?

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Written {
                self.count += 1;
                $($name.serialize(&mut *self.writer)?;)?
                value.serialize(&mut *self.writer)
            }

            fn end(self) -> Written {
                let count = u32::try_from(self.count).map_err(Error::custom)?;
                self.writer.0[self.start - 4..self.start].copy_from_slice(&count.to_be_bytes());
                Ok(())
            }
        }
    )*};
}

containers! {
    SerializeSeq::serialize_element() {}
    SerializeTuple::serialize_element() {}
    SerializeTupleStruct::serialize_field() {}
    SerializeTupleVariant::serialize_field() {}
    SerializeStruct::serialize_field(name) {}
    SerializeStructVariant::serialize_field(name) {}
    SerializeMap::serialize_value() {
        fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Written {
            key.serialize(&mut *self.writer)
        }
    }
}
