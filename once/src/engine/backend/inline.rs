//! Calls to a store in this process that never waits, and so needs no deadlines or retries.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;

use super::{Ending, FinalWrite};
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

/// Returns false for a record that was not stored, because the key is another's.
pub(crate) fn end(engine: &Engine, claim: &Claim, Ending { entries, write }: &Ending) -> bool {
    let store = &engine.store;
    for (number, entry) in entries {
        store.append(claim, *number, entry).now_or_never();
    }
    let has_journal = || ready(store.journal(&claim.id).now_or_never()).is_ok_and(|entries| !entries.is_empty());
    match write {
        FinalWrite::Complete(record) => return complete(engine, claim, record),
        FinalWrite::Suspend => drop(store.suspend(claim).now_or_never()),
        FinalWrite::ReleaseUnlessJournaled if has_journal() => drop(store.suspend(claim).now_or_never()),
        FinalWrite::Release | FinalWrite::ReleaseUnlessJournaled => drop(store.release(claim).now_or_never()),
        FinalWrite::Hold => drop(store.renew(&claim.lapsed()).now_or_never()),
    }
    true
}

fn complete(engine: &Engine, claim: &Claim, record: &[u8]) -> bool {
    let write = || ready(engine.store.complete_now(claim, record));
    let mut is_stored = matches!(engine.monitor.timed_inline("complete", write), Ok(true));
    if !is_stored {
        // The key was forgotten while its work ran. If it is still free, the result counts.
        engine.monitor.incident(Incident::LeaseLost, claim.id);
        is_stored = reclaim(engine, claim) && matches!(write(), Ok(true));
    }
    engine.report_memory();
    is_stored
}

pub(crate) fn reclaim(engine: &Engine, claim: &Claim) -> bool {
    matches!(engine.store.claim_now(&claim.without_takeover()), Some(Ok(ClaimOutcome::Acquired)))
}

fn ready<T>(answer: Option<Result<T, StoreError>>) -> Result<T, StoreError> {
    answer.unwrap_or_else(|| {
        Err(StoreError::new("a wrapper that waits must not pass on a memory store's `capabilities`"))
    })
}
