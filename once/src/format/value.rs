//! A serde serializer that feeds SHA-256, so that equal values hash alike.

use std::fmt::Display;
use std::sync::LazyLock;

use serde::ser::{self, Serialize};

use super::depth::{Depth, Nesting};
use super::{Compare, Fingerprint, Fingerprints, FramedHash};
use crate::error::Error;

/// The fingerprint of several values in a row: a function's arguments.
#[derive(Debug)]
pub struct ValueHasher {
    hasher: Hasher,
    /// Made by the first set. It hashes sets in the order in which they come, as format version 2 did.
    with_ordered_sets: Option<Box<Hasher>>,
    failure: Option<SerializeError>,
}

impl ValueHasher {
    pub(crate) fn new(compare: Compare) -> Self {
        let hasher =
            Hasher { hash: FramedHash::default(), compare, depth: Depth::default(), sorts_sets: true, has_set: false };
        Self { hasher, with_ordered_sets: None, failure: None }
    }

    pub(crate) fn and<T: Serialize + ?Sized>(&mut self, value: &T) -> &mut Self {
        let before = self.hasher.clone();
        let mut hashed = value.serialize(&mut self.hasher);
        if self.hasher.has_set {
            let older = self.with_ordered_sets.get_or_insert_with(|| Box::new(Hasher { sorts_sets: false, ..before }));
            hashed = hashed.and_then(|()| value.serialize(&mut **older));
        }
        self.failure = hashed.err().or(self.failure.take());
        self
    }

