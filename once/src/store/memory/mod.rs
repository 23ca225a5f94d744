//! The in-process store.

mod budget;
mod clock;
mod deadlines;
mod table;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

pub use self::clock::ManualClock;
use self::clock::{Clock, SystemClock};
use self::table::Table;
use super::{Capabilities, Finding, Listing, Page, Store, StoreError, Stored, Write, Written};
use crate::error::ConfigError;
use crate::format::{Fingerprint, RecordId};

/// Keeps records in this process, on [moka](https://docs.rs/moka). Clones share one store.
///
/// A live key is never dropped to make room: when the byte budget is spent, old keys still
/// replay and new ones are refused before they run. All records are lost when the process ends.
///
/// ```
/// use once::{Once, store::MemoryStore};
///
/// let store = MemoryStore::builder().max_bytes(512 << 20).build();
/// let once = Once::builder().store(store.clone()).build()?;
/// assert_eq!(store.used_bytes(), 0);
/// # Ok::<_, once::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct MemoryStore(Arc<Table>);

impl MemoryStore {
    pub(super) fn write_one(&self, write: &Write) -> Written {
        self.0.write(write)
    }

    pub(super) fn finished(&self, id: &RecordId) -> Option<(Fingerprint, Bytes)> {
        self.0.finished(id)
    }

    /// A store with a budget of 1 GiB.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts a store with other settings.
    pub fn builder() -> MemoryStoreBuilder {
        MemoryStoreBuilder { max_bytes: 1 << 30, evict_when_full: false, clock: Box::new(SystemClock(Instant::now())) }
    }

    /// The bytes counted against the budget, with expired records that are not yet swept.
    pub fn used_bytes(&self) -> u64 {
        self.0.used_bytes()
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("used_bytes", &self.used_bytes()).finish_non_exhaustive()
    }
}

impl Store for MemoryStore {
    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>, StoreError> {
        Ok(writes.iter().map(|write| self.0.write(write)).collect())
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        Ok(self.0.read(id))
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        Ok(self.0.sweep().await)
    }

    async fn unfinished(&self, listing: &Listing) -> Result<Page, StoreError> {
        Ok(Page::new(self.0.unfinished(listing.only_due), None))
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        let lost = Finding::new("persistence", "records are lost when this process ends; use a shared store");
        let evicts = || Finding::new("eviction", "`evict_when_full` drops live records; turn it off");
        Ok(std::iter::once(lost).chain(self.0.evict_when_full.then(evicts)).collect())
    }

    fn capabilities(&self) -> Capabilities {
        let table = self.0.clone();
        Capabilities {
            is_inline: true,
            config_error: (!table.fits_a_key()).then(|| ConfigError::new("max_bytes", "is too small to hold one key")),
            used_bytes: Some(Arc::new(move || table.used_bytes())),
            ..Capabilities::default().in_process()
        }
    }
}

/// The settings of a [`MemoryStore`].
#[must_use]
pub struct MemoryStoreBuilder {
    max_bytes: u64,
    evict_when_full: bool,
    clock: Box<dyn Clock>,
}

impl MemoryStoreBuilder {
    /// The byte budget; 1 GiB by default. A warning is logged at 80%.
    ///
    /// Work that is already running always gets its result stored, even past the budget.
    pub fn max_bytes(mut self, max_bytes: u64) -> Self {
        self.max_bytes = max_bytes;
        self
    }

    /// When full, drop the results nearest to expiry instead of refusing new keys.
    ///
    /// **A retry of a dropped key runs again.** Unfinished keys are not dropped: a held
    /// key counts 500 bytes until `keep_unfinished` passes, and a store that is full of them refuses new keys.
    pub fn evict_when_full(mut self, evict: bool) -> Self {
        self.evict_when_full = evict;
        self
    }

    /// Replaces the system's clock, for a test.
    pub fn clock(mut self, clock: ManualClock) -> Self {
        self.clock = Box::new(clock);
        self
    }

    /// Makes the store.
    pub fn build(self) -> MemoryStore {
        MemoryStore(Arc::new(Table::new(self.max_bytes, self.evict_when_full, self.clock)))
    }
}

impl fmt::Debug for MemoryStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStoreBuilder").field("max_bytes", &self.max_bytes).finish_non_exhaustive()
    }
}
