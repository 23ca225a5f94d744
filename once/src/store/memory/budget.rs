//! The memory store's byte count.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// What an entry costs beside its record: moka's nodes, the id and the expiry queue.
/// The `soak` benchmark compares the count with resident memory.
pub(super) const ENTRY_OVERHEAD: u64 = 500;

pub(super) struct Budget {
    max: u64,
    used: AtomicU64,
    warned: AtomicBool,
}

impl Budget {
    pub(super) fn new(max: u64) -> Self {
        Self { max, used: AtomicU64::new(0), warned: AtomicBool::new(false) }
    }

    pub(super) fn max(&self) -> u64 {
        self.max
    }

    pub(super) fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub(super) fn has_room(&self) -> bool {
        self.used() + ENTRY_OVERHEAD <= self.max
    }

    pub(super) fn charge(&self, bytes: u64) {
        let used = self.used.fetch_add(bytes, Relaxed) + bytes;
        if used >= self.max / 10 * 8 && !self.warned.swap(true, Relaxed) {
            tracing::warn!(used, max_bytes = self.max, "the idempotency memory store is 80% full");
        }
    }

    pub(super) fn refund(&self, bytes: u64) {
        let used = self.used.fetch_sub(bytes, Relaxed) - bytes;
        // The gap keeps a store that hovers at 80% from warning on every request.
        if self.warned.load(Relaxed) && used < self.max / 10 * 7 {
            self.warned.store(false, Relaxed);
        }
    }
}
