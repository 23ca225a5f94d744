//! The guarantees. Each is checked at the moment when it could break, against what the world knows.
//!
//! These exceptions are counted, and are no wider than this:
//!
//! - The attempt that begins a key's journal may go on after `resume_within`. No step of it was sent long ago.
//! - Work may give its own caller an answer that is not the key's, if the store failed to take its record and has
//!   not told it that the key is another's.
//! - Work without steps may do so even if it was told, unless an operator has resolved the key.
//! - With `fail_open`, work without `recover` runs unguarded if its claim fails before it has met its key.
//! - A call may be both undone and done, in the cases that `undoing` lists.
//!
//! A suspension that comes after its lease has lapsed may be overwritten by a takeover, as if its owner had died.
//!
//! Once a key's record has expired its work may run again, so its steps are no longer checked.

mod acceptance;
mod answers;
mod attempts;
mod fail_open;
mod fingerprints;
mod ledger;
mod nesting;
mod recovery;
mod runs;
mod undoing;
mod writes;

pub(crate) use self::ledger::{Ending, Ledger, keep_unfinished_of};
