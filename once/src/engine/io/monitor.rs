//! Deadlines on store calls, and reports to the observer and the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use crate::format::RecordId;
use crate::observe::{Action, Event, Incident, Observer, Outcome};
use crate::store::{StoreError, StoreResult, within};

/// The name of a store call, in logs and metrics.
type CallName = &'static str;

#[derive(Clone)]
pub(crate) struct Monitor {
    pub(crate) observer: Option<Arc<dyn Observer>>,
    pub(crate) store_timeout: Duration,
}

impl Default for Monitor {
    fn default() -> Self {
        Self { observer: None, store_timeout: Duration::from_secs(2) }
    }
}

impl Monitor {
    pub(crate) fn emit(&self, event: impl FnOnce() -> Event) {
        if let Some(observer) = &self.observer {
            observer.observe(&event());
        }
    }

    pub(crate) fn count(&self, outcome: Outcome) {
        tracing::debug!(outcome = outcome.as_str(), "idempotency outcome");
        self.emit(|| Event::Request { outcome });
    }

    pub(crate) fn incident(&self, kind: Incident, id: RecordId) {
        self.incident_at_step(kind, id, None);
    }

    pub(crate) fn incident_at_step(&self, kind: Incident, id: RecordId, step: Option<String>) {
        tracing::warn!(kind = kind.as_str(), %id, step, "idempotency incident");
        self.emit(|| Event::Incident { kind, id, step });
    }

    pub(crate) fn intervention(&self, action: Action, id: RecordId, step: Option<&str>) {
        tracing::warn!(action = action.as_str(), %id, step, "an operator changed an idempotency key");
        self.emit(|| Event::Intervention { action, id });
    }

    /// Makes a store call under `store_timeout`, which starts now.
    pub(crate) fn call<T>(
        &self,
        name: CallName,
        call: impl Future<Output = StoreResult<T>>,
    ) -> impl Future<Output = StoreResult<T>> {
        self.timed(name, within(self.store_timeout, call))
    }

    // These are no `async fn`s, each of which would double the size of the call's future.
    pub(crate) fn timed<T>(
        &self,
        name: CallName,
        call: impl Future<Output = StoreResult<T>>,
    ) -> impl Future<Output = StoreResult<T>> {
        let started = self.start();
        call.inspect(move |result| self.stop(name, started, result.as_ref().err()))
    }

    /// Reads the clock only if there is an observer.
    #[inline]
    pub(super) fn start(&self) -> Option<Instant> {
        self.observer.as_ref().map(|_| Instant::now())
    }

    #[inline]
    pub(super) fn stop(&self, name: CallName, started: Option<Instant>, failure: Option<&StoreError>) {
        if let Some(started) = started {
            self.emit(|| Event::StoreCall { operation: name, elapsed: started.elapsed(), failed: failure.is_some() });
        }
        if let Some(error) = failure {
            tracing::warn!(operation = name, error = error as &dyn std::error::Error, "idempotency store call failed");
        }
    }
}
