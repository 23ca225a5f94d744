//! The guarantees. Each is checked at the moment when it could break, against what the world knows.
//!
//! Three exceptions are counted, and are no wider than this:
//!
//! - An attempt that began before its key's `resume_within` had passed may go on after it, even from a long pause.
//! - Work may give its own caller an answer that is not the key's, if the store failed to take its record and has
//!   not told it that the key is another's.
//! - Work without steps may do so even if it was told, unless an operator has resolved the key.
//!
//! A key without a journal expires when it has not been renewed for a lease plus its TTL. A claim that has read that
//! deletes it, even if its owner renews it in between. That owner may then begin its work, or a plain step, without it.
//!
//! Once a key's record has expired its work may run again, so its steps are no longer checked.

mod answers;
mod ledger;
mod runs;
mod writes;

pub(crate) use self::ledger::{Ending, Ledger, keep_unfinished_of};
