//! The SHA-256 of a value, in which equal values hash alike.

use std::sync::LazyLock;

use serde::Serialize;

use super::walk::{Collection, Digest, Name, Token, walk};
use super::{Compare, Fingerprint, Fingerprints, FramedHash};
use crate::error::Error;

/// The fingerprint of several values in a row: a function's arguments.
#[derive(Debug)]
pub struct ValueHasher {
    hasher: Hasher,
    /// Made by the first set. It hashes sets in the order in which they come, as format version 2 did.
    with_ordered_sets: Option<Box<Hasher>>,
    failure: Option<serde::de::value::Error>,
}

impl ValueHasher {
    pub(crate) fn new(compare: Compare) -> Self {
        let hasher = Hasher { hash: FramedHash::default(), compare, sorts_sets: true, has_set: false };
        Self { hasher, with_ordered_sets: None, failure: None }
    }

    pub(crate) fn and<T: Serialize + ?Sized>(&mut self, value: &T) -> &mut Self {
        let before = self.hasher.clone();
        let mut hashed = walk(&mut self.hasher, value);
        if self.hasher.has_set {
            let older = self.with_ordered_sets.get_or_insert_with(|| Box::new(Hasher { sorts_sets: false, ..before }));
            hashed = hashed.and_then(|()| walk(&mut **older, value));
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

#[derive(Debug, Clone)]
struct Hasher {
    hash: FramedHash,
    compare: Compare,
    sorts_sets: bool,
    /// Whether it has sorted one.
    has_set: bool,
}

/// Hashes each member of a collection alone, and sorts the digests.
struct Sorted {
    collection: Collection,
    member: Hasher,
    /// Of a map or a set.
    entries: Vec<[u8; 32]>,
    /// Of a struct under [`Compare::Content`], without those that are `None`.
    fields: Vec<(Name, [u8; 32])>,
}

impl Digest for Hasher {
    /// Boxed, to keep deep values off the stack.
    type Unordered = Box<Sorted>;

    // The caller's token is a known variant, so inlining removes the `match`.
    #[inline(always)]
    fn add(&mut self, token: Token<'_>) {
        let hash = &mut self.hash;
        match token {
            Token::Bool(value) => hash.tag(if value { b'T' } else { b'F' }),
            Token::Signed(_, value) => integer(hash, if value < 0 { b'-' } else { b'+' }, value.unsigned_abs()),
            Token::Unsigned(_, value) => integer(hash, b'+', value),
            Token::F32(bits) => float(hash, f32::from_bits(bits).into()),
            Token::F64(bits) => float(hash, f64::from_bits(bits)),
            Token::Char(value) => hash.tag(b's').field(value.encode_utf8(&mut [0; 4])),
            Token::Str(value) => hash.tag(b's').field(value),
            Token::Bytes(value) => hash.tag(b'b').field(value),
            Token::None => hash.tag(b'N'),
            Token::Unit => hash.tag(b'u'),
            // The name is hashed, so that marker types such as `Card` and `Invoice` differ.
            Token::UnitStruct(name) => hash.tag(b'U').field(name),
            Token::UnitVariant(variant) => hash.tag(b'v').field(variant.name).tag(b'u'),
            Token::End => hash.tag(b'.'),
            Token::Some => hash.tag(b'S'),
            Token::Newtype(_) => hash,
            Token::NewtypeVariant(variant) | Token::CollectionVariant(variant) => hash.tag(b'v').field(variant.name),
        };
    }

    #[inline]
    fn open(&mut self, collection: Collection) -> Option<Box<Sorted>> {
        let tag = match collection {
            Collection::Map => return Some(self.sorted(collection)),
            Collection::Struct(_) if self.compare == Compare::Content => return Some(self.sorted(collection)),
            Collection::Sequence(Some(name)) if self.sorts_sets && is_set(name) => {
                return Some(self.sorted(collection));
            }
            Collection::Struct(_) => b'{',
            Collection::Sequence(_) | Collection::Tuple(_) => b'[',
        };
        self.hash.tag(tag);
        None
    }

    #[inline]
    fn member(sorted: &mut Box<Sorted>) -> &mut Self {
        &mut sorted.member
    }

    fn end_member(sorted: &mut Box<Sorted>, field: Option<Name>) {
        static NONE: LazyLock<[u8; 32]> = LazyLock::new(|| FramedHash::default().tag(b'N').finish());
        let digest = sorted.member.hash.finish();
        match field {
            None => sorted.entries.push(digest),
            Some(_) if digest == *NONE => {}
            Some(name) => sorted.fields.push((name, digest)),
        }
    }

    fn close(&mut self, mut sorted: Box<Sorted>) {
        let is_set = matches!(sorted.collection, Collection::Sequence(_));
        self.has_set |= is_set || sorted.member.has_set;
        if let Collection::Struct(_) = sorted.collection {
            sorted.fields.sort_by_key(|(name, _)| *name);
            self.hash.tag(b'c');
            for (name, digest) in &sorted.fields {
                self.hash.tag(b's').field(name).fixed(*digest);
            }
            self.add(Token::End);
        } else {
            sorted.entries.sort_unstable();
            self.hash.tag(if is_set { b'e' } else { b'm' }).field(sorted.entries.as_flattened());
        }
    }
}

impl Hasher {
    fn sorted(&self, collection: Collection) -> Box<Sorted> {
        let member = Self { hash: FramedHash::default(), ..*self };
        Box::new(Sorted { collection, member, entries: Vec::new(), fields: Vec::new() })
    }
}

/// Whether a sequence of this type has no order.
///
/// A type's name could change with the compiler. A retry would then be refused, and not run again.
fn is_set(type_name: &str) -> bool {
    let path = type_name.split('<').next().unwrap_or_default();
    ["::HashSet", "::hash::set::Iter", "::BinaryHeap"].iter().any(|end| path.ends_with(end))
}

/// Integers hash by value, so widening a field keeps old fingerprints valid.
#[inline]
fn integer(hash: &mut FramedHash, sign: u8, magnitude: u128) -> &mut FramedHash {
    match u8::try_from(magnitude) {
        // Byte vectors arrive one integer at a time.
        Ok(byte) => hash.fixed([sign, 1, byte]),
        Err(_) => hash.fixed([sign, 16]).fixed(magnitude.to_be_bytes()),
    }
}

fn float(hash: &mut FramedHash, value: f64) -> &mut FramedHash {
    // Adding zero turns -0.0 into 0.0, which it equals. NaN has many bit patterns.
    let bits = if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() };
    hash.tag(b'f').fixed(bits.to_be_bytes())
}
