//! Calls to a store in this process that never waits, and so needs no deadlines or retries.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;

use super::FinalWrite;
use crate::engine::{ClaimRequest, Engine};
use crate::observe::Incident;
use crate::store::{Claim, ClaimOutcome, Owner, StoreError};

pub(crate) fn claim(engine: &Engine, request: &ClaimRequest) -> Result<(Claim, ClaimOutcome), StoreError> {
    // A counter is unique within this process, and cheaper than a random token.
    static NEXT_OWNER: AtomicU64 = AtomicU64::new(0);
    let owner = Owner::from_bytes(u128::from(NEXT_OWNER.fetch_add(1, Ordering::Relaxed)).to_be_bytes());
    // The store dies with its owners, so a lease need not lapse, and is never renewed.
    let claim = Claim { lease: Duration::MAX, ..request.claim(owner) };
    Ok((claim, engine.monitor.timed_inline("claim", || ready(engine.store.claim_now(&claim)))?))
}

pub(crate) fn end(engine: &Engine, claim: &Claim, write: &FinalWrite) {
    let store = &engine.store;
    match write {
        FinalWrite::Complete(record) => {
            if !matches!(engine.monitor.timed_inline("complete", || ready(store.complete_now(claim, record))), Ok(true))
            {
                // The key was forgotten while its work ran. If it is still free, the result counts.
                engine.monitor.incident(Incident::LeaseLost, claim.id);
                if let Some(Ok(ClaimOutcome::Acquired)) = store.claim_now(&claim.without_takeover()) {
                    store.complete_now(claim, record);
                }
            }
            engine.report_memory();
        }
        FinalWrite::Release => drop(store.release(claim).now_or_never()),
        FinalWrite::Hold => drop(store.renew(&claim.lapsed()).now_or_never()),
    }
}

fn ready<T>(answer: Option<Result<T, StoreError>>) -> Result<T, StoreError> {
    answer.unwrap_or_else(|| {
        Err(StoreError::new("a wrapper that waits must not pass on a memory store's `capabilities`"))
    })
}
