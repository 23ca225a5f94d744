//! What a store can do beyond the methods of [`Store`](super::Store).

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::batch::CallKind;
use super::transaction::TransactionStore;
use crate::ConfigError;

/// What a built-in store can do beyond the methods of [`Store`](super::Store): lend transactions,
/// batch calls, or answer without waiting. A store that wraps another passes the inner one's on.
#[derive(Clone, Default)]
pub struct Capabilities {
    /// Every call is ready at its first poll, and every owner lives in this process.
    pub(crate) is_inline: bool,
    /// The kinds of call that `Store::batch` takes.
    pub(crate) batched: &'static [CallKind],
    /// How many single calls of one kind the store takes at a time, if it says.
    pub(crate) concurrency: Option<usize>,
    pub(crate) used_bytes: Option<Arc<dyn Fn() -> u64 + Send + Sync>>,
    /// Why no `Once` should be built on this store.
    pub(crate) config_error: Option<ConfigError>,
    /// A [`TransactionStore`]. Its type is erased, since `Once` has no type parameter.
    pub(super) transactions: Option<Arc<dyn Any + Send + Sync>>,
}

impl Capabilities {
    /// The store that lends transactions, if it is of the kind that the work needs.
    pub(crate) fn transactions<S: TransactionStore>(&self) -> Option<&S> {
        self.transactions.as_deref()?.downcast_ref()
    }
}

impl fmt::Debug for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capabilities").finish_non_exhaustive()
    }
}
