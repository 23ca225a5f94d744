//! Saving a call's arguments with its claim, and loading them for recovery.
//!
//! The work never runs on an input that is known to differ from what its caller gave. So a value that its own serde
//! changes is refused before the claim, and a build that would drop a part of a saved one leaves the key.

pub mod difference;
pub(crate) mod loading;
pub(crate) mod matching;
pub(crate) mod saved;
pub(crate) mod saving;
mod strict;
mod tree;
