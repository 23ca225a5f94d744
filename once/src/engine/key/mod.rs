//! Which state a key is in, and every transition, as pure functions: no I/O, clock or await.
//!
//! A transition is a conditional [`Change`](crate::store::Change), which a store applies. `docs/reference/guarantees.md` draws them.

mod claim;
mod stored;
#[cfg(test)]
mod tests;

pub(crate) use self::claim::{Cause, Claim, FinalWrite, Verdict};
pub(crate) use self::stored::StoredKey;
