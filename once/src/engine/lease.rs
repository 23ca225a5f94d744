//! The ticket of work that runs under a lease.

use std::sync::Arc;
use std::time::Instant;

use super::attempt::Start;
use super::backend::{Ending, FinalWrite, Remote, inline};
use super::{Admission, Attempt, CallSettings, ClaimRequest, Engine, StepMode, Ticket, WorkResult};
use crate::format::record;
use crate::format::sealing::Place;
use crate::observe::Incident;
use crate::store::{Claim, ClaimOutcome, Owner};
use crate::{Error, OnInterrupt};

/// A claim on a key, or none for unguarded work. However it is dropped, the claim is ended.
pub struct Lease {
    attempt: Option<Arc<Attempt>>,
    /// Set while a remote store has not confirmed it.
    ending: Option<Box<Ending>>,
}

impl Lease {
    pub(crate) const KEYLESS: Self = Self { attempt: None, ending: None };

    fn admission(
        engine: &Arc<Engine>,
        request: &ClaimRequest,
        (claim, outcome): (Claim, ClaimOutcome),
        claimed_at: Option<Instant>,
    ) -> Result<Admission<Self>, Error> {
        let attempt = || Arc::new(Attempt::new(engine.clone(), claim, request.name.clone(), &outcome, claimed_at));
        let lease = outcome.is_won().then(|| Self { attempt: Some(attempt()), ending: None });
        Admission::of(outcome, engine, request.id, || lease)
    }

    /// Reads what earlier attempts did, before the work begins.
    async fn with_history(mut self) -> Result<Self, Error> {
        let Some(attempt) = &self.attempt else { return Ok(self) };
        // A caller that leaves now has interrupted nothing.
        self.ending = Some(Box::new(attempt.after_failure()));
        let loaded = attempt.journal().await.map(drop);
        self.ending = None;
        match loaded {
            // If the store keeps no journals, only a step is refused.
            Ok(()) | Err(Error::Config(_)) => Ok(self),
            Err(error) => {
                self.end(WorkResult::Failed).await;
                Err(error)
            }
        }
    }

    /// Ends the attempt. If the store does not take the write now, it is retried in the background.
    ///
    /// Returns whether the work's result may be delivered.
    pub(crate) async fn end(mut self, result: WorkResult) -> bool {
        let Some(attempt) = &self.attempt else { return true };
        attempt.note_over();
        let (engine, claim) = (&attempt.engine, attempt.final_claim());
        let ending = match result {
            WorkResult::Succeeded(record) | WorkResult::Declined(record) => {
                attempt.report_divergence();
                FinalWrite::Complete(engine.sealing.seal(Place::Record(claim.id), record)).into()
            }
            WorkResult::Failed => attempt.after_failure(),
        };
        let may_deliver = match &engine.remote {
            None => inline::end(engine, &claim, &ending) || Box::pin(may_deliver_after_loss(attempt)).await,
            Some(remote) => {
                // Noted first, so that dropping `self` makes the write if this future is cancelled.
                let ending = self.ending.insert(Box::new(ending));
                let Some(may_deliver) = Box::pin(end_remotely(remote, attempt, ending)).await else {
                    return !attempt.is_lost();
                };
                may_deliver
            }
        };
        engine.waiters.wake(&attempt.claim.id);
        self.attempt = None;
        may_deliver
    }
}

/// Makes one try. If the store takes it, returns whether the work's result may be delivered.
async fn end_remotely(remote: &Arc<Remote>, attempt: &Arc<Attempt>, ending: &mut Ending) -> Option<bool> {
    let (monitor, claim) = (&attempt.engine.monitor, attempt.final_claim());
    let Ok(is_stored) = remote.end(&claim, ending, monitor.store_timeout).await else {
        if matches!(ending.write, FinalWrite::Complete(_)) {
            monitor.incident(Incident::CompletionFailed, claim.id);
        }
        return None;
    };
    Some(is_stored || may_deliver_after_loss(attempt).await)
}

/// Once its key is another's, work with steps has no result of its own. Nor has work whose key an
/// operator has settled: its caller must get the same answer as every retry.
async fn may_deliver_after_loss(attempt: &Arc<Attempt>) -> bool {
    let Attempt { engine, claim, .. } = &**attempt;
    !attempt.has_steps()
        && !attempt.is_lost()
        && engine.lookup(&claim.id).await.is_ok_and(|entry| entry.is_none_or(|entry| !entry.is_resolved))
}

impl Ticket for Lease {
    type Connection = ();

    async fn claim(engine: &Arc<Engine>, request: &mut ClaimRequest) -> Result<Admission<Self>, Error> {
        let admission = match &engine.remote {
            None => Self::admission(engine, request, inline::claim(engine, request)?, None)?,
            // Boxed, so that calls to an inline store have a small future.
            Some(remote) => {
                Box::pin(async {
                    let (claim, sent) = (request.claim(Owner::random()), Instant::now());
                    Self::admission(engine, request, (claim, remote.claim(claim).await?), Some(sent))
                })
                .await?
            }
        };
        match admission {
            Admission::Run(lease, outcome) if !lease.is_first_attempt() => {
                // The key has been used, so its work must not run unguarded.
                request.settings.fail_open = false;
                Ok(Admission::Run(Box::pin(lease.with_history()).await?, outcome))
            }
            admission if request.settings.on_interrupt == OnInterrupt::Retry => Ok(admission),
            admission => Box::pin(note_held_work(admission)).await,
        }
    }

    async fn keyless(_: &Arc<Engine>, _: &CallSettings) -> Result<Self, Error> {
        Ok(Self::KEYLESS)
    }

    fn has_key(&self) -> bool {
        self.attempt.is_some()
    }

    fn is_first_attempt(&self) -> bool {
        self.attempt.as_ref().is_none_or(|attempt| attempt.start == Start::New)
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

/// Under `"hold"` an operator may have to settle the key, so its journal says what the work is.
async fn note_held_work(mut admission: Admission<Lease>) -> Result<Admission<Lease>, Error> {
    if let Admission::Run(Lease { attempt: Some(attempt), ending }, _) = &mut admission {
        // The work has not begun, so a caller that leaves now must not leave the key held.
        *ending = Some(Box::new(FinalWrite::Release.into()));
        attempt.writer().note_attempt().await;
        *ending = None;
    }
    Ok(admission)
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(attempt) = self.attempt.take() else { return };
        let (engine, claim) = (attempt.engine.clone(), attempt.final_claim());
        let ending = match self.ending.take() {
            Some(ending) => *ending,
            // The work is done, but its record was never made.
            None if attempt.is_over() => FinalWrite::Complete(record::not_replayable()).into(),
            None => {
                engine.monitor.incident(Incident::Interrupted, claim.id);
                attempt.after_interruption()
            }
        };
        attempt.note_over();
        match engine.remote.clone() {
            Some(remote) => remote.end_in_background(claim, ending, move || engine.waiters.wake(&claim.id)),
            None => {
                inline::end(&engine, &claim, &ending);
                engine.waiters.wake(&claim.id);
            }
        }
    }
}
