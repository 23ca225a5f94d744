//! Tells an argument from its decoded copy, as well as its type allows.
//!
//! Generated code calls `(&&&pair).differs()`. Method lookup then finds the first of these traits that the type has.

use std::fmt::{self, Debug, Write};
use std::hash::BuildHasher;
use std::marker::PhantomData;

use foldhash::quality::FixedState;

use super::saved::Saved;

pub struct Pair<'a, T, M>(&'a T, &'a T, PhantomData<M>);

impl<'a, T, M> Pair<'a, T, M> {
    pub(super) fn new(one: &'a T, other: &'a T) -> Self {
        Self(one, other, PhantomData)
    }
}

pub trait ByEquality {
    fn differs(self) -> bool;
}

impl<T: Saved<M, Content: PartialEq>, M> ByEquality for &&&Pair<'_, T, M> {
    fn differs(self) -> bool {
        self.0.content() != self.1.content()
    }
}

pub trait ByDebug {
    fn differs(self) -> bool;
}

impl<T: Saved<M, Content: Debug>, M> ByDebug for &&Pair<'_, T, M> {
    fn differs(self) -> bool {
        DebugDigest::of(&self.0.content()) != DebugDigest::of(&self.1.content())
    }
}

pub trait CannotTell {
    fn differs(self) -> bool;
}

impl<T, M> CannotTell for &Pair<'_, T, M> {
    fn differs(self) -> bool {
        false
    }
}

/// Adds up the hashes of the pieces that are written, so that the order of a `HashMap` does not count.
#[derive(PartialEq)]
struct DebugDigest(u64);

impl DebugDigest {
    fn of(value: &impl Debug) -> Option<Self> {
        let mut digest = Self(0);
        write!(digest, "{value:?}").ok().map(|()| digest)
    }
}

impl Write for DebugDigest {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        self.0 = self.0.wrapping_add(FixedState::default().hash_one(piece));
        Ok(())
    }
}
