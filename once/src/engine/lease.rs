//! The ticket of work that runs under a lease.

use std::sync::Arc;

use super::backend::{FinalWrite, inline};
use super::{Admission, CallSettings, ClaimRequest, Engine, Ticket, WorkResult};
use crate::format::record;
use crate::observe::Incident;
use crate::store::{Claim, Owner};
use crate::{Error, OnInterrupt};

/// A claim on a key, or none for unguarded work. However it is dropped, the claim is ended.
// Boxed, because it moves from future to future.
pub struct Lease(Option<Box<ActiveClaim>>);

struct ActiveClaim {
    engine: Arc<Engine>,
    claim: Claim,
    progress: Progress,
}

enum Progress {
    Working,
    /// The work is done, and its record is not made yet.
    Done,
    Writing(FinalWrite),
}

impl Lease {
    pub(crate) const KEYLESS: Self = Self(None);

    /// Ends the attempt. If the store does not take the write now, it is retried in the background.
    pub(crate) async fn end(mut self, result: WorkResult) {
        let Some(active) = &mut self.0 else { return };
        // Noted first, so that dropping `self` makes the write if this future is cancelled or the store is inline.
        active.progress = Progress::Writing(match result {
            WorkResult::Succeeded(record) | WorkResult::Declined(record) => FinalWrite::Complete(record),
            WorkResult::Failed => FinalWrite::Release,
        });
        let ActiveClaim { engine, claim, progress } = &mut **active;
        if let (Some(remote), Progress::Writing(write)) = (&engine.remote, progress) {
            if Box::pin(remote.end(claim, write, engine.monitor.store_timeout)).await.is_ok() {
                engine.waiters.wake(&claim.id);
                self.0 = None;
            } else if matches!(write, FinalWrite::Complete(_)) {
                engine.monitor.incident(Incident::CompletionFailed, claim.id);
            }
        }
    }
}

impl Ticket for Lease {
    type Connection = ();

    async fn claim(engine: &Arc<Engine>, request: &ClaimRequest) -> Result<Admission<Self>, Error> {
        let admission = |claim, outcome| {
            let active = || Box::new(ActiveClaim { engine: engine.clone(), claim, progress: Progress::Working });
            Admission::of(outcome, engine, request.id, || Some(Self(Some(active()))))
        };
        let Some(remote) = &engine.remote else {
            let (claim, outcome) = inline::claim(engine, request)?;
            return admission(claim, outcome);
        };
        // Boxed, so that calls to an inline store have a small future.
        Box::pin(async move {
            let claim = request.claim(Owner::random());
            admission(claim, remote.claim(claim).await?)
        })
        .await
    }

    async fn keyless(_: &Arc<Engine>, _: &CallSettings) -> Result<Self, Error> {
        Ok(Self::KEYLESS)
    }

    fn has_key(&self) -> bool {
        self.0.is_some()
    }

    async fn lend_connection(&self) {}

    fn work_done(&mut self) {
        if let Some(active) = &mut self.0 {
            active.progress = Progress::Done;
        }
    }

    async fn settle(self, result: WorkResult) -> Result<(), Error> {
        self.end(result).await;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(active) = self.0.take() else { return };
        let ActiveClaim { engine, claim, progress } = *active;
        let write = match progress {
            Progress::Writing(write) => write,
            Progress::Done => FinalWrite::Complete(record::not_replayable()),
            Progress::Working => {
                engine.monitor.incident(Incident::Interrupted, claim.id);
                match claim.on_interrupt {
                    OnInterrupt::Retry => FinalWrite::Release,
                    OnInterrupt::Hold => FinalWrite::Hold,
                }
            }
        };
        match engine.remote.clone() {
            Some(remote) => remote.end_in_background(claim, write, move || engine.waiters.wake(&claim.id)),
            None => {
                inline::end(&engine, &claim, &write);
                engine.waiters.wake(&claim.id);
            }
        }
    }
}
