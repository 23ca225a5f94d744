//! Runs the real engine through histories of faults. A seed decides everything in a history, and time is simulated.
//!
//! ```sh
//! scripts/simulate             # A million histories, on all cores
//! scripts/simulate 5000 70000  # 5,000 of them, from seed 70,000
//! scripts/simulate --seed 17   # Prints one
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | `scheduler` | Orders a history's events, and kills and pauses instances |
//! | `instance` | One process: a `Once` on a runtime of its own |
//! | `service`, `router` | The application in a process, behind the executor or an axum `Router` |
//! | `network`, `store` | Calls to the store and their faults; the keys that it holds |
//! | `callers`, `work`, `operator` | Who uses the engine |
//! | `jobs` | One history in ten has jobs instead, with checks of its own |
//! | `checks` | The guarantees, and the exceptions that the manual allows |
//!
//! `transaction`, `step_in_transaction` and `in_transaction` need a SQL driver, so they cannot run on a simulated store. The crash tests
//! cover them. Nor is there a socket here, or a store that loses what it has confirmed. An instance
//! pauses only where it waits, so never between the engine's last look at its clock and the start of a step.

mod callers;
mod checks;
mod format;
mod instance;
mod jobs;
mod network;
mod operator;
mod router;
mod scheduler;
mod service;
mod settings;
mod store;
mod tally;
mod work;
mod world;

use std::fmt;
use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use self::tally::Tally;

/// What happened under one seed. It prints as one line for each event.
#[derive(Debug, PartialEq)]
pub struct History {
    seed: u64,
    lines: Vec<String>,
    violation: Option<String>,
}

impl History {
    /// Runs the history of `seed`.
    pub fn of(seed: u64) -> Self {
        let world::Log { lines, violation, .. } = scheduler::run(seed, true);
        Self { seed, lines: lines.unwrap_or_default(), violation }
    }

    /// Whether it kept every guarantee.
    pub fn passed(&self) -> bool {
        self.violation.is_none()
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seed = self.seed;
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        match &self.violation {
            Some(violation) => write!(f, "seed {seed} failed: {violation}\nReplay it: scripts/simulate --seed {seed}"),
            None => write!(f, "seed {seed} passed"),
        }
    }
}

/// Runs a history for each seed, on all cores, and counts what happened.
///
/// # Errors
/// The history of the lowest seed that fails.
pub fn simulate(seeds: Range<u64>) -> Result<Tally, History> {
    let (next, first_failure) = (AtomicU64::new(seeds.start), AtomicU64::new(seeds.end));
    let run_some = || {
        let mut tally = Tally::default();
        loop {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= first_failure.load(Relaxed) {
                return tally;
            }
            let log = scheduler::run(seed, false);
            tally.merge(&log.tally);
            if log.violation.is_some() {
                first_failure.fetch_min(seed, Relaxed);
            }
        }
    };
    let mut tally = Tally::default();
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(run_some)).collect();
        threads.into_iter().for_each(|thread| tally.merge(&thread.join().expect("the simulation itself panicked")));
    });
    match first_failure.into_inner() {
        seed if seed < seeds.end => Err(History::of(seed)),
        _ => Ok(tally),
    }
}
