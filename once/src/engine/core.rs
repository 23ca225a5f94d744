//! What all of an instance's calls share.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio_util::task::TaskTracker;

use super::io::monitor::Monitor;
use super::io::transport::Transport;
use super::io::waiters::Waiters;
use super::settings::{CallSettings, check_duration};
use crate::error::{ConfigError, StoreError};
use crate::format::sealing::Sealing;
use crate::observe::Event;
use crate::store::{Capabilities, ErasedStore};

/// The builder's settings that concern the engine.
pub(crate) struct EngineConfig {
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

impl Default for EngineConfig {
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
pub(crate) struct Engine {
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
    pub(super) transport: Transport,
    pub(super) waiters: Waiters,
    pub(super) capabilities: Capabilities,
}

impl Engine {
    pub(crate) fn new(
        config: EngineConfig,
        store: Arc<dyn ErasedStore>,
        mut capabilities: Capabilities,
    ) -> Result<Self, ConfigError> {
        let EngineConfig { defaults, monitor, sealing, max_waiters, auto_sweep, max_key_len, runtime } = config;
        defaults.check()?;
        check_duration("store_timeout", monitor.store_timeout)?;
        if !auto_sweep.is_zero() {
            check_duration("auto_sweep", auto_sweep)?;
        }
        if max_key_len == 0 {
            return Err(ConfigError::new("max_key_len", "must be at least 1"));
        }
        capabilities.config_error.take().map_or(Ok(()), Err)?;
        let tasks = TaskTracker::new();
        Ok(Self {
            transport: Transport::new(store.clone(), &capabilities, monitor.clone(), &tasks, runtime, auto_sweep)?,
            store,
            defaults,
            monitor,
            sealing,
            max_key_len,
            tasks,
            recovery: TaskTracker::new(),
            shutdown: SetOnce::new(),
            waiters: Waiters::new(max_waiters),
            capabilities,
        })
    }

    /// Whether other processes see the store's keys.
    pub(crate) fn is_shared(&self) -> bool {
        !self.capabilities.is_in_process
    }

    pub(crate) async fn sweep(&self) -> Result<u64, StoreError> {
        // No deadline: a sweep takes as long as there is to sweep.
        let swept = self.monitor.timed("sweep", self.store.sweep()).await;
        self.report_memory();
        swept
    }

    pub(super) fn report_memory(&self) {
        if let Some(used_bytes) = &self.capabilities.used_bytes {
            self.monitor.emit(|| Event::Memory { bytes: used_bytes() });
        }
    }
}
