//! Saving a job.

use std::fmt;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::arguments::saving::Saving;
use super::item::LoadedWork;
use super::job::{Decoder, Job, decoder};
use super::slots::Slot;
use super::takeover;
use crate::engine::run::Origin;
use crate::engine::{Admission, ClaimRequest, Lease, Start, Ticket, WorkResult, detached_limit};
use crate::error::{Error, StoreError};
use crate::function::call::PreparedCall;
use crate::function::caller::{CallState, ReportOnDrop, begin_call};
use crate::function::codec::{Codec, ErrorPolicy};
use crate::instance::Once;
use crate::observe::Outcome;
use crate::store::outbox::JobTransaction;

/// A call of a function with `background`. Await it to save the job.
///
/// The same key and input give the same [`Job`] again, and no second run. So after [`Error::Store`], when the job may or may
/// not be saved, make the call again. Other input is [`Error::Mismatch`], and one over 1 MiB is [`Error::InputTooLarge`].
///
/// ```standalone_crate
/// #[once::idempotent(name = "receipt", key = order, background)]
/// async fn send_receipt(order: u64) -> Result<String, once::BoxError> {
///     Ok(format!("mail {order}"))
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), once::Error> {
/// # once::Once::current()?.recovery().allow_loss().start()?;
/// let job = send_receipt(7).await?;
/// assert_eq!(job.result().await?, "mail 7");
/// # Ok(()) }
/// ```
#[must_use = "the job is saved only when this is awaited"]
pub struct NewJob<T, E = Error> {
    call: Result<Box<PreparedCall>, Error>,
    decode: Decoder<T, E>,
}

impl Saving<'_> {
    /// The job of a call whose arguments have been saved.
    pub fn into_job<T, E>(
        self,
        call: Result<PreparedCall, Error>,
        codec: impl Codec<T> + Send + Sync + 'static,
        errors: impl ErrorPolicy<E> + Send + Sync + 'static,
    ) -> NewJob<T, E> {
        NewJob::new(self, call, decoder(codec, errors))
    }
}

impl<T, E> NewJob<T, E> {
    pub(super) fn new(saving: Saving<'_>, call: Result<PreparedCall, Error>, decode: Decoder<T, E>) -> Self {
        let attach = |mut call: PreparedCall| {
            let attached = saving.attach(&call.once, &mut call.request, false, Start::Queued);
            attached.inspect_err(|error| call.once.engine().monitor.count(error.outcome()))?;
            Ok(Box::new(call))
        };
        Self { call: call.and_then(attach), decode }
    }
}

impl<T: 'static, E: 'static> NewJob<T, E> {
    /// Saves the job in `transaction`, so that it runs if and only if that commits. It starts within two seconds of the commit.
    ///
    /// The transaction is your own, or the one of `transaction` or [`step_in_transaction`](crate::step_in_transaction).
    /// It must be in the store's database. If another open transaction has saved this key, the call waits for that to end.
    ///
    /// # Errors
    /// - [`Error::Mismatch`] and [`Error::InputTooLarge`] leave the transaction usable.
    /// - [`Error::Config`] if the store is not on this library and database, or lacks its function on PostgreSQL.
    /// - After [`Error::Store`], roll back: the job may or may not be in the transaction.
    pub fn in_transaction<'a>(
        self,
        mut transaction: impl JobTransaction + 'a,
    ) -> BoxFuture<'a, Result<Job<T, E>, Error>> {
        Box::pin(self.save_with(|once, request| async move {
            if !may_save_during_shutdown(&once)? && once.engine().shutdown.initialized() {
                return Err(StoreError::shutting_down().into());
            }
            once.engine().save_in(&mut transaction, &request).await
        }))
    }

    async fn save_with<F>(self, save: impl FnOnce(Once, ClaimRequest) -> F) -> Result<Job<T, E>, Error>
    where
        F: Future<Output = Result<Outcome, Error>>,
    {
        let PreparedCall { once, request } = *self.call?;
        let (id, fingerprints) = (request.id, request.accepted_fingerprints().into());
        let mut report = ReportOnDrop::new(id);
        let saved = save(once.clone(), request).await;
        report.state = match &saved {
            Ok(_) => CallState::Saved,
            Err(error) if error.may_still_succeed() => CallState::Unfinished,
            Err(_) => CallState::Finished,
        };
        once.engine().monitor.count(saved.as_ref().map_or_else(Error::outcome, |outcome| *outcome));
        saved.map(|_| Job { once, id, fingerprints, decode: self.decode })
    }
}

impl<T: 'static, E: 'static> IntoFuture for NewJob<T, E> {
    type Output = Result<Job<T, E>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.save_with(|once, request| async move { save(&once, request).await }))
    }
}

/// Makes the job's one write: as running if this instance has a free slot, and otherwise as queued.
async fn save(once: &Once, mut request: ClaimRequest) -> Result<Outcome, Error> {
    let engine = once.engine();
    let is_part_of_running_work = may_save_during_shutdown(once)?;
    let _drain_token = engine.tasks.token();
    request.origin = Origin { is_part_of_running_work, may_stop_at_shutdown: true, is_unattended: true };
    request.settings.wait = Duration::ZERO;
    let start = start_here(once, &mut request);
    match (engine.admit::<Lease>(&request).await.1, start) {
        (Ok(Admission::Run(lease, outcome)), Some((slot, work))) if recovers(&lease) => {
            let (attempt, limit) = takeover::attempt(once, request, lease, work);
            slot.spawn(&engine.tasks, detached_limit::enforce(limit, attempt));
            Ok(outcome)
        }
        // The key was left by a build whose function saved no input, so recovery could not finish it.
        (Ok(Admission::Run(lease, _)), _) => lease.settle(WorkResult::Rejected).await.and(Err(Error::OutcomeUnknown)),
        (Ok(Admission::Accepted(Outcome::Acquired)), _) => {
            request.recovery.inspect(|recovery| once.registry().note_queued(&recovery.header.operation, request.id));
            Ok(Outcome::Acquired)
        }
        (Ok(Admission::Accepted(outcome)), _) => Ok(outcome),
        (Ok(Admission::Replay(_)), _) => Ok(Outcome::Replayed),
        // It is the same job, whose `result` says what became of it.
        (Err(error @ (Error::OutcomeUnknown | Error::Cancelled)), _) => Ok(error.outcome()),
        (Err(error), _) => Err(error),
    }
}

/// Another instance can run it, so a request that is ending during a shutdown may still save its job.
fn may_save_during_shutdown(once: &Once) -> Result<bool, Error> {
    Ok(begin_call()?.is_part_of_running_work || once.engine().is_shared())
}

/// A slot and the job's work, if it can start at once. The request then claims the key as running.
fn start_here(once: &Once, request: &mut ClaimRequest) -> Option<(Slot, LoadedWork)> {
    let recovery = request.recovery.as_mut().filter(|_| !once.engine().shutdown.initialized())?;
    let name = &recovery.header.operation;
    let slot = once.registry().free_slot_for(name)?;
    let work = takeover::load(&*once.registry().loader(name)?, recovery.arguments.clone()).ok()?;
    recovery.start = Start::Background;
    Some((slot, work))
}

fn recovers(lease: &Lease) -> bool {
    lease.attempt().lock_run().claim().is_some_and(|claim| claim.status.recovers())
}

impl<T, E> fmt::Debug for NewJob<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NewJob").field(&self.call.as_ref().map(|call| call.request.id)).finish()
    }
}
