//! The serde serializer behind every digest of a value. It presents the value as tokens, and limits its depth.

use std::hash::{Hash, Hasher};

use serde::de::value::Error;
use serde::ser::{self, Serialize};

use super::depth::{Depth, Nesting};

pub(crate) type Walked<T = ()> = Result<T, Error>;
pub(crate) type Name = &'static str;

/// Adds `value` to `digest`. Fails if it nests too deep, or if its `Serialize` does.
pub(crate) fn walk<T: Serialize + ?Sized>(digest: &mut impl Digest, value: &T) -> Walked {
    value.serialize(Walk { digest, depth: Depth::default() })
}

/// Decides which differences between values count, and hashes those.
pub(crate) trait Digest {
    /// An open collection whose members are hashed one by one, so that their order does not count.
    type Unordered;

    fn add(&mut self, token: Token<'_>);
    /// After `None`, the members are added to this digest in order, and then [`Token::End`].
    fn open(&mut self, collection: Collection) -> Option<Self::Unordered>;
    /// The digest of the next member. A map's key and its value are one member.
    fn member(unordered: &mut Self::Unordered) -> &mut Self;
    fn end_member(unordered: &mut Self::Unordered, field: Option<Name>);
    fn close(&mut self, unordered: Self::Unordered);
}

#[derive(Clone, Copy, Hash)]
pub(crate) enum Token<'a> {
    Bool(bool),
    /// The type's width in bits, and the value.
    Signed(u8, i128),
    Unsigned(u8, u128),
    /// The float's bits.
    F32(u32),
    F64(u64),
    Char(char),
    Str(&'a str),
    Bytes(&'a [u8]),
    None,
    Unit,
    UnitStruct(Name),
    UnitVariant(Variant),
    End,
    // Each of these comes before the value that it wraps.
    Some,
    Newtype(Name),
    NewtypeVariant(Variant),
    CollectionVariant(Variant),
}

#[derive(Clone, Copy)]
pub(crate) struct Variant {
    of_enum: Name,
    index: u32,
    pub(crate) name: Name,
}

/// Within one build, the index stands for the name.
impl Hash for Variant {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.of_enum, self.index).hash(hasher);
    }
}

/// A kind of collection, with the name of its type where that is known.
#[derive(Clone, Copy, Hash)]
pub(crate) enum Collection {
    /// serde presents a set as a sequence too.
    Sequence(Option<Name>),
    Tuple(Option<Name>),
    Struct(Option<Name>),
    Map,
}

struct Walk<'a, D> {
    digest: &'a mut D,
    depth: Depth,
}

impl<'a, D: Digest> Walk<'a, D> {
    fn leaf(self, token: Token<'_>) -> Walked {
        self.digest.add(token);
        Ok(())
    }

    fn after(self, token: Token<'_>) -> Self {
        self.digest.add(token);
        self
    }

    fn nested<T: Serialize + ?Sized>(self, nesting: Nesting, value: &T) -> Walked {
        value.serialize(Self { depth: self.depth.enter(nesting)?, ..self })
    }

    fn open(self, collection: Collection) -> Walked<Members<'a, D>> {
        Ok(Members { unordered: self.digest.open(collection), parent: self })
    }
}

macro_rules! leaves {
    ($($method:ident($($value:ident: $type:ty)?) => $token:expr,)*) => {$(
        fn $method(self $(, $value: $type)?) -> Walked {
            self.leaf($token)
        }
    )*};
}

