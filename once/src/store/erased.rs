//! [`Store`] as a trait object, so that `Once` has no type parameter.

use std::any::Any;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::{Finding, Listing, MemoryStore, Page, Store, StoreResult, Stored, Write, Written};
use crate::format::{Fingerprint, RecordId};

macro_rules! erased_store {
    ($($(#[$attribute:meta])? $method:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        pub(crate) trait ErasedStore: Send + Sync {
            $($(#[$attribute])? fn $method<'a>(&'a self, $($argument: $type),*) -> BoxFuture<'a, StoreResult<$output>>;)*

            /// The call that every request makes, without a box. A store that would have to wait is busy.
            fn write_now(&self, write: &Write) -> Written;

            /// A finished key's fingerprint and record, if the store can find them for less than a claim costs.
            fn finished_now(&self, id: &RecordId) -> Option<(Fingerprint, Bytes)>;
        }

        impl<S: Store> ErasedStore for S {
            $($(#[$attribute])? fn $method<'a>(&'a self, $($argument: $type),*) -> BoxFuture<'a, StoreResult<$output>> {
                Box::pin(Store::$method(self, $($argument),*))
            })*

            fn finished_now(&self, id: &RecordId) -> Option<(Fingerprint, Bytes)> {
                (self as &dyn Any).downcast_ref::<MemoryStore>()?.finished(id)
            }

            fn write_now(&self, write: &Write) -> Written {
                // This spares a vector of answers. The compiler decides it for each `S`.
                if let Some(memory) = (self as &dyn Any).downcast_ref::<MemoryStore>() {
                    return memory.write_one(write);
                }
                match Store::write(self, std::slice::from_ref(write)).now_or_never() {
                    Some(Ok(mut written)) => written.pop().unwrap_or(Written::Busy),
                    Some(Err(error)) => Written::Failed(error),
                    None => Written::Busy,
                }
            }
        }
    };
}

erased_store! {
    write(writes: &'a [Write]) -> Vec<Written>;
    read(id: &'a RecordId) -> Option<Stored>;
    #[cfg(feature = "recovery")]
    read_many(ids: &'a [RecordId]) -> Vec<(RecordId, Stored)>;
    unfinished(listing: &'a Listing) -> Page;
    sweep() -> u64;
    check() -> Vec<Finding>;
}
