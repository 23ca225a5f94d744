//! What is fixed for the length of a history.

use std::time::Duration;

use fastrand::Rng;
use once::OnInterrupt;

/// Simulated time, or a span of it.
pub(crate) type Millis = u64;

pub(crate) const LEASE: Millis = 600;
pub(crate) const DAY: Millis = 24 * 3_600_000;
pub(crate) const RESUME_WITHIN: Millis = DAY;
/// Longer than any history, so that an unfinished key never leaves the store by expiring.
pub(crate) const KEEP_UNFINISHED: Millis = 1000 * DAY;

pub(crate) fn duration(millis: Millis) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn millis(duration: Duration) -> Millis {
    duration.as_millis() as Millis
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) instances: usize,
    pub(crate) on_interrupt: OnInterrupt,
    pub(crate) has_batches: bool,
    pub(crate) store_timeout: Millis,
    pub(crate) ttl: Millis,
    pub(crate) auto_sweep: Millis,
    /// Whether the work has `recover`. Such a history has no gap of days, since every instance would search all through it.
    pub(crate) recovery: Option<Recovery>,
    pub(crate) odds: Odds,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Recovery {
    /// A closure is registered with its options, so every caller waits for as long.
    pub(crate) wait: Millis,
    pub(crate) max_attempts: u32,
}

/// In percent. Each history has its own mix, since some faults show only where others are rare.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Odds {
    /// For each call to the store.
    pub(crate) store_fault: u8,
    /// For each moment at which an instance has done something.
    pub(crate) death: u8,
    pub(crate) pause: u8,
    /// For each step, and each place where the work itself can fail.
    pub(crate) failure: u8,
}

impl Settings {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let on_interrupt = pick(rng, &[OnInterrupt::Retry, OnInterrupt::Retry, OnInterrupt::Hold]);
        let recovery = (on_interrupt == OnInterrupt::Retry && rng.u8(..3) == 0).then(|| Recovery {
            wait: pick(rng, &[0, 0, LEASE * 3 / 2]),
            max_attempts: pick(rng, &[u32::MAX, u32::MAX, 3]),
        });
        Self {
            instances: pick(rng, &[1, 2, 2, 2, 3]),
            on_interrupt,
            recovery,
            has_batches: rng.bool(),
            store_timeout: pick(rng, &[LEASE / 6, LEASE / 6, LEASE * 2 / 3, LEASE * 2]),
            ttl: pick(rng, &[DAY * 3 / 2, 500 * DAY, 500 * DAY, 500 * DAY]),
            auto_sweep: pick(rng, &[0, 0, 0, LEASE * 5]),
            odds: Odds {
                store_fault: pick(rng, &[0, 8, 20, 20, 40]),
                death: pick(rng, &[0, 0, 3, 8]),
                pause: pick(rng, &[0, 4, 12]),
                failure: pick(rng, &[0, 20, 45]),
            },
        }
    }
}
