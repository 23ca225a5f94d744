//! Sweeps that follow use, so that a store's table does not grow for ever.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::Engine;

/// Ends a sweep whose connection has died. What it has deleted stays deleted, and the next goes on from there.
const LONGEST_SWEEP: Duration = Duration::from_secs(300);

pub(super) struct AutoSweep {
    /// Zero is off.
    delay: Duration,
    is_scheduled: AtomicBool,
    /// Held by a sweep, so that one instance never runs two.
    turn: tokio::sync::Mutex<()>,
}

impl AutoSweep {
    pub(super) fn after(delay: Duration) -> Self {
        Self { delay, is_scheduled: false.into(), turn: Default::default() }
    }
}

impl Engine {
    /// Schedules a sweep, unless one is. An idle instance has no timer, and makes no call.
    pub(super) fn sweep_soon(self: &Arc<Self>) {
        let AutoSweep { delay, is_scheduled, .. } = &self.auto_sweep;
        // The memory store frees old records as it writes new ones.
        let Some(dispatcher) = &self.dispatcher else { return };
        if delay.is_zero() || is_scheduled.load(Relaxed) || is_scheduled.swap(true, Relaxed) {
            return;
        }
        let (delay, engine) = (*delay, Arc::downgrade(self));
        let sweep = async move {
            tokio::time::sleep(delay).await;
            let Some(engine) = engine.upgrade() else { return };
            let _turn = engine.auto_sweep.turn.lock().await;
            engine.auto_sweep.is_scheduled.store(false, Relaxed);
            // A failure has been logged and observed.
            let _ = tokio::time::timeout(LONGEST_SWEEP, engine.sweep()).await;
        };
        dispatcher.runtime.spawn(sweep);
    }
}
