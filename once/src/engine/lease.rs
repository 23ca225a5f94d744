//! The ticket of work that runs under a lease.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::attempt::Attempt;
use super::ending::Ending;
use super::key::{Cause, FinalWrite};
use super::settings::CallSettings;
use super::ticket::{Admitted, ClaimRequest, StepMode, Ticket, WorkResult};
use super::{Engine, detached_limit};
use crate::error::Error;
use crate::format::record;
use crate::observe::Incident;

/// A claim on a key, or none for unguarded work. However it is dropped, the claim is ended.
pub struct Lease {
    attempt: Option<Arc<Attempt>>,
    /// What a drop writes, if that is already decided.
    ending: Option<Box<Ending>>,
}

impl Lease {
    pub(crate) const KEYLESS: Self = Self { attempt: None, ending: None };

    /// Makes a claim that was won ready for its work. If that fails or is cancelled, it ends with `undo`.
    pub(super) async fn begin(attempt: Arc<Attempt>, undo: FinalWrite) -> Result<Self, Error> {
        attempt.engine.renewals.start(&attempt);
        let mut lease = Self { attempt: Some(attempt), ending: None };
        let Some(attempt) = &lease.attempt else { return Ok(lease) };
        // If the answer was slow, the lease may have lapsed and been taken over.
        let is_slow = || attempt.claimed_at.is_some_and(|at| at.elapsed() > attempt.claim.lease / 2);
        if attempt.number() > 1 || is_slow() {
            lease.ending = Some(Box::new(undo.into()));
            if attempt.number() > 1 {
                Box::pin(attempt.load_journal()).await?;
            }
            if is_slow() {
                let sent = Instant::now();
                if !attempt.write(attempt.claim.renew()).await?.is_applied() || sent.elapsed() >= attempt.claim.lease {
                    return Err(Error::InProgress);
                }
            }
            lease.ending = None;
        }
        Ok(lease)
    }

    /// Whether the store has the work's input, so that any instance can finish it.
    #[cfg(all(feature = "recovery", feature = "axum"))]
    pub(crate) fn recovers(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.claim.status.recovers())
    }

    /// How long this attempt may go on without a caller and without progress.
    #[cfg(feature = "recovery")]
    pub(crate) fn detached_limit(&self, settings: &CallSettings) -> std::time::Duration {
        let first = settings.detached_limit;
        self.attempt.as_ref().map_or(first, |attempt| attempt.claim.detached_limit(first))
    }

    /// Ends the attempt. If the store does not take the write now, it is retried in the background.
    ///
    /// Returns whether the work's result may be delivered.
    pub(crate) async fn end(mut self, result: WorkResult) -> bool {
        let Some(attempt) = &self.attempt else { return true };
        let (engine, timeout) = (&attempt.engine, attempt.engine.monitor.store_timeout);
        let result = match result {
            WorkResult::Succeeded(record) | WorkResult::Declined(record) => Ok(record),
            WorkResult::Failed => Err(Cause::Failure),
        };
        let (has_record, mut ending) = (result.is_ok(), attempt.ending(result));
        let is_premature = has_record && !matches!(ending.end, FinalWrite::Complete(_));
        let may_deliver = if engine.dispatcher.is_none() {
            pin!(attempt.end(&mut ending, timeout)).now_or_never().and_then(Result::ok).unwrap_or(true)
        } else {
            // Noted first, so that dropping `self` makes the write if this future is cancelled.
            let ending = self.ending.insert(Box::new(ending));
            let Ok(may_deliver) = Box::pin(attempt.end(ending, timeout)).await else {
                if matches!(ending.end, FinalWrite::Complete(_)) {
                    engine.monitor.incident(Incident::CompletionFailed, attempt.id);
                    return attempt.may_answer();
                }
                return !attempt.is_lost() && !is_premature;
            };
            may_deliver
        };
        self.attempt = None;
        may_deliver && !is_premature
    }
}

impl Ticket for Lease {
    type Connection = ();

    async fn claim(engine: &Arc<Engine>, request: &mut ClaimRequest) -> Admitted<Self> {
        // The claim's future is large. It stays out of the caller's, which an inline store's speed depends on.
        if engine.dispatcher.is_none() {
            return pin!(engine.claim_lease(request, None)).now_or_never().unwrap_or(Err(Error::InProgress));
        }
        Box::pin(engine.claim_lease(request, None)).await
    }

    async fn keyless(_: &Arc<Engine>, _: &CallSettings) -> Result<Self, Error> {
        Ok(Self::KEYLESS)
    }

    fn has_key(&self) -> bool {
        self.attempt.is_some()
    }

    fn step_mode(&self) -> StepMode {
        self.attempt.clone().map_or(StepMode::Unguarded, StepMode::Journaled)
    }

    async fn lend_connection(&self) {}

    fn work_done(&mut self) {
        self.attempt.iter().for_each(|attempt| attempt.note_over());
    }

    async fn settle(self, result: WorkResult) -> Result<(), Error> {
        self.end(result).await.then_some(()).ok_or(Error::InProgress)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(attempt) = self.attempt.take() else { return };
        let engine = attempt.engine.clone();
        let mut ending = match self.ending.take() {
            Some(ending) => *ending,
            // The work is done, but its record was never made.
            None if attempt.is_over() => attempt.ending(Ok(record::not_replayable())),
            None => {
                engine.monitor.incident(Incident::Interrupted, attempt.id);
                attempt.ending(Err(match (std::thread::panicking(), detached_limit::is_exceeded()) {
                    (true, _) => Cause::Panic,
                    (false, true) => Cause::Timeout,
                    (false, false) => Cause::Cancellation,
                }))
            }
        };
        attempt.note_over();
        if engine.dispatcher.is_some() {
            engine.spawn(attempt.end_with_retries(ending));
        } else {
            attempt.end(&mut ending, engine.monitor.store_timeout).now_or_never();
        }
    }
}