impl<'a, D: Digest> ser::Serializer for Walk<'a, D> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Members<'a, D>;
    type SerializeTuple = Members<'a, D>;
    type SerializeTupleStruct = Members<'a, D>;
    type SerializeTupleVariant = Members<'a, D>;
    type SerializeMap = Members<'a, D>;
    type SerializeStruct = Members<'a, D>;
    type SerializeStructVariant = Members<'a, D>;

    leaves! {
        serialize_bool(value: bool) => Token::Bool(value),
        serialize_i8(value: i8) => Token::Signed(8, value.into()),
        serialize_i16(value: i16) => Token::Signed(16, value.into()),
        serialize_i32(value: i32) => Token::Signed(32, value.into()),
        serialize_i64(value: i64) => Token::Signed(64, value.into()),
        serialize_i128(value: i128) => Token::Signed(128, value),
        serialize_u8(value: u8) => Token::Unsigned(8, value.into()),
        serialize_u16(value: u16) => Token::Unsigned(16, value.into()),
        serialize_u32(value: u32) => Token::Unsigned(32, value.into()),
        serialize_u64(value: u64) => Token::Unsigned(64, value.into()),
        serialize_u128(value: u128) => Token::Unsigned(128, value),
        serialize_f32(value: f32) => Token::F32(value.to_bits()),
        serialize_f64(value: f64) => Token::F64(value.to_bits()),
        serialize_char(value: char) => Token::Char(value),
        serialize_str(value: &str) => Token::Str(value),
        serialize_bytes(value: &[u8]) => Token::Bytes(value),
        serialize_none() => Token::None,
        serialize_unit() => Token::Unit,
        serialize_unit_struct(name: Name) => Token::UnitStruct(name),
    }

    fn serialize_unit_variant(self, of_enum: Name, index: u32, name: Name) -> Walked {
        self.leaf(Token::UnitVariant(Variant { of_enum, index, name }))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Walked {
        self.after(Token::Some).nested(Nesting::Some, value)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Walked {
        self.after(Token::Newtype(name)).nested(Nesting::Newtype, value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        of_enum: Name,
        index: u32,
        name: Name,
        value: &T,
    ) -> Walked {
        self.after(Token::NewtypeVariant(Variant { of_enum, index, name })).nested(Nesting::Newtype, value)
    }

    fn serialize_seq(self, _: Option<usize>) -> Walked<Members<'a, D>> {
        self.open(Collection::Sequence(None))
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Walked {
        let mut members = self.open(Collection::Sequence(Some(std::any::type_name::<I>())))?;
        for item in items {
            members.add(None, &item)?;
        }
        members.close()
    }

    fn serialize_tuple(self, _: usize) -> Walked<Members<'a, D>> {
        self.open(Collection::Tuple(None))
    }

    fn serialize_tuple_struct(self, name: Name, _: usize) -> Walked<Members<'a, D>> {
        self.open(Collection::Tuple(Some(name)))
    }

    fn serialize_tuple_variant(self, of_enum: Name, index: u32, name: Name, _: usize) -> Walked<Members<'a, D>> {
        self.after(Token::CollectionVariant(Variant { of_enum, index, name })).open(Collection::Tuple(None))
    }

    fn serialize_map(self, _: Option<usize>) -> Walked<Members<'a, D>> {
        self.open(Collection::Map)
    }

    fn serialize_struct(self, name: Name, _: usize) -> Walked<Members<'a, D>> {
        self.open(Collection::Struct(Some(name)))
    }

    fn serialize_struct_variant(self, of_enum: Name, index: u32, name: Name, _: usize) -> Walked<Members<'a, D>> {
        self.after(Token::CollectionVariant(Variant { of_enum, index, name })).open(Collection::Struct(None))
    }
}

/// An open collection.
struct Members<'a, D: Digest> {
    parent: Walk<'a, D>,
    unordered: Option<D::Unordered>,
}

impl<D: Digest> Members<'_, D> {
    fn next_member(&mut self) -> Walk<'_, D> {
        Walk { digest: self.unordered.as_mut().map_or(self.parent.digest, D::member), depth: self.parent.depth }
    }

    fn add<T: Serialize + ?Sized>(&mut self, field: Option<Name>, value: &T) -> Walked {
        if let (Some(name), None) = (field, &self.unordered) {
            self.parent.digest.add(Token::Str(name));
        }
        self.next_member().nested(Nesting::Member, value)?;
        if let Some(unordered) = &mut self.unordered {
            D::end_member(unordered, field);
        }
        Ok(())
    }

    fn close(self) -> Walked {
        match self.unordered {
            Some(unordered) => self.parent.digest.close(unordered),
            None => self.parent.digest.add(Token::End),
        }
        Ok(())
    }
}

macro_rules! collections {
    ($($kind:ident::$method:ident($($name:ident)?) => $field:expr,)*) => {$(
        impl<D: Digest> ser::$kind for Members<'_, D> {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Walked {
                self.add($field, value)
            }

            fn end(self) -> Walked {
                self.close()
            }
        }
    )*};
}

collections! {
    SerializeSeq::serialize_element() => None,
    SerializeTuple::serialize_element() => None,
    SerializeTupleStruct::serialize_field() => None,
    SerializeTupleVariant::serialize_field() => None,
    SerializeStruct::serialize_field(name) => Some(name),
    SerializeStructVariant::serialize_field(name) => Some(name),
}

impl<D: Digest> ser::SerializeMap for Members<'_, D> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Walked {
        self.next_member().nested(Nesting::Member, key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
        self.add(None, value)
    }

    fn end(self) -> Walked {
        self.close()
    }
}
