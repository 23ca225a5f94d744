//! Steps: parts of guarded work whose results are saved, so that a retry resumes after them.

mod call;
pub(crate) mod crash;
mod transaction;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::call::{Guarantee, StepCall};
pub use self::transaction::{TransactionWork, step_in_transaction};
use crate::error::Error;

/// What a step's closure is told about its step.
#[derive(Debug, Clone)]
pub struct Step(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    key: String,
    allows_retry: AtomicBool,
    always_retries: AtomicBool,
}

impl Step {
    fn new(key: String) -> Self {
        Self(Arc::new(Shared { key, allows_retry: false.into(), always_retries: false.into() }))
    }

    /// The step whose closure is running in this task. The closure of a [`step_in_transaction`] has no other way to it.
    pub fn current() -> Option<Self> {
        call::running_step()
    }

    /// The idempotency key to send with this step's call, shaped as a UUID.
    ///
    /// It comes from the work's id and input and from the step's name, so it is the same on every
    /// attempt, even if the store has lost the record. In a request without a key it is new each time.
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// Says that the error which this [`step_at_most_once`] is about to return had no effect, so the
    /// step may run again. Other steps always may.
    pub fn allow_retry(&self) {
        self.0.allows_retry.store(true, Ordering::Relaxed);
    }

    /// Says that a retry of the work should run this step again after a failure, even if the work went on to
    /// other steps. Otherwise it would get [`Error::StepFailed`].
    ///
    /// Call it first thing in each step of a fan-out that collects its errors. **Do not call it if the work
    /// undoes anything when this step fails**: a retry could then succeed with that undone.
    pub fn always_retry(&self) {
        self.0.always_retries.store(true, Ordering::Relaxed);
    }

    pub(crate) fn always_retries(&self) -> bool {
        self.0.always_retries.load(Ordering::Relaxed)
    }

    fn allows_retry(&self) -> bool {
        self.0.allows_retry.load(Ordering::Relaxed)
    }
}

/// Runs `work` until its result is saved. Later attempts at the same key get that result instead.
///
/// A crash between the effect and the save runs `work` again, so send [`Step::key`] to the service
/// that it calls. A step is known by its name, which must be unique within the work.
///
/// ```
/// #[once::idempotent(key = order)]
/// async fn checkout(order: u64) -> Result<String, once::Error> {
///     let charge = once::step("charge", async |step| charge_card(step.key()).await).await?;
///     Ok(format!("order {order} is paid by {charge}"))
/// }
/// # async fn charge_card(key: &str) -> Result<String, once::Error> { Ok(key.to_owned()) }
/// # #[tokio::main] async fn main() { checkout(1).await.unwrap(); }
/// ```
///
/// # Errors
/// The work's own error, or an [`Error`] converted into it:
///
/// - [`Error::StepFailed`] if it failed in an earlier attempt, and the work then went on to another step.
/// - [`Error::Store`] if the result cannot be saved now, and [`Error::InProgress`] if the key has passed to another attempt.
/// - [`Error::Codec`] if the value cannot be encoded, is over 1 MiB, or no longer decodes. It does not run again.
/// - [`Error::Config`] outside guarded work, under `transaction`, inside another step, for a name
///   that is used twice, and past 1,000 steps or 1 MiB of results.
pub fn step<T, E, F>(name: impl Display, work: impl FnOnce(Step) -> F) -> impl Future<Output = Result<T, E>>
where
    F: Future<Output = Result<T, E>>,
    T: Serialize + DeserializeOwned,
    E: From<Error>,
{
    run(name.to_string(), Guarantee::AtLeastOnce, work)
}

/// Like [`step`], for a service that takes no key: `work` is never begun twice.
///
/// ```
/// #[once::idempotent(key = order)]
/// async fn checkout(order: u64) -> Result<(), once::Error> {
///     if let Err(error) = once::step_at_most_once("mail", async |_| send_receipt(order).await).await {
///         eprintln!("the receipt may not have been sent: {error}");
///     }
///     Ok(())
/// }
/// # async fn send_receipt(_: u64) -> Result<(), once::Error> { Ok(()) }
/// # #[tokio::main] async fn main() { checkout(1).await.unwrap(); }
/// ```
///
/// # Errors
/// As for [`step`]. Once `work` has been interrupted, or has returned an error without calling
/// [`Step::allow_retry`], the step gives [`Error::OutcomeUnknown`] until an operator settles it.
pub fn step_at_most_once<T, E, F>(
    name: impl Display,
    work: impl FnOnce(Step) -> F,
) -> impl Future<Output = Result<T, E>>
where
    F: Future<Output = Result<T, E>>,
    T: Serialize + DeserializeOwned,
    E: From<Error>,
{
    run(name.to_string(), Guarantee::AtMostOnce, work)
}

async fn run<T: Serialize + DeserializeOwned, E: From<Error>, F: Future<Output = Result<T, E>>>(
    name: String,
    guarantee: Guarantee,
    work: impl FnOnce(Step) -> F,
) -> Result<T, E> {
    let mut call = StepCall::new(&name, guarantee)?;
    if let Some(replay) = Box::pin(call.start::<E>()).await? {
        return call.replay(replay);
    }
    match call.effect(work).await {
        Ok(value) => {
            let progress = call.encode(&value);
            let saved = Box::pin(call.save(progress.clone())).await;
            call.finish(saved, progress, value)
        }
        Err(error) => {
            Box::pin(call.fail()).await;
            Err(error)
        }
    }
}
