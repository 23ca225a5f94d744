//! The settings of a [`Once`] that hold for handlers and functions alike.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Instance, Once, current};
use crate::engine::{Engine, EngineConfig, OnInterrupt};
use crate::error::ConfigError;
use crate::format::Compare;
use crate::observe::Observer;
use crate::store::{Capabilities, ErasedStore, MemoryStore, Store};

/// Builds a [`Once`]. Its settings are the defaults, which an attribute can override for its item.
///
/// ```
/// use std::time::Duration;
///
/// let error = once::Once::builder().lease(Duration::ZERO).build().unwrap_err();
/// assert_eq!(error.setting(), "lease");
/// ```
#[derive(Default)]
#[must_use]
pub struct OnceBuilder {
    config: EngineConfig,
    store: Option<(Capabilities, Arc<dyn ErasedStore>)>,
    /// An invalid value that a setter was given, which `build` reports.
    pub(super) config_error: Option<ConfigError>,
    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(super) caller: crate::caller::CallerHeaders,
    #[cfg(feature = "axum")]
    pub(crate) http: crate::http::settings::HttpSettings,
}

impl OnceBuilder {
    /// Where records are kept; a new [`MemoryStore`] by default.
    pub fn store(mut self, store: impl Store) -> Self {
        self.store = Some((store.capabilities(), Arc::new(store)));
        self
    }

    /// How long a result replays, counted from completion; by default 24 hours, and 7 days with `key_from`.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.config.defaults.ttl = ttl;
        self.config.defaults.key_from_ttl = ttl;
        self
    }

    /// How long a dead owner blocks its key; 30 seconds by default. Live work renews its lease.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.config.defaults.lease = lease;
        self
    }

    /// How long a key is kept if its work has steps, `recover` or `"hold"`, and no result; 30 days by default, and never
    /// less than its [`ttl`](Self::ttl). It counts from the key's last attempt.
    pub fn keep_unfinished(mut self, keep: Duration) -> Self {
        self.config.defaults.keep_unfinished = keep;
        self
    }

    /// How long after its first attempt such a key may be resumed; 24 hours by default. It is then parked until an
    /// operator settles it or calls [`Once::retry`]. Keep it within the time for which your providers remember a key.
    pub fn resume_within(mut self, period: Duration) -> Self {
        self.config.defaults.resume_within = period;
        self
    }

    /// How many attempts a key may have before it is parked; no limit by default. The last one sees
    /// [`is_last`](crate::Attempt::is_last). An attempt counts only if the work itself failed or died, and not if a
    /// shutdown, an unfinished call, the store or an extractor stopped it.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.config.defaults.max_attempts = attempts;
        self
    }

    /// Renews leases and finishes writes on `runtime`, instead of on a thread of the library's own. With a paused
    /// clock, a test can then run leases in simulated time. Renewals stop while that runtime is blocked.
    #[cfg(feature = "testing")]
    pub fn runtime(mut self, runtime: tokio::runtime::Handle) -> Self {
        self.config.runtime = Some(runtime);
        self
    }

    /// How long a duplicate waits for the first result before it gets "in progress".
    /// Zero, the default, is off.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.config.defaults.wait = wait;
        self
    }

    /// How many duplicates may [`wait`](Self::wait) at a time; 10,000 by default.
    /// More get "in progress" at once.
    pub fn max_waiters(mut self, max_waiters: usize) -> Self {
        self.config.max_waiters = max_waiters;
        self
    }

    /// What becomes of a key whose work crashed, panicked or was cancelled; a retry runs by default.
    pub fn on_interrupt(mut self, on_interrupt: OnInterrupt) -> Self {
        self.config.defaults.on_interrupt = on_interrupt;
        self
    }

    /// How a retry is compared with the first call; byte for byte by default.
    pub fn compare(mut self, compare: Compare) -> Self {
        self.config.defaults.compare = compare;
        self
    }

    /// The longest key accepted, in bytes; 255 by default.
    pub fn max_key_len(mut self, max_key_len: usize) -> Self {
        self.config.max_key_len = max_key_len;
        self
    }

    /// The deadline of each store call; 2 seconds by default.
    pub fn store_timeout(mut self, timeout: Duration) -> Self {
        self.config.monitor.store_timeout = timeout;
        self
    }

    /// Run work unguarded while the store is down, slow or full, instead of refusing it.
    ///
    /// **Retries then run again.** Work with `transaction`, `recover` or `background` is always refused.
    pub fn fail_open(mut self, fail_open: bool) -> Self {
        self.config.defaults.fail_open = fail_open;
        self
    }

    /// How long a handler, a function with `detach` or a recovered attempt goes on without its caller; 10 minutes by
    /// default. It starts again whenever a step or a guarded call ends. The work is then cancelled, as an interruption,
    /// and with `recover` its next attempt gets twice as long.
    ///
    /// A streamed response that its client does not read for this long is recorded as not replayable.
    pub fn detached_limit(mut self, limit: Duration) -> Self {
        self.config.defaults.detached_limit = limit;
        self
    }

    /// How long after a call a shared store's expired records are deleted; 30 seconds by default.
    /// Calls in between share that sweep. Zero is off, for when something else calls [`Once::sweep`].
    pub fn auto_sweep(mut self, delay: Duration) -> Self {
        self.config.auto_sweep = delay;
        self
    }

    /// Seals records and journals before they reach the store.
    #[cfg(feature = "encryption")]
    pub fn encryption(mut self, keyring: crate::format::Keyring) -> Self {
        self.config.sealing.keyring = Some(keyring);
        self
    }

    /// Receives outcomes, store latency and incidents. A later call replaces an earlier one.
    pub fn observer(mut self, observer: impl Observer) -> Self {
        self.config.monitor.observer = Some(Arc::new(observer));
        self
    }

    /// Checks the settings and makes the [`Once`].
    ///
    /// # Errors
    /// If a setting cannot work. The error names it.
    pub fn build(self) -> Result<Once, ConfigError> {
        self.config_error.clone().map_or(Ok(()), Err)?;
        let Some((capabilities, store)) = self.store else { return self.store(MemoryStore::new()).build() };
        let once = Once(Arc::new(Instance {
            #[cfg(any(feature = "axum", feature = "tonic"))]
            caller: Arc::new(self.caller.normalized()),
            #[cfg(feature = "axum")]
            http: self.http.check().map(|()| self.http)?,
            #[cfg(feature = "recovery")]
            recovery: Default::default(),
            engine: Arc::new(Engine::new(self.config, store, capabilities)?),
        }));
        if once.engine().is_shared() {
            current::forbid_default();
        }
        Ok(once)
    }
}

impl fmt::Debug for OnceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnceBuilder").field("defaults", &self.config.defaults).finish_non_exhaustive()
    }
}
