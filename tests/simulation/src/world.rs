//! Everything outside the instances: the clock, chance, the store, and what is known to have happened.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use once::{Compare, RecordId};

use crate::checks::Ledger;
use crate::jobs::Jobs;
use crate::network::Network;
use crate::service::record_id;
use crate::settings::{DAY, Millis, Odds, Settings};
use crate::store::Table;
use crate::tally::{Event, Tally};
use crate::work::Work;

/// An instance from its start to its death. They are numbered in order of starting.
pub(crate) type Process = usize;
/// Keys and calls are numbered from 0 too.
pub(crate) type Key = usize;
pub(crate) type CallId = usize;

pub(crate) struct World {
    pub(crate) now: Millis,
    pub(crate) rng: Rng,
    pub(crate) settings: Settings,
    pub(crate) ids: Vec<RecordId>,
    pub(crate) works: Arc<[Work]>,
    pub(crate) processes: Vec<ProcessFacts>,
    /// Whether a fault of the store or of an instance has been injected yet.
    pub(crate) has_had_faults: bool,
    pub(crate) has_paused_for_days: bool,
    /// The process whose shutdown has just returned.
    pub(crate) has_shut_down: Option<Process>,
    pub(crate) table: Table,
    pub(crate) network: Network,
    pub(crate) ledger: Ledger,
    pub(crate) jobs: Jobs,
    pub(crate) log: Log,
    next_value: u32,
}

pub(crate) struct ProcessFacts {
    pub(crate) is_alive: bool,
    /// Whether it has been told to shut down.
    pub(crate) is_stopping: bool,
    /// Whether it is the first instance, or has replaced it.
    pub(crate) is_first: bool,
}

#[derive(Default)]
pub(crate) struct Log {
    /// `None` unless the history is to be printed.
    pub(crate) lines: Option<Vec<String>>,
    /// How many lines there would be.
    pub(crate) len: usize,
    pub(crate) tally: Tally,
    /// The first.
    pub(crate) violation: Option<String>,
}

/// Adds a line to the history. Its arguments are evaluated only if the history is to be printed.
macro_rules! note {
    ($world:expr, $($line:tt)+) => {{
        $world.log.len += 1;
        if $world.log.lines.is_some() {
            let line = format!($($line)+);
            $world.print(&line);
        }
    }};
}
pub(crate) use note;

impl World {
    pub(crate) fn new(rng: Rng, settings: Settings, works: Vec<Work>, is_printed: bool) -> Self {
        let ids: Vec<_> = works.iter().enumerate().map(|(key, work)| record_id(key, work)).collect();
        Self {
            now: 0,
            rng,
            settings,
            processes: Vec::new(),
            has_had_faults: false,
            has_paused_for_days: false,
            has_shut_down: None,
            table: Table::new(ids.len()),
            network: Network::default(),
            ledger: Ledger::new(ids.len()),
            jobs: Jobs::default(),
            ids,
            works: works.into(),
            log: Log { lines: is_printed.then(Vec::new), ..Log::default() },
            next_value: 0,
        }
    }

    pub(crate) fn key(&self, id: &RecordId) -> Key {
        self.find_key(id).expect("the engine uses only the callers' keys")
    }

    /// `None` for a job, and for the row that holds a key's latest failure.
    pub(crate) fn find_key(&self, id: &RecordId) -> Option<Key> {
        self.ids.iter().position(|known| known == id)
    }

    pub(crate) fn compare_of(&self, process: Process) -> Compare {
        let is_upgraded = self.settings.has_mixed_compare && self.processes[process].is_first;
        if is_upgraded { Compare::Content } else { Compare::Bytes }
    }

    pub(crate) fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    /// An answer or a step's value that no other equals, so that a second run cannot pass for a replay.
    pub(crate) fn new_value(&mut self) -> u32 {
        self.next_value += 1;
        self.next_value
    }

    pub(crate) fn stop_faults(&mut self) {
        note!(self, "faults stop");
        self.settings.odds = Odds::default();
    }

    pub(crate) fn count(&mut self, event: Event) {
        self.log.tally.add(event);
    }

    /// Fails the history, unless `holds`.
    pub(crate) fn require(&mut self, holds: bool, violation: fmt::Arguments<'_>) {
        if !holds && self.log.violation.is_none() {
            note!(self, "VIOLATION: {violation}");
            self.log.violation = Some(violation.to_string());
        }
    }

    pub(crate) fn print(&mut self, line: &str) {
        let (day, millis) = (self.now / DAY, self.now % DAY);
        if let Some(lines) = &mut self.log.lines {
            lines.push(format!("day {day} {:>5}.{:03}  {line}", millis / 1000, millis % 1000));
        }
    }
}

/// A history runs on one thread. The lock is there because the engine wants a store that is `Sync`.
#[derive(Clone)]
pub(crate) struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub(crate) fn new(world: World) -> Self {
        Self(Arc::new(Mutex::new(world)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        act(&mut self.lock())
    }
}
