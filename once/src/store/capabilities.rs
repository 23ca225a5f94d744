//! How the engine should call a store.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::transaction::TransactionStore;
use super::write::WriteKind;
use crate::error::ConfigError;

/// How the engine should call a store. By default, other processes share it and it gets one write to a call.
///
/// A built-in store also says here that it lends transactions, or never waits.
#[derive(Clone, Default)]
pub struct Capabilities {
    pub(crate) is_in_process: bool,
    /// Every call is ready at its first poll, and every owner lives in this process.
    pub(crate) is_inline: bool,
    /// The kinds of write that go out together.
    pub(crate) batched: &'static [WriteKind],
    /// A shorter lease is raised to this, because the store could not keep it alive.
    pub(crate) shortest_lease: Duration,
    /// How many single calls of one kind the store takes at a time, if it says.
    pub(crate) concurrency: Option<usize>,
    pub(crate) used_bytes: Option<Arc<dyn Fn() -> u64 + Send + Sync>>,
    /// Why no `Once` should be built on this store.
    pub(crate) config_error: Option<ConfigError>,
    /// A [`TransactionStore`]. Its type is erased, since `Once` has no type parameter.
    pub(super) transactions: Option<Arc<dyn Any + Send + Sync>>,
}

impl Capabilities {
    /// Writes that arrive while a call is in flight go out together in the next, up to 512 of them.
    /// Ask for it if the store can apply a slice in about the time of one write.
    #[must_use]
    pub fn with_batches(self) -> Self {
        Self { batched: &WriteKind::COMMON, ..self }
    }

    /// No other process sees these keys, so `background` work needs `allow_loss`. Unless a store says so, falling back to the default memory store
    /// is an error in a process that uses it.
    #[must_use]
    pub fn in_process(self) -> Self {
        Self { is_in_process: true, ..self }
    }

    /// Whether jobs can be saved in a transaction of the application's.
    #[cfg(feature = "recovery")]
    pub(crate) fn has_outbox(&self) -> bool {
        self.transactions.is_some()
    }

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
