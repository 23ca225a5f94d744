//! How long work may go on without a caller, and without progress.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

tokio::task_local! {
    static TIMER: Timer;
}

struct Timer {
    limit: Duration,
    last_progress: Cell<Instant>,
    is_exceeded: Cell<bool>,
}

/// Runs `work`, and drops it if `limit` passes with no call of [`note_progress`].
pub(crate) async fn enforce(limit: Duration, work: impl Future) {
    let time_left = || time_left().unwrap_or_default();
    let limited = async move {
        // It is dropped inside the timer's scope, where its lease can see why.
        let mut work = pin!(work);
        while timeout(time_left(), &mut work).await.is_err() {
            if time_left().is_zero() {
                TIMER.with(|timer| timer.is_exceeded.set(true));
                tracing::warn!(?limit, "cancelled work that has no caller, and ended no step within `detached_limit`");
                return;
            }
        }
    };
    TIMER
        .scope(Timer { limit, last_progress: Cell::new(Instant::now()), is_exceeded: Cell::new(false) }, limited)
        .await;
}

/// How long this task's work may still go without progress, if it has a limit.
pub(crate) fn time_left() -> Option<Duration> {
    TIMER.try_with(|timer| timer.limit.saturating_sub(timer.last_progress.get().elapsed())).ok()
}

/// Starts the limit of this task's work again, if it has one.
pub(crate) fn note_progress() {
    let _ = TIMER.try_with(|timer| timer.last_progress.set(Instant::now()));
}

/// Whether this task's work is being dropped for its limit.
pub(crate) fn is_exceeded() -> bool {
    TIMER.try_with(|timer| timer.is_exceeded.get()).unwrap_or(false)
}
