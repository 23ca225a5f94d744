//! Compares a result with its decoded copy, for types that need not be `PartialEq`.
//!
//! Both are hashed as serde presents them, with every type's name and width. Nothing here is stored.

use std::hash::{BuildHasher, Hash};
use std::mem::{self, Discriminant, discriminant};

use foldhash::quality::RandomState;
use serde::Serialize;

use crate::format::walk::{Collection, Digest, Name, Token, Walked, walk};

/// What a result must still be after it is decoded.
pub(super) struct Original<T> {
    state: RandomState,
    hash: u64,
    variant: Discriminant<T>,
    /// Whether it holds a `Some` around what MessagePack or JSON writes as null.
    pub(super) has_some_null: bool,
}

impl<T: Serialize> Original<T> {
    /// Fails for a value that nests too deep to be encoded safely.
    pub(super) fn new(value: &T) -> Walked<Self> {
        let state = RandomState::default();
        let mut checksum = Checksum::new(&state);
        walk(&mut checksum, value)?;
        let Checksum { hash, has_some_null, .. } = checksum;
        Ok(Self { state, hash, variant: discriminant(value), has_some_null })
    }

    pub(super) fn is_same_as(&self, decoded: &T) -> Walked<bool> {
        let mut checksum = Checksum::new(&self.state);
        walk(&mut checksum, decoded)?;
        // Two variants of an untagged enum can look alike to serde.
        Ok(checksum.hash == self.hash && discriminant(decoded) == self.variant)
    }
}

struct Checksum<'a> {
    state: &'a RandomState,
    hash: u64,
    /// Whether the next token is directly inside a `Some`, newtypes apart.
    is_in_some: bool,
    has_some_null: bool,
}

impl<'a> Checksum<'a> {
    fn new(state: &'a RandomState) -> Self {
        Self { state, hash: 0, is_in_some: false, has_some_null: false }
    }

    fn mix(&mut self, value: impl Hash) {
        self.hash = self.state.hash_one((self.hash, value));
    }
}

/// Adds up the hashes of a collection's members, so that the order of a `HashSet` or `HashMap` does not count.
struct Sum<'a> {
    member: Checksum<'a>,
    total: u64,
}

impl<'a> Digest for Checksum<'a> {
    type Unordered = Sum<'a>;

    #[inline]
    fn add(&mut self, token: Token<'_>) {
        self.has_some_null |= self.is_in_some && matches!(token, Token::None | Token::Unit | Token::UnitStruct(_));
        if !matches!(token, Token::Newtype(_)) {
            self.is_in_some = matches!(token, Token::Some);
        }
        self.mix(token);
    }

    #[inline]
    fn open(&mut self, collection: Collection) -> Option<Sum<'a>> {
        self.is_in_some = false;
        match collection {
            // Only some sequences give their type, so it does not count.
            Collection::Sequence(_) => self.mix(Collection::Sequence(None)),
            _ => self.mix(collection),
        }
        let is_ordered = matches!(collection, Collection::Tuple(_));
        (!is_ordered).then(|| Sum { member: Self::new(self.state), total: 0 })
    }

    #[inline]
    fn member<'s>(sum: &'s mut Sum<'a>) -> &'s mut Self {
        &mut sum.member
    }

    #[inline]
    fn end_member(sum: &mut Sum<'a>, field: Option<Name>) {
        if let Some(name) = field {
            sum.member.mix(name);
        }
        sum.total = sum.total.wrapping_add(mem::take(&mut sum.member.hash));
    }

    #[inline]
    fn close(&mut self, sum: Sum<'a>) {
        self.has_some_null |= sum.member.has_some_null;
        self.mix(sum.total);
    }
}
