//! Deadlines on store calls, and reports to the observer and the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::format::RecordId;
use crate::observe::{Action, Event, Incident, Observer, Outcome};
use crate::store::{StoreError, StoreResult};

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

    /// Makes a store call under `store_timeout`.
    pub(crate) async fn call<T>(&self, name: CallName, call: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
        self.timed(name, within(self.store_timeout, call)).await
    }

    pub(crate) async fn timed<T>(&self, name: CallName, call: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
        let started = self.start();
        let result = call.await;
        self.stop(name, started, result.as_ref().err());
        result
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

pub(crate) async fn within<T>(deadline: Duration, call: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
    tokio::time::timeout(deadline, call).await.map_err(StoreError::new)?
}
