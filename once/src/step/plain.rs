//! The steps whose effect is outside the store.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::StepCall;
use super::error::StepError;
use super::handle::Step;
use crate::engine::run::StepKind;
#[cfg(doc)]
use crate::error::Error;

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
    E: StepError,
{
    run(name.to_string(), StepKind::Plain, work)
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
    E: StepError,
{
    run(name.to_string(), StepKind::AtMostOnce, work)
}

async fn run<T: Serialize + DeserializeOwned, E: StepError, F: Future<Output = Result<T, E>>>(
    name: String,
    kind: StepKind,
    work: impl FnOnce(Step) -> F,
) -> Result<T, E> {
    let mut call = StepCall::new(&name, kind).map_err(E::from_refusal)?;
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
