//! Claim, run, renew, and record or release: written once, for every front end and store.

mod admit;
mod attempt;
mod claiming;
pub(crate) mod detached_limit;
mod dispatch;
mod ending;
mod journaling;
pub(crate) mod key;
mod lease;
mod monitor;
mod operator;
mod parking;
mod path;
mod renewals;
mod settings;
mod stored_keys;
mod survey;
mod sweeps;
mod ticket;
mod transaction;
mod turns;
mod waiters;

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio_util::task::TaskTracker;

pub(crate) use self::attempt::Attempt;
#[cfg(feature = "recovery")]
pub(crate) use self::claiming::AbandonedKey;
use self::dispatch::Dispatcher;
pub(crate) use self::journaling::{JournalWriter, PlannedCall};
pub(crate) use self::key::Obstacle;
pub use self::lease::Lease;
pub(crate) use self::monitor::{Monitor, OutcomeCounter};
pub(crate) use self::path::{Exit, Plan};
use self::renewals::Renewals;
pub(crate) use self::settings::{CallSettings, check_duration};
pub use self::settings::{OnInterrupt, Options, checked};
use self::sweeps::AutoSweep;
pub(crate) use self::ticket::{Admission, Admitted, ClaimRequest, StepMode, Ticket, WorkName, WorkResult};
#[cfg(feature = "recovery")]
pub(crate) use self::ticket::{RecoveryRequest, Start};
pub(crate) use self::transaction::StepTransaction;
pub use self::transaction::Transaction;
use self::waiters::Waiters;
use crate::background;
use crate::error::{ConfigError, StoreError};
use crate::format::sealing::Sealing;
use crate::observe::Event;
use crate::store::{Capabilities, ErasedStore};

/// The builder's settings that concern the engine.
pub(crate) struct Config {
    pub(crate) defaults: CallSettings,
    pub(crate) monitor: Monitor,
    pub(crate) sealing: Sealing,
    pub(crate) max_waiters: usize,
    /// Zero is off.
    pub(crate) auto_sweep: Duration,
    pub(crate) max_key_len: usize,
    /// In place of the background runtime.
    pub(crate) runtime: Option<Handle>,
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
            runtime: None,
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
    /// Work and writes that `drain` waits for.
    pub(crate) tasks: TaskTracker,
    /// Recovery's own task, which ends after a shutdown has begun.
    pub(crate) recovery: TaskTracker,
    /// Set once the instance takes no new work.
    pub(crate) shutdown: SetOnce<()>,
    waiters: Waiters,
    renewals: Renewals,
    capabilities: Capabilities,
    auto_sweep: AutoSweep,
    /// `None` for a store that is called inline.
    dispatcher: Option<Arc<Dispatcher>>,
}

impl Engine {
    pub(crate) fn new(
        config: Config,
        store: Arc<dyn ErasedStore>,
        mut capabilities: Capabilities,
    ) -> Result<Self, ConfigError> {
        let Config { defaults, monitor, sealing, max_waiters, auto_sweep, max_key_len, runtime } = config;
        defaults.check()?;
        check_duration("store_timeout", monitor.store_timeout)?;
        if !auto_sweep.is_zero() {
            check_duration("auto_sweep", auto_sweep)?;
        }
        if max_key_len == 0 {
            return Err(ConfigError::new("max_key_len", "must be at least 1"));
        }
        capabilities.config_error.take().map_or(Ok(()), Err)?;
        // A closed tracker still takes tasks; closing it lets `wait` return when it is empty.
        let [tasks, recovery] = [(); 2].map(|()| TaskTracker::new());
        tasks.close();
        recovery.close();
        let mut dispatcher = None;
        if !capabilities.is_inline {
            let (runtime, timeout) = (runtime.map_or_else(background::runtime, Ok)?, monitor.store_timeout);
            dispatcher = Some(Arc::new(Dispatcher::new(store.clone(), &capabilities, timeout, runtime, tasks.clone())));
        }
        let (waiters, renewals, auto_sweep) =
            (Waiters::new(max_waiters), Renewals::default(), AutoSweep::after(auto_sweep));
        Ok(Self {
            store,
            defaults,
            monitor,
            sealing,
            max_key_len,
            tasks,
            recovery,
            shutdown: SetOnce::new(),
            waiters,
            renewals,
            capabilities,
            auto_sweep,
            dispatcher,
        })
    }

    /// The runtime of renewals, timers and writes that no caller waits for.
    pub(crate) fn runtime(&self) -> Result<Handle, ConfigError> {
        self.dispatcher.as_ref().map_or_else(background::runtime, |dispatcher| Ok(dispatcher.runtime.clone()))
    }

    /// Whether other processes see the store's keys.
    pub(crate) fn is_shared(&self) -> bool {
        !self.capabilities.is_in_process
    }

    /// Runs a write that no caller waits for, and that `drain` does.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        drop(self.runtime().map(|runtime| self.tasks.spawn_on(task, &runtime)));
    }

    pub(crate) async fn sweep(&self) -> Result<u64, StoreError> {
        // No deadline: a sweep takes as long as there is to sweep.
        let swept = self.monitor.timed("sweep", self.store.sweep()).await;
        self.report_memory();
        swept
    }

    fn report_memory(&self) {
        if let Some(used_bytes) = &self.capabilities.used_bytes {
            self.monitor.emit(|| Event::Memory { bytes: used_bytes() });
        }
    }
}
