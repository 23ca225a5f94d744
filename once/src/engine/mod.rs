//! Claim, run, renew, and record or release: written once, for every front end and store.

mod backend;
mod lease;
mod monitor;
mod settings;
mod ticket;
mod waiters;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::TaskTracker;

pub(crate) use self::backend::erased::ErasedStore;
use self::backend::remote::Remote;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
pub(crate) use self::backend::remote::background_runtime;
pub use self::lease::Lease;
pub(crate) use self::monitor::{Monitor, OutcomeCounter};
pub(crate) use self::settings::{CallSettings, check_duration};
pub use self::settings::{Isolation, Options, checked};
pub(crate) use self::ticket::{Admission, ClaimRequest, Ticket, WorkResult};
use self::waiters::Waiters;
use crate::observe::{Event, Outcome};
use crate::store::{MemoryStore, StoreError};
use crate::{ConfigError, Error};

const FIRST_POLL: Duration = Duration::from_millis(10);
const SLOWEST_POLL: Duration = Duration::from_millis(250);

/// The builder's settings that concern the engine.
pub(crate) struct Config {
    pub(crate) store: Option<Arc<dyn ErasedStore>>,
    pub(crate) call_settings: CallSettings,
    pub(crate) monitor: Monitor,
    pub(crate) fail_open: bool,
    pub(crate) max_waiters: usize,
    pub(crate) max_key_len: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            store: None,
            call_settings: CallSettings::default(),
            monitor: Monitor::default(),
            fail_open: false,
            max_waiters: 10_000,
            max_key_len: 255,
        }
    }
}

enum Backend {
    /// Called inline. Its owners live in this process, so they need no renewals or deadlines.
    Memory(MemoryStore),
    Remote(Arc<Remote>),
}

/// The state behind a `Once`.
pub struct Engine {
    pub(crate) store: Arc<dyn ErasedStore>,
    pub(crate) call_settings: CallSettings,
    pub(crate) monitor: Monitor,
    pub(crate) max_key_len: usize,
    /// Work and writes that `drain` waits for.
    pub(crate) tasks: TaskTracker,
    pub(crate) waiters: Waiters,
    backend: Backend,
    fail_open: bool,
}

impl Engine {
    pub(crate) fn new(config: Config) -> Result<Self, ConfigError> {
        config.call_settings.check()?;
        check_duration("store_timeout", config.monitor.store_timeout)?;
        if config.max_key_len == 0 {
            return Err(ConfigError::new("max_key_len", "must be at least 1"));
        }
        let store = config.store.unwrap_or_else(|| Arc::new(MemoryStore::new()));
        // A closed tracker still takes tasks; closing it lets `wait` return when it is empty.
        let tasks = TaskTracker::new();
        tasks.close();
        let backend = match (&*store as &dyn Any).downcast_ref::<MemoryStore>() {
            Some(memory) if memory.0.fits_a_key() => Backend::Memory(memory.clone()),
            Some(_) => return Err(ConfigError::new("max_bytes", "is too small to hold one key")),
            None => Backend::Remote(Remote::new(store.clone(), config.monitor.clone(), tasks.clone())?),
        };
        Ok(Self {
            store,
            call_settings: config.call_settings,
            monitor: config.monitor,
            max_key_len: config.max_key_len,
            tasks,
            waiters: Waiters::new(config.max_waiters),
            backend,
            fail_open: config.fail_open,
        })
    }

    /// Decides whether the work runs, replays or is refused, waiting if the terms say so.
    pub(crate) async fn admit<K: Ticket>(
        self: &Arc<Self>,
        claim_request: &mut ClaimRequest,
    ) -> Result<Admission<K>, Error> {
        let first_try = if claim_request.older.is_none() {
            K::claim(self, claim_request).await
        } else {
            Box::pin(self.claim(claim_request)).await
        };
        match first_try {
            Err(Error::InProgress) if !claim_request.call_settings.wait.is_zero() => {
                Box::pin(self.wait(claim_request)).await
            }
            Err(Error::Store(error)) if self.fail_open => match K::fail_open() {
                Some(ticket) => {
                    tracing::warn!(id = %claim_request.id, "the idempotency store is unavailable; running unguarded");
                    Ok(Admission::Run(ticket, Outcome::FailedOpen))
                }
                None => Err(Error::Store(error)),
            },
            admission => admission,
        }
    }

    /// Claims the key, or finds the entry that this call made under an earlier id or fingerprint.
    async fn claim<K: Ticket>(self: &Arc<Self>, claim_request: &mut ClaimRequest) -> Result<Admission<K>, Error> {
        if let Some(id) = claim_request.older.as_mut().and_then(|older| older.id.take())
            && self.monitor.call("lookup", self.store.lookup(&id)).await?.is_some()
        {
            claim_request.id = id;
        }
        let older = claim_request.older.as_ref().map_or(&[][..], |older| &older.fingerprints);
        for &fingerprint in std::iter::once(&claim_request.fingerprint).chain(older) {
            match K::claim(self, &ClaimRequest { fingerprint, older: None, ..*claim_request }).await {
                Err(Error::Mismatch) => {}
                // The key is known to be in use, so `fail_open` must not run it.
                Err(Error::Store(_)) if self.fail_open && fingerprint != claim_request.fingerprint => {
                    return Err(Error::InProgress);
                }
                admission => return admission,
            }
        }
        Err(Error::Mismatch)
    }

    /// Claims again and again, for `call_settings.wait`, while the key is in progress.
    ///
    /// `fail_open` does not apply: this caller is known to be a duplicate.
    async fn wait<K: Ticket>(self: &Arc<Self>, claim_request: &mut ClaimRequest) -> Result<Admission<K>, Error> {
        let deadline = Instant::now() + claim_request.call_settings.wait;
        let register = self.waiters.register(claim_request.id);
        let mut pause = FIRST_POLL;
        loop {
            // Listening starts before the claim, so an ending in between is not missed.
            let ended = register.as_ref().map(|register| register.ended());
            match (self.claim(claim_request).await, ended) {
                (Err(Error::InProgress), Some(ended)) if Instant::now() < deadline => {
                    let _ = tokio::time::timeout_at(deadline.min(Instant::now() + pause), ended).await;
                    pause = SLOWEST_POLL.min(pause * 2);
                }
                (admission, _) => return admission,
            }
        }
    }

    pub(crate) async fn sweep(&self) -> Result<u64, StoreError> {
        // No deadline: a sweep takes as long as there is to sweep.
        let swept = self.monitor.timed("sweep", self.store.sweep()).await;
        self.report_memory();
        swept
    }

    fn report_memory(&self) {
        if let Backend::Memory(memory) = &self.backend {
            self.monitor.emit(|| Event::Memory { bytes: memory.used_bytes() });
        }
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("terms", &self.call_settings).finish_non_exhaustive()
    }
}
