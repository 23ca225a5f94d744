//! [`Store`] as a trait object, so that `Once` has no type parameter.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::RecordId;
use crate::store::{Batch, Bytes, Capabilities, Claim, ClaimOutcome, Entry, Finding, Page, Store, StoreError};

macro_rules! erased_store {
    ($($method:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        pub(crate) trait ErasedStore: Send + Sync {
            $(fn $method<'a>(&'a self, $($argument: $type),*) -> BoxFuture<'a, Result<$output, StoreError>>;)*

            fn is_shared(&self) -> bool;
            fn capabilities(&self) -> Capabilities;
            // The calls that every request makes, without a box, for a store that never waits.
            fn claim_now(&self, claim: &Claim) -> Option<Result<ClaimOutcome, StoreError>>;
            fn complete_now(&self, claim: &Claim, record: &[u8]) -> Option<Result<bool, StoreError>>;
        }

        impl<S: Store> ErasedStore for S {
            $(fn $method<'a>(&'a self, $($argument: $type),*) -> BoxFuture<'a, Result<$output, StoreError>> {
                Box::pin(Store::$method(self, $($argument),*))
            })*

            fn is_shared(&self) -> bool {
                Store::is_shared(self)
            }

            fn capabilities(&self) -> Capabilities {
                Store::capabilities(self)
            }

            fn claim_now(&self, claim: &Claim) -> Option<Result<ClaimOutcome, StoreError>> {
                Store::claim(self, claim).now_or_never()
            }

            fn complete_now(&self, claim: &Claim, record: &[u8]) -> Option<Result<bool, StoreError>> {
                Store::complete(self, claim, record).now_or_never()
            }
        }
    };
}

erased_store! {
    claim(claim: &'a Claim) -> ClaimOutcome;
    renew(claim: &'a Claim) -> bool;
    complete(claim: &'a Claim, record: &'a [u8]) -> bool;
    release(claim: &'a Claim) -> ();
    lookup(id: &'a RecordId) -> Option<Entry>;
    remove(id: &'a RecordId) -> bool;
    sweep() -> u64;
    append(claim: &'a Claim, number: u32, entry: &'a [u8]) -> bool;
    journal(id: &'a RecordId) -> Vec<(u32, Bytes)>;
    suspend(claim: &'a Claim) -> ();
    unfinished(cursor: &'a [u8]) -> Page;
    check() -> Vec<Finding>;
    batch(batch: &'a mut Batch) -> ();
}
