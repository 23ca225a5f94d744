//! [`Store`] as a trait object, so that `Once` has no type parameter.

use std::any::Any;

use futures_util::future::BoxFuture;

use crate::RecordId;
use crate::store::{Claim, ClaimOutcome, Entry, Store, StoreError};

type Call<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

pub(crate) trait ErasedStore: Any + Send + Sync {
    fn claim<'a>(&'a self, claim: &'a Claim) -> Call<'a, ClaimOutcome>;
    fn renew<'a>(&'a self, claim: &'a Claim) -> Call<'a, bool>;
    fn complete<'a>(&'a self, claim: &'a Claim, record: &'a [u8]) -> Call<'a, bool>;
    fn release<'a>(&'a self, claim: &'a Claim) -> Call<'a, ()>;
    fn lookup<'a>(&'a self, id: &'a RecordId) -> Call<'a, Option<Entry>>;
    fn remove<'a>(&'a self, id: &'a RecordId) -> Call<'a, bool>;
    fn sweep(&self) -> Call<'_, u64>;
    fn is_shared(&self) -> bool;
}

impl<S: Store> ErasedStore for S {
    fn claim<'a>(&'a self, claim: &'a Claim) -> Call<'a, ClaimOutcome> {
        Box::pin(Store::claim(self, claim))
    }

    fn renew<'a>(&'a self, claim: &'a Claim) -> Call<'a, bool> {
        Box::pin(Store::renew(self, claim))
    }

    fn complete<'a>(&'a self, claim: &'a Claim, record: &'a [u8]) -> Call<'a, bool> {
        Box::pin(Store::complete(self, claim, record))
    }

    fn release<'a>(&'a self, claim: &'a Claim) -> Call<'a, ()> {
        Box::pin(Store::release(self, claim))
    }

    fn lookup<'a>(&'a self, id: &'a RecordId) -> Call<'a, Option<Entry>> {
        Box::pin(Store::lookup(self, id))
    }

    fn remove<'a>(&'a self, id: &'a RecordId) -> Call<'a, bool> {
        Box::pin(Store::remove(self, id))
    }

    fn sweep(&self) -> Call<'_, u64> {
        Box::pin(Store::sweep(self))
    }

    fn is_shared(&self) -> bool {
        Store::is_shared(self)
    }
}
