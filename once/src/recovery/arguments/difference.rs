//! Tells an argument from its decoded copy, as well as its type allows.
//!
//! Generated code calls `(&&&Pair(a, b)).differs()`. Method lookup then finds the first of these traits that the type has.

use std::fmt::{self, Debug, Write};
use std::hash::BuildHasher;

use foldhash::quality::FixedState;

pub struct Pair<'a, T>(pub &'a T, pub &'a T);

pub trait ByEquality {
    fn differs(self) -> bool;
}

impl<T: PartialEq> ByEquality for &&&Pair<'_, T> {
    fn differs(self) -> bool {
        self.0 != self.1
    }
}

pub trait ByDebug {
    fn differs(self) -> bool;
}

impl<T: Debug> ByDebug for &&Pair<'_, T> {
    fn differs(self) -> bool {
        DebugDigest::of(self.0) != DebugDigest::of(self.1)
    }
}

pub trait CannotTell {
    fn differs(self) -> bool;
}

impl<T> CannotTell for &Pair<'_, T> {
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
