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
    /// Let the lease lapse now, so that retries learn at once that the outcome is unknown.
    Hold,
}
