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

pub(crate) fn draw_max_attempts(rng: &mut Rng) -> u32 {
    pick(rng, &[u32::MAX, u32::MAX, u32::MAX, u32::MAX, 3, 3, 2, 1])
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) instances: usize,
    pub(crate) on_interrupt: OnInterrupt,
    pub(crate) has_batches: bool,
    pub(crate) store_timeout: Millis,
    pub(crate) ttl: Millis,
    pub(crate) auto_sweep: Millis,
    pub(crate) front: Front,
    /// Whether the work makes guarded calls.
    pub(crate) is_nested: bool,
    /// Whether any work has `recover`.
    pub(crate) has_recovery: bool,
    /// For work whose options are fixed at start-up: a handler, or a closure with `recover`.
    pub(crate) wait: Millis,
    /// For the work that callers ask for. Each callee has its own.
    pub(crate) max_attempts: u32,
    /// Whether the first instance compares by content, and the others by bytes, as in a deploy that changes `compare`.
    pub(crate) has_mixed_compare: bool,
    pub(crate) fail_open: bool,
    pub(crate) has_jobs: bool,
    pub(crate) odds: Odds,
}

/// How callers reach the work. A callee is always behind the executor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Front {
    Executor,
    Handler,
    /// A handler with `background`.
    Background,
    Layer,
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
    /// For each timeout in the work: that it is short enough to fire.
    pub(crate) timeout: u8,
}

impl Settings {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let front = match rng.u8(..16) {
            0..3 => Front::Handler,
            3 => Front::Background,
            4 => Front::Layer,
            _ => Front::Executor,
        };
        let is_nested = rng.u8(..3) == 0;
        let has_recovery = front == Front::Background || rng.u8(..4) < if is_nested { 3 } else { 1 };
        let on_interrupt = if has_recovery || rng.bool() { OnInterrupt::Retry } else { OnInterrupt::Hold };
        Self {
            instances: pick(rng, &[1, 2, 2, 2, 3]),
            on_interrupt,
            front,
            is_nested,
            has_recovery,
            wait: pick(rng, &[0, 0, LEASE * 3 / 2]),
            max_attempts: draw_max_attempts(rng),
            has_mixed_compare: rng.u8(..5) == 0,
            fail_open: !is_nested && rng.u8(..8) == 0,
            has_jobs: false,
            has_batches: rng.bool(),
            store_timeout: pick(rng, &[LEASE / 6, LEASE / 6, LEASE * 2 / 3, LEASE * 2]),
            ttl: pick(rng, &[DAY * 3 / 2, 500 * DAY, 500 * DAY, 500 * DAY]),
            auto_sweep: pick(rng, &[0, 0, 0, LEASE * 5]),
            odds: Odds {
                store_fault: pick(rng, &[0, 8, 20, 20, 40]),
                death: pick(rng, &[0, 0, 3, 8]),
                pause: pick(rng, &[0, 4, 12]),
                failure: pick(rng, &[0, 20, 45]),
                timeout: 60,
            },
        }
    }

    /// The same store and faults, for a history of jobs.
    pub(crate) fn for_jobs(self) -> Self {
        Self {
            has_jobs: true,
            has_recovery: true,
            front: Front::Executor,
            on_interrupt: OnInterrupt::Retry,
            max_attempts: u32::MAX,
            has_mixed_compare: false,
            fail_open: false,
            ..self
        }
    }

    /// Whether days may pass. Recovery would search all through them, and a callee's record would expire before its
    /// caller's retry.
    pub(crate) fn spans_days(&self) -> bool {
        !self.has_recovery && !self.is_nested
    }
}