    pub(crate) fn finish(&mut self) -> Result<Fingerprints, Error> {
        let finish = |hasher: &mut Hasher| Fingerprint::from_bytes(hasher.hash.finish());
        match self.failure.take() {
            None => Ok(Fingerprints::new(finish(&mut self.hasher), self.with_ordered_sets.as_deref_mut().map(finish))),
            Some(failure) => Err(Error::Fingerprint(failure.into())),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct SerializeError(String);

impl ser::Error for SerializeError {
    fn custom<T: Display>(message: T) -> Self {
        Self(message.to_string())
    }
}

type Hashed<T = ()> = Result<T, SerializeError>;
type Name = &'static str;

const END: u8 = b'.';

#[derive(Debug, Clone)]
struct Hasher {
    hash: FramedHash,
    compare: Compare,
    depth: Depth,
    sorts_sets: bool,
    /// Whether it has sorted one.
    has_set: bool,
}

/// Whether a collection of this type has no order. serde presents every set as a sequence.
///
/// A type's name could change with the compiler. A retry would then be refused, and not run again.
fn is_unordered(type_name: &str) -> bool {
    let path = type_name.split('<').next().unwrap_or_default();
    ["::HashSet", "::hash::set::Iter", "::BinaryHeap"].iter().any(|end| path.ends_with(end))
}

impl Hasher {
    /// A hasher for a member of the value that this one is at. Boxed, to keep deep values off the stack.
    fn for_member(&self) -> Box<Self> {
        Box::new(Self { hash: FramedHash::default(), ..*self })
    }

    fn nested<T: Serialize + ?Sized>(&mut self, nesting: Nesting, value: &T) -> Hashed {
        let depth = self.depth;
        self.depth = depth.enter(nesting)?;
        value.serialize(&mut *self)?;
        self.depth = depth;
        Ok(())
    }

    fn open_struct(&mut self) -> Hashed<Struct<'_>> {
        self.hash.tag(if self.compare == Compare::Content { b'c' } else { b'{' });
        Ok(Struct { parent: self, fields: Vec::new() })
    }

    fn tag(&mut self, tag: u8) -> Hashed {
        self.hash.tag(tag);
        Ok(())
    }

    fn text(&mut self, tag: u8, text: impl AsRef<[u8]>) -> Hashed {
        self.hash.tag(tag).field(text);
        Ok(())
    }

    fn open(&mut self, tag: u8) -> Hashed<&mut Self> {
        self.hash.tag(tag);
        Ok(self)
    }

    /// Integers hash by value, so widening a field keeps old fingerprints valid.
    fn integer(&mut self, sign: u8, magnitude: u128) -> Hashed {
        match u8::try_from(magnitude) {
            // Byte vectors arrive one integer at a time.
            Ok(byte) => self.hash.fixed([sign, 1, byte]),
            Err(_) => self.hash.fixed([sign, 16]).fixed(magnitude.to_be_bytes()),
        };
        Ok(())
    }
}

macro_rules! widen {
    ($($method:ident($narrow:ty) => $wide:ident,)*) => {$(
        fn $method(self, value: $narrow) -> Hashed {
            self.$wide(value.into())
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Hasher {
    type Ok = ();
    type Error = SerializeError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Map<'a>;
    type SerializeStruct = Struct<'a>;
    type SerializeStructVariant = Struct<'a>;

    widen! {
        serialize_i8(i8) => serialize_i128,
        serialize_i16(i16) => serialize_i128,
        serialize_i32(i32) => serialize_i128,
        serialize_i64(i64) => serialize_i128,
        serialize_u8(u8) => serialize_u128,
        serialize_u16(u16) => serialize_u128,
        serialize_u32(u32) => serialize_u128,
        serialize_u64(u64) => serialize_u128,
        serialize_f32(f32) => serialize_f64,
    }

    fn serialize_bool(self, value: bool) -> Hashed {
        self.tag(if value { b'T' } else { b'F' })
    }

    fn serialize_i128(self, value: i128) -> Hashed {
        self.integer(if value < 0 { b'-' } else { b'+' }, value.unsigned_abs())
    }

    fn serialize_u128(self, value: u128) -> Hashed {
        self.integer(b'+', value)
    }

    fn serialize_f64(self, value: f64) -> Hashed {
        // Adding zero turns -0.0 into 0.0, which it equals. NaN has many bit patterns.
        let bits = if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() };
        self.hash.tag(b'f').fixed(bits.to_be_bytes());
        Ok(())
    }

    fn serialize_char(self, value: char) -> Hashed {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, value: &str) -> Hashed {
        self.text(b's', value)
    }

    fn serialize_bytes(self, value: &[u8]) -> Hashed {
        self.text(b'b', value)
    }

    fn serialize_none(self) -> Hashed {
        self.tag(b'N')
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Hashed {
        self.open(b'S')?.nested(Nesting::Some, value)
    }

    fn serialize_unit(self) -> Hashed {
        self.tag(b'u')
    }

    fn serialize_unit_struct(self, name: Name) -> Hashed {
        // The name is hashed, so that marker types such as `Card` and `Invoice` differ.
        self.text(b'U', name)
    }

    fn serialize_unit_variant(self, name: Name, index: u32, variant: Name) -> Hashed {
        self.serialize_newtype_variant(name, index, variant, &())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Hashed {
        self.nested(Nesting::Newtype, value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: Name, _: u32, variant: Name, value: &T) -> Hashed {
        self.text(b'v', variant)?;
        self.nested(Nesting::Newtype, value)
    }

    fn serialize_seq(self, _: Option<usize>) -> Hashed<Self> {
        self.open(b'[')
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Hashed {
        if self.sorts_sets && is_unordered(std::any::type_name::<I>()) {
            self.has_set = true;
            let mut set = self.serialize_map(None)?;
            items.into_iter().try_for_each(|item| ser::SerializeMap::serialize_value(&mut set, &item))?;
            return set.end_as(b'e');
        }
        self.hash.tag(b'[');
        for item in items {
            self.nested(Nesting::Member, &item)?;
        }
        self.tag(END)
    }

    fn serialize_tuple(self, _: usize) -> Hashed<Self> {
        self.open(b'[')
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Hashed<Self> {
        self.open(b'[')
    }

    fn serialize_tuple_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Hashed<Self> {
        self.text(b'v', variant)?;
        self.open(b'[')
    }

    fn serialize_map(self, _: Option<usize>) -> Hashed<Map<'a>> {
        Ok(Map { entry: self.for_member(), parent: self, entries: Vec::new() })
    }

    fn serialize_struct(self, _: Name, _: usize) -> Hashed<Struct<'a>> {
        self.open_struct()
    }

    fn serialize_struct_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Hashed<Struct<'a>> {
        self.text(b'v', variant)?;
        self.open_struct()
    }
}

macro_rules! sequences {
    ($($kind:ident::$method:ident,)*) => {$(
        impl ser::$kind for &mut Hasher {
            type Ok = ();
            type Error = SerializeError;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Hashed {
                self.nested(Nesting::Member, value)
            }

            fn end(self) -> Hashed {
                self.tag(END)
            }
        }
    )*};
}

sequences! {
    SerializeSeq::serialize_element,
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field,
}

/// Under [`Compare::Content`], hashes each field alone and sorts those that are not `None` by name.
struct Struct<'a> {
    parent: &'a mut Hasher,
    fields: Vec<(Name, [u8; 32])>,
}

macro_rules! structs {
    ($($kind:ident),*) => {$(
        impl ser::$kind for Struct<'_> {
            type Ok = ();
            type Error = SerializeError;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Hashed {
                static NONE: LazyLock<[u8; 32]> = LazyLock::new(|| FramedHash::default().tag(b'N').finish());
                if self.parent.compare == Compare::Bytes {
                    self.parent.text(b's', name)?;
                    return self.parent.nested(Nesting::Member, value);
                }
                let mut field = self.parent.for_member();
                field.nested(Nesting::Member, value)?;
                self.parent.has_set |= field.has_set;
                self.fields.extend(Some((name, field.hash.finish())).filter(|(_, digest)| *digest != *NONE));
                Ok(())
            }

            fn end(mut self) -> Hashed {
                self.fields.sort_by_key(|(name, _)| *name);
                for (name, digest) in self.fields {
                    self.parent.hash.tag(b's').field(name).fixed(digest);
                }
                self.parent.tag(END)
            }
        }
    )*};
}

structs!(SerializeStruct, SerializeStructVariant);

/// Hashes each entry of a map or a set alone and sorts the digests, so that iteration order does not count.
struct Map<'a> {
    parent: &'a mut Hasher,
    entry: Box<Hasher>,
    entries: Vec<[u8; 32]>,
}

impl ser::SerializeMap for Map<'_> {
    type Ok = ();
    type Error = SerializeError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Hashed {
        self.entry.nested(Nesting::Member, key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Hashed {
        self.entry.nested(Nesting::Member, value)?;
        self.entries.push(self.entry.hash.finish());
        Ok(())
    }

    fn end(self) -> Hashed {
        self.end_as(b'm')
    }
}

impl Map<'_> {
    fn end_as(mut self, tag: u8) -> Hashed {
        self.parent.has_set |= self.entry.has_set;
        self.entries.sort_unstable();
        self.parent.text(tag, self.entries.as_flattened())
    }
}
