//! Keeps leases in a store: `inline` for one that answers at once, `remote` for any other.

mod claims;
mod erased;
mod final_writes;
pub(super) mod inline;
mod queue;
mod remote;
mod renewals;

pub(crate) use self::erased::ErasedStore;
pub(super) use self::remote::Remote;

/// The write that ends a claim.
pub(crate) enum FinalWrite {
    Complete(Vec<u8>),
    Release,
    /// Let the lease lapse now, so that retries find the key interrupted at once.
    Hold,
    /// Keep the key and its journal for the next retry.
    Suspend,
    /// For a takeover that has not read the journal: suspend the key if it has one, and otherwise release it.
    ReleaseUnlessJournaled,
}

/// A journal entry's number and bytes.
pub(crate) type NumberedEntry = (u32, Vec<u8>);

/// A claim's last writes: the journal entries that the store has not confirmed, then the one that ends it.
pub(crate) struct Ending {
    pub(crate) entries: Vec<NumberedEntry>,
    pub(crate) write: FinalWrite,
}

impl From<FinalWrite> for Ending {
    fn from(write: FinalWrite) -> Self {
        Self { entries: Vec::new(), write }
    }
}
