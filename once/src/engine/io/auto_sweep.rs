//! Sweeps that follow use, so that a store's table does not grow for ever.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::runtime::Handle;

use super::monitor::Monitor;
use crate::store::ErasedStore;

/// Ends a sweep whose connection has died. What it has deleted stays deleted, and the next goes on from there.
const LONGEST_SWEEP: Duration = Duration::from_secs(300);

pub(super) struct AutoSweep {
    store: Arc<dyn ErasedStore>,
    monitor: Monitor,
    /// Zero is off.
    delay: Duration,
    is_scheduled: AtomicBool,
    /// Held during a sweep, so that one instance never runs two.
    turn: tokio::sync::Mutex<()>,
}

impl AutoSweep {
    pub(super) fn new(store: Arc<dyn ErasedStore>, monitor: Monitor, delay: Duration) -> Self {
        Self { store, monitor, delay, is_scheduled: false.into(), turn: Default::default() }
    }

    /// Schedules a sweep, unless one is scheduled. An idle instance has no timer, and makes no call.
    pub(super) fn schedule(self: &Arc<Self>, runtime: &Handle) {
        if self.delay.is_zero() || self.is_scheduled.load(Relaxed) || self.is_scheduled.swap(true, Relaxed) {
            return;
        }
        let delay = self.delay;
        let sweep = Arc::downgrade(self);
        runtime.spawn(async move {
            tokio::time::sleep(delay).await;
            let Some(sweep) = sweep.upgrade() else { return };
            let _turn = sweep.turn.lock().await;
            sweep.is_scheduled.store(false, Relaxed);
            // A failure has been logged and observed.
            let _ = tokio::time::timeout(LONGEST_SWEEP, sweep.monitor.timed("sweep", sweep.store.sweep())).await;
        });
    }
}
