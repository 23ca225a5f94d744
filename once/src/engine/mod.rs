//! Claim, run, renew, and record or release: written once, for every front end and store.

mod admit;
mod attempt;
mod backend;
mod journaling;
mod lease;
mod monitor;
mod path;
mod settings;
mod settle;
mod sweeps;
mod ticket;
mod transaction;
mod turns;
mod waiters;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio_util::task::TaskTracker;

pub(crate) use self::attempt::Attempt;
pub(crate) use self::backend::ErasedStore;
use self::backend::Remote;
pub(crate) use self::journaling::{JournalWriter, PlannedCall};
pub use self::lease::Lease;
pub(crate) use self::monitor::{Monitor, OutcomeCounter, within};
pub(crate) use self::path::{Exit, Plan};
pub(crate) use self::settings::{CallSettings, check_duration};
pub use self::settings::{Options, checked};
use self::sweeps::AutoSweep;
pub(crate) use self::ticket::{Admission, Admitted, ClaimRequest, StepMode, Ticket, WorkName, WorkResult};
pub(crate) use self::transaction::StepTransaction;
pub use self::transaction::Transaction;
use self::waiters::Waiters;
use crate::format::journal::Journal;
use crate::format::sealing::{Place, Sealing};
use crate::observe::Event;
use crate::store::{Capabilities, Entry, StoreError};
use crate::{ConfigError, Error, RecordId};

/// The builder's settings that concern the engine.
pub(crate) struct Config {
    pub(crate) defaults: CallSettings,
    pub(crate) monitor: Monitor,
    pub(crate) sealing: Sealing,
    pub(crate) max_waiters: usize,
    /// Zero is off.
    pub(crate) auto_sweep: Duration,
    pub(crate) max_key_len: usize,
    pub(crate) detached_limit: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            defaults: CallSettings::default(),
            monitor: Monitor::default(),
            sealing: Sealing::default(),
            max_waiters: 10_000,
            auto_sweep: Duration::from_secs(30),
            max_key_len: 255,
            detached_limit: Duration::from_secs(600),
        }
    }
}

/// The state behind a `Once`.
pub struct Engine {
    pub(crate) store: Arc<dyn ErasedStore>,
    pub(crate) defaults: CallSettings,
    pub(crate) monitor: Monitor,
    pub(crate) sealing: Sealing,
    pub(crate) max_key_len: usize,
    pub(crate) detached_limit: Duration,
    /// Work and writes that `drain` waits for.
    pub(crate) tasks: TaskTracker,
    pub(crate) waiters: Waiters,
    capabilities: Capabilities,
    auto_sweep: AutoSweep,
    /// Whether the store has been seen to keep journals.
    keeps_journals: AtomicBool,
    /// `None` for a store that is called inline.
    remote: Option<Arc<Remote>>,
}

impl Engine {
    pub(crate) fn new(config: Config, store: Arc<dyn ErasedStore>) -> Result<Self, ConfigError> {
        let (
            Config { defaults, monitor, sealing, max_waiters, auto_sweep, max_key_len, detached_limit },
            mut capabilities,
        ) = (config, store.capabilities());
        defaults.check()?;
        check_duration("store_timeout", monitor.store_timeout)?;
        check_duration("detached_limit", detached_limit)?;
        if !auto_sweep.is_zero() {
            check_duration("auto_sweep", auto_sweep)?;
        }
        if max_key_len == 0 {
            return Err(ConfigError::new("max_key_len", "must be at least 1"));
        }
        capabilities.config_error.take().map_or(Ok(()), Err)?;
        // A closed tracker still takes tasks; closing it lets `wait` return when it is empty.
        let tasks = TaskTracker::new();
        tasks.close();
        let remote = || Remote::new(store.clone(), &capabilities, monitor.clone(), tasks.clone()).map(Arc::new);
        let (remote, waiters) = ((!capabilities.is_inline).then(remote).transpose()?, Waiters::new(max_waiters));
        Ok(Self {
            sealing,
            store,
            defaults,
            monitor,
            max_key_len,
            detached_limit,
            tasks,
            waiters,
            // The memory store frees old records as it writes new ones.
            auto_sweep: AutoSweep::after(if capabilities.is_inline { Duration::ZERO } else { auto_sweep }),
            capabilities,
            keeps_journals: false.into(),
            remote,
        })
    }

    pub(crate) async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.monitor.call("lookup", self.store.lookup(id)).await
    }

    pub(crate) async fn sweep(&self) -> Result<u64, StoreError> {
        // No deadline: a sweep takes as long as there is to sweep.
        let swept = self.monitor.timed("sweep", self.store.sweep()).await;
        self.report_memory();
        swept
    }

    pub(crate) async fn read_journal(&self, id: &RecordId) -> Result<Journal, Error> {
        let entries = match &self.remote {
            Some(remote) => remote.journal(id).await?,
            None => self.monitor.timed("journal", self.store.journal(id)).await?,
        };
        let mut journal = Journal::default();
        for (number, entry) in entries {
            journal.read(number, self.sealing.open(Place::JournalEntry(*id, number), entry)?)?;
        }
        Ok(journal)
    }

    fn report_memory(&self) {
        if let Some(used_bytes) = &self.capabilities.used_bytes {
            self.monitor.emit(|| Event::Memory { bytes: used_bytes() });
        }
    }
}
