//! Compares a result with its decoded copy, for types that need not be `PartialEq`.
//!
//! Both are hashed as serde presents them, with every type's name and width. Nothing here is stored.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash};
use std::mem::{Discriminant, discriminant};

use foldhash::quality::RandomState;
use serde::de::value::Error;
use serde::ser::{self, Serialize};

use crate::format::depth::{Depth, Nesting};

/// What a result must still be after it is decoded.
pub(super) struct Original<T> {
    state: RandomState,
    digest: u64,
    variant: Discriminant<T>,
    /// Whether it holds a `Some` around what MessagePack or JSON writes as null.
    pub(super) has_some_null: bool,
}

impl<T: Serialize> Original<T> {
    /// Fails for a value that nests too deep to be encoded safely.
    pub(super) fn new(value: &T) -> Hashed<Self> {
        let (state, nulls) = (RandomState::default(), Nulls::default());
        let digest = value.serialize(Digester { state: &state, depth: Depth::default(), nulls: &nulls })?;
        Ok(Self { state, digest, variant: discriminant(value), has_some_null: nulls.one_is_in_some.get() })
    }

    pub(super) fn is_same_as(&self, decoded: &T) -> Hashed<bool> {
        let digester = Digester { state: &self.state, depth: Depth::default(), nulls: &Nulls::default() };
        // Two variants of an untagged enum can look alike to serde.
        Ok(decoded.serialize(digester)? == self.digest && discriminant(decoded) == self.variant)
    }
}

type Hashed<T = u64> = Result<T, Error>;
type Name = &'static str;

#[derive(Default)]
struct Nulls {
    /// The digest of the last value that is written as null.
    last: Cell<Option<u64>>,
    one_is_in_some: Cell<bool>,
}

#[derive(Clone, Copy)]
struct Digester<'a> {
    state: &'a RandomState,
    depth: Depth,
    nulls: &'a Nulls,
}

impl<'a> Digester<'a> {
    fn leaf(self, value: impl Hash) -> Hashed {
        Ok(self.state.hash_one(value))
    }

    fn null(self, value: impl Hash) -> Hashed {
        self.leaf(value).inspect(|digest| self.nulls.last.set(Some(*digest)))
    }

    fn is_null(self, digest: u64) -> bool {
        self.nulls.last.get() == Some(digest)
    }

    fn nested<T: Serialize + ?Sized>(self, nesting: Nesting, value: &T) -> Hashed {
        value.serialize(Self { depth: self.depth.enter(nesting)?, ..self })
    }

    fn compound(self, name: impl Hash) -> Hashed<Compound<'a>> {
        Ok(Compound { digester: self, digest: self.state.hash_one(name), key: 0 })
    }
}

macro_rules! leaves {
    ($($method:ident($type:ty),)*) => {$(
        fn $method(self, value: $type) -> Hashed {
            self.leaf((stringify!($type), value))
        }
    )*};
}

impl<'a> ser::Serializer for Digester<'a> {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    leaves! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
    }

    fn serialize_f32(self, value: f32) -> Hashed {
        self.leaf(("f32", value.to_bits()))
    }

    fn serialize_f64(self, value: f64) -> Hashed {
        self.leaf(("f64", value.to_bits()))
    }

    fn serialize_none(self) -> Hashed {
        self.null("None")
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Hashed {
        let digest = self.nested(Nesting::Some, value)?;
        self.nulls.one_is_in_some.update(|found| found || self.is_null(digest));
        self.leaf(("Some", digest))
    }

    fn serialize_unit(self) -> Hashed {
        self.null("unit")
    }

    fn serialize_unit_struct(self, name: Name) -> Hashed {
        self.null(("unit struct", name))
    }

    fn serialize_unit_variant(self, name: Name, index: u32, _: Name) -> Hashed {
        self.leaf((name, index))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Hashed {
        let digest = self.nested(Nesting::Newtype, value)?;
        if self.is_null(digest) { self.null((name, digest)) } else { self.leaf((name, digest)) }
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, name: Name, index: u32, _: Name, value: &T) -> Hashed {
        self.leaf((name, index, self.nested(Nesting::Newtype, value)?))
    }

    fn serialize_seq(self, _: Option<usize>) -> Hashed<Compound<'a>> {
        self.compound("sequence")
    }

    fn serialize_tuple(self, _: usize) -> Hashed<Compound<'a>> {
        self.compound("tuple")
    }

    fn serialize_tuple_struct(self, name: Name, _: usize) -> Hashed<Compound<'a>> {
        self.compound(name)
    }

    fn serialize_tuple_variant(self, name: Name, index: u32, _: Name, _: usize) -> Hashed<Compound<'a>> {
        self.compound((name, index))
    }

    fn serialize_map(self, _: Option<usize>) -> Hashed<Compound<'a>> {
        self.compound("map")
    }

    fn serialize_struct(self, name: Name, _: usize) -> Hashed<Compound<'a>> {
        self.compound(name)
    }

    fn serialize_struct_variant(self, name: Name, index: u32, _: Name, _: usize) -> Hashed<Compound<'a>> {
        self.compound((name, index))
    }
}

/// Adds up the digests of its members, so that the order of a `HashSet` or `HashMap` does not count.
struct Compound<'a> {
    digester: Digester<'a>,
    digest: u64,
    /// The digest of a map's last key, or a tuple's next position.
    key: u64,
}

impl Compound<'_> {
    fn add<T: Serialize + ?Sized>(&mut self, key: impl Hash, value: &T) -> Hashed<()> {
        let member = self.digester.leaf((key, self.digester.nested(Nesting::Member, value)?))?;
        self.digest = self.digest.wrapping_add(member);
        Ok(())
    }

    fn next_position(&mut self) -> u64 {
        self.key += 1;
        self.key
    }
}

macro_rules! compounds {
    ($($kind:ident::$method:ident($this:ident $(, $name:ident)?) by $key:expr,)*) => {$(
        impl ser::$kind for Compound<'_> {
            type Ok = u64;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut $this, $($name: Name,)? value: &T) -> Hashed<()> {
                let key = $key;
                $this.add(key, value)
            }

            fn end(self) -> Hashed {
                self.digester.leaf(self.digest)
            }
        }
    )*};
}

compounds! {
    SerializeSeq::serialize_element(self) by "element",
    SerializeTuple::serialize_element(self) by self.next_position(),
    SerializeTupleStruct::serialize_field(self) by self.next_position(),
    SerializeTupleVariant::serialize_field(self) by self.next_position(),
    SerializeStruct::serialize_field(self, name) by name,
    SerializeStructVariant::serialize_field(self, name) by name,
}

impl ser::SerializeMap for Compound<'_> {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Hashed<()> {
        self.key = self.digester.nested(Nesting::Member, key)?;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Hashed<()> {
        self.add(self.key, value)
    }

    fn end(self) -> Hashed {
        self.digester.leaf(self.digest)
    }
}
