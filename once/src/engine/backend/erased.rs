//! [`Store`] as a trait object, so that `Once` has no type parameter.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::RecordId;
use crate::store::{Batch, Capabilities, Claim, ClaimOutcome, Entry, Store, StoreError};

macro_rules! erased_store {
    ($($method:ident($($argument:ident: &$type:ty),*) -> $output:ty;)*) => {
        pub(crate) trait ErasedStore: Send + Sync {
            $(fn $method<'a>(&'a self, $($argument: &'a $type),*) -> BoxFuture<'a, Result<$output, StoreError>>;)*

            fn batch<'a>(&'a self, batch: &'a mut Batch) -> BoxFuture<'a, Result<(), StoreError>>;
            fn is_shared(&self) -> bool;
            fn capabilities(&self) -> Capabilities;
            // The calls that every request makes, without a box, for a store that never waits.
            fn claim_now(&self, claim: &Claim) -> Option<Result<ClaimOutcome, StoreError>>;
            fn complete_now(&self, claim: &Claim, record: &[u8]) -> Option<Result<bool, StoreError>>;
        }

        impl<S: Store> ErasedStore for S {
            $(fn $method<'a>(&'a self, $($argument: &'a $type),*) -> BoxFuture<'a, Result<$output, StoreError>> {
                Box::pin(Store::$method(self, $($argument),*))
            })*

            fn batch<'a>(&'a self, batch: &'a mut Batch) -> BoxFuture<'a, Result<(), StoreError>> {
                Box::pin(Store::batch(self, batch))
            }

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
    claim(claim: &Claim) -> ClaimOutcome;
    renew(claim: &Claim) -> bool;
    complete(claim: &Claim, record: &[u8]) -> bool;
    release(claim: &Claim) -> ();
    lookup(id: &RecordId) -> Option<Entry>;
    remove(id: &RecordId) -> bool;
    sweep() -> u64;
}
