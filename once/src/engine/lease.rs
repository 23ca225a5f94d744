//! The ticket of work that runs under a lease.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::{Admission, Backend, CallSettings, ClaimRequest, Engine, Ticket, WorkResult};
use crate::format::record;
use crate::observe::Incident;
use crate::store::{Claim, ClaimOutcome, MemoryStore, Owner};
use crate::{Error, OnInterrupt};

/// The last write that a claim needs.
#[derive(Debug)]
pub(crate) enum FinalWrite {
    Complete(Vec<u8>),
    Release,
    /// Let the lease lapse now, so that retries learn at once that the outcome is unknown.
    Hold,
}

#[derive(Debug)]
enum Progress {
    Working,
    /// The work is done, and its record is not made yet.
    Done,
    FinalWrite(FinalWrite),
}

#[derive(Debug)]
struct ActiveClaim {
    engine: Arc<Engine>,
    claim: Claim,
    progress: Progress,
}

/// A claim on a key, or none for unguarded work. However it is dropped, the claim is ended.
// Boxed, because it moves from future to future.
#[derive(Debug)]
pub struct Lease(Option<Box<ActiveClaim>>);

impl Lease {
    pub(crate) const KEYLESS: Self = Self(None);

    #[cfg(feature = "axum")]
    pub(crate) fn holds_a_key(&self) -> bool {
        self.0.is_some()
    }

    /// Ends the attempt. If the store does not take the write now, it is retried in the background.
    pub(crate) async fn end(mut self, work_result: WorkResult) {
        let Some(held) = &mut self.0 else { return };
        // Noted first, so that dropping `self` finishes the job if this future is cancelled.
        held.progress = Progress::FinalWrite(match work_result {
            WorkResult::Succeeded(record) | WorkResult::Declined(record) => FinalWrite::Complete(record),
            WorkResult::Failed => FinalWrite::Release,
        });
        if let (Backend::Remote(remote), Progress::FinalWrite(ending)) = (&held.engine.backend, &mut held.progress) {
            if Box::pin(remote.end(&held.claim, ending, held.engine.monitor.store_timeout)).await.is_ok() {
                held.engine.waiters.wake(&held.claim.id);
                self.0 = None;
            } else if matches!(ending, FinalWrite::Complete(_)) {
                held.engine.monitor.incident(Incident::CompletionFailed, held.claim.id);
            }
        }
    }
}

impl Ticket for Lease {
    type Connection = ();
    const ATOMIC: bool = false;

    async fn claim(engine: &Arc<Engine>, claim_request: &ClaimRequest) -> Result<Admission<Self>, Error> {
        let admission = |claim, outcome| {
            let held = || Box::new(ActiveClaim { engine: engine.clone(), claim, progress: Progress::Working });
            Admission::of(outcome, engine, claim_request.id, || Some(Self(Some(held()))))
        };
        match &engine.backend {
            Backend::Memory(memory) => {
                // This owner cannot die without dropping its `Lease`, so its lease need not lapse.
                let claim = Claim { lease: Duration::MAX, ..claim_request.claim(local_owner()) };
                admission(claim, engine.monitor.timed_inline("claim", || memory.0.claim(&claim))?)
            }
            // Boxed, so that a call to the memory store does not carry this state around.
            Backend::Remote(remote) => {
                Box::pin(async move {
                    let claim = claim_request.claim(Owner::random());
                    admission(claim, remote.claim(claim).await?)
                })
                .await
            }
        }
    }

    async fn keyless(_: &Arc<Engine>, _: &CallSettings) -> Result<Self, Error> {
        Ok(Self::KEYLESS)
    }

    fn fail_open() -> Option<Self> {
        Some(Self::KEYLESS)
    }

    async fn lend_connection(&self) {}

    fn work_done(&mut self) {
        if let Some(held) = &mut self.0 {
            held.progress = Progress::Done;
        }
    }

    fn into_lease(self) -> Result<Lease, Self> {
        Ok(self)
    }

    async fn settle(self, work_result: WorkResult) -> Result<(), Error> {
        self.end(work_result).await;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(held) = self.0.take() else { return };
        let ActiveClaim { engine, claim, progress } = *held;
        let ending = match progress {
            Progress::FinalWrite(ending) => ending,
            Progress::Done => FinalWrite::Complete(record::not_replayable()),
            Progress::Working => {
                engine.monitor.incident(Incident::Interrupted, claim.id);
                match claim.on_interrupt {
                    OnInterrupt::Retry => FinalWrite::Release,
                    OnInterrupt::Hold => FinalWrite::Hold,
                }
            }
        };
        match &engine.backend {
            Backend::Memory(memory) => end_in_memory(&engine, memory, claim, &ending),
            Backend::Remote(remote) => {
                let engine = engine.clone();
                remote.end_in_background(claim, ending, move || engine.waiters.wake(&claim.id));
            }
        }
    }
}

fn end_in_memory(engine: &Engine, MemoryStore(table): &MemoryStore, claim: Claim, ending: &FinalWrite) {
    match ending {
        FinalWrite::Complete(record) => {
            let completed = engine.monitor.timed_inline("complete", || Ok(table.complete(&claim, record)));
            if !matches!(completed, Ok(true)) {
                // The key was forgotten while its work ran. If it is still free, the result counts.
                engine.monitor.incident(Incident::LeaseLost, claim.id);
                if matches!(table.claim(&claim.without_takeover()), Ok(ClaimOutcome::Acquired)) {
                    table.complete(&claim, record);
                }
            }
            engine.report_memory();
        }
        FinalWrite::Release => table.release(&claim),
        FinalWrite::Hold => {
            table.renew(&claim.lapsed());
        }
    }
    engine.waiters.wake(&claim.id);
}

/// A token that is unique in this process, and cheaper than a random one.
fn local_owner() -> Owner {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    Owner::from_bytes(u128::from(NEXT.fetch_add(1, Ordering::Relaxed)).to_be_bytes())
}
