//! The handle that a step's closure gets.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

tokio::task_local! {
    /// The step whose closure is running.
    pub(super) static RUNNING: Step;
}

/// What a step's closure is told about its step.
#[derive(Debug, Clone)]
pub struct Step(Arc<StepState>);

#[derive(Debug)]
struct StepState {
    key: String,
    allows_retry: AtomicBool,
    always_retries: AtomicBool,
}

impl Step {
    pub(super) fn new(key: String) -> Self {
        Self(Arc::new(StepState { key, allows_retry: false.into(), always_retries: false.into() }))
    }

    /// The step whose closure is running in this task. The closure of a [`step_in_transaction`](crate::step_in_transaction) has no other way to it.
    pub fn current() -> Option<Self> {
        RUNNING.try_get().ok()
    }

    /// The idempotency key to send with this step's call, shaped as a UUID.
    ///
    /// It comes from the work's id and input and from the step's name, so it is the same on every
    /// attempt, even if the store has lost the record. In a request without a key it is new each time.
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// Says that the error which this [`step_at_most_once`](crate::step_at_most_once) is about to return had no effect, so the
    /// step may run again. Other steps always may.
    pub fn allow_retry(&self) {
        self.0.allows_retry.store(true, Ordering::Relaxed);
    }

    /// Says that a retry of the work should run this step again after a failure, even if the work went on to
    /// other steps. Otherwise it would get [`Error::StepFailed`](crate::Error::StepFailed).
    ///
    /// Call it first thing in each step of a fan-out that collects its errors. **Do not call it if the work
    /// undoes anything when this step fails**: a retry could then succeed with that undone.
    pub fn always_retry(&self) {
        self.0.always_retries.store(true, Ordering::Relaxed);
    }

    pub(crate) fn always_retries(&self) -> bool {
        self.0.always_retries.load(Ordering::Relaxed)
    }

    pub(super) fn allows_retry(&self) -> bool {
        self.0.allows_retry.load(Ordering::Relaxed)
    }
}
