//! Claiming a key under a lease, and undoing the claim if the caller never learns that it won.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::Engine;
use super::attempt::Attempt;
use super::dispatch::{Answer, Dispatcher, Unsent};
use super::key::{Claim, FinalWrite, StoredKey, Verdict};
use super::lease::Lease;
use super::settings::CallSettings;
use super::ticket::{Admission, Admitted, ClaimRequest, Start};
use crate::error::{Error, StoreError, StoreResult};
use crate::format::sealing::Place;
use crate::format::status::{NameTag, Phase};
use crate::observe::{Incident, Outcome};
use crate::store::{Found, Owner, Write};

/// A claim starts again if another writer changes its key in between. After this many writes, it is "in progress".
pub(super) const MAX_CLAIM_WRITES: usize = 5;

/// A key that may be taken over.
pub(crate) struct AbandonedKey {
    pub(crate) key: StoredKey,
    /// From before it was read, so that a slow reply cannot extend its `resume_within`.
    pub(crate) read_at: Instant,
}

impl Engine {
    fn first_claim(&self, request: &ClaimRequest) -> Claim {
        let claim = self.plain_claim(request);
        let Some(recovery) = &request.recovery else { return claim };
        let name = NameTag::of(&recovery.header.operation);
        let claim = claim.with_recovery(name, recovery.start != Start::Foreground, request.id.as_bytes()[31]);
        if recovery.start == Start::Queued { claim.queued() } else { claim }
    }

    fn plain_claim(&self, request: &ClaimRequest) -> Claim {
        if self.dispatcher.is_some() {
            let lease = request.settings.lease.max(self.capabilities.shortest_lease);
            return Claim::first(request.fingerprint, Owner::random(), &CallSettings { lease, ..request.settings });
        }
        // A counter is unique within this process, and cheaper than a random token.
        static NEXT_OWNER: AtomicU64 = AtomicU64::new(0);
        let owner = Owner::from_bytes(u128::from(NEXT_OWNER.fetch_add(1, Relaxed)).to_be_bytes());
        // The store dies with its owners, so a lease need not lapse, and is never renewed.
        Claim::first(request.fingerprint, owner, &CallSettings { lease: Duration::MAX, ..request.settings })
    }

    /// Decides what `claim` may do about the key that refused it, and frees the key if it has expired.
    pub(super) async fn judge(
        &self,
        request: &ClaimRequest,
        claim: &Claim,
        found: Found,
    ) -> Result<(Verdict, StoredKey), Error> {
        let (id, mut key, mut journal) = (request.id, self.key(found, None)?, Ok(None));
        if key.is_abandoned() {
            let Some(read) = self.read(id).await? else { return Ok((Verdict::Free, key)) };
            (key, journal) = (read.0, read.1.map(|journal| journal.input));
            self.park(id, &key).await;
        }
        let verdict = match request
            .against(*claim, &key.found)
            .judge(&key, key.is_abandoned() && self.renewals.runs_here(id))?
        {
            Verdict::Free => self.write(&Write::new(id, key.free())).await.map(|_| Verdict::Free)?,
            Verdict::Accepted => Verdict::Accepted,
            // Steps that cannot be read would run again.
            verdict => match journal? {
                Some(input) if verdict == Verdict::TakeOver && request.would_drop_part_of(&input) => {
                    tracing::warn!(%id, "a retry leaves its idempotency key for a build that reads all of the saved input");
                    return Err(Error::InProgress);
                }
                _ => verdict,
            },
        };
        Ok((verdict, key))
    }

    pub(super) fn replay<K>(&self, request: &ClaimRequest, record: Bytes) -> Admitted<K> {
        self.sealing.open(Place::Record(request.id), record).map(Admission::Replay)
    }

    pub(super) fn note_takeover(&self, request: &ClaimRequest, key: &StoredKey) {
        if key.status.phase != Phase::Suspended {
            self.monitor.incident(Incident::Takeover, request.id);
        }
    }

    /// With `due`, it only takes that key over, and only if it is unchanged.
    pub(crate) async fn claim_lease(
        self: &Arc<Self>,
        request: &mut ClaimRequest,
        due: Option<Box<AbandonedKey>>,
    ) -> Admitted<Lease> {
        let (is_recovery, mut left) = (due.is_some(), due);
        if is_recovery && self.renewals.runs_here(request.id) {
            return Err(Error::InProgress);
        }
        let input = self.input(request);
        for _ in 0..MAX_CLAIM_WRITES {
            // Each write has a new owner. If one came back to a key, a late copy of a takeover from it could apply again.
            let first = self.first_claim(request);
            let (mut claim, change, undo) = match &left {
                Some(left) => request.against(first, &left.key.found).take_over(&left.key),
                None if is_recovery => break,
                None => (first, first.insert(input.clone()), first.not_begun()),
            };
            let write = Write { id: request.id, change, may_have_journal: left.is_some() };
            let sent_at = self.dispatcher.as_ref().map(|_| Instant::now());
            let answer = match &self.dispatcher {
                Some(dispatcher) => {
                    // An undo needs no input, and may be kept for as long as the store is down.
                    let attempt = Attempt::new(self.clone(), request, claim, Bytes::new(), sent_at);
                    Box::pin(self.send_claim(dispatcher, write, attempt, undo.clone())).await.map_err(claim_failure)?
                }
                None => Some(self.write_inline(&write)?),
            };
            match &answer {
                None => return Err(Error::InProgress),
                Some(Answer::Applied) => {}
                Some(Answer::Refused(None)) => {
                    left = None;
                    continue;
                }
                Some(Answer::Refused(Some(found))) => {
                    // The key is known to be in use, so its work must not run unguarded.
                    request.settings.fail_open = false;
                    if let Some(record) = request.against(claim, found).replay(found) {
                        return self.replay(request, record?);
                    }
                    match Box::pin(self.judge(request, &claim, found.clone())).await? {
                        (Verdict::Replay(record), _) => return self.replay(request, record),
                        (Verdict::Accepted, _) => return Ok(Admission::Accepted(Outcome::InProgress)),
                        (Verdict::Own, key) => claim.status = key.status,
                        (verdict, key) => {
                            let takes_over = verdict == Verdict::TakeOver && !is_recovery;
                            let read_at = sent_at.unwrap_or_else(Instant::now);
                            left = takes_over.then(|| Box::new(AbandonedKey { key, read_at }));
                            continue;
                        }
                    }
                }
            }
            if claim.status.is_queued() {
                return Ok(Admission::Accepted(Outcome::Acquired));
            }
            let mut attempt = Attempt::new(self.clone(), request, claim, input, sent_at);
            if let Some(AbandonedKey { key, read_at }) = left.as_deref().filter(|left| !left.key.status.is_queued()) {
                attempt.resumes_until = read_at.checked_add(key.resumable_for());
                attempt.resumes = key.is_kept().into();
            }
            let lease = Lease::begin(Arc::new(attempt), undo).await?;
            left.inspect(|left| self.note_takeover(request, &left.key));
            return Ok(Admission::Run(lease, Outcome::Acquired));
        }
        Err(Error::InProgress)
    }

    /// If this is cancelled while the write waits for its turn, it is never sent. `None` if the store stayed busy.
    async fn send_claim(
        &self,
        dispatcher: &Arc<Dispatcher>,
        write: Write,
        attempt: Attempt,
        undo: FinalWrite,
    ) -> StoreResult<Option<Answer>> {
        let (name, unsent, sender) = (write.name(), Unsent::default(), dispatcher.clone());
        // A resend can find the row locked by its own first copy. Giving up at once would leave the key to nobody.
        let patience = self.monitor.store_timeout / 8;
        let mut guard =
            UndoOnDrop { undo: Some((attempt, undo, dispatcher.open_claim()?)), unsent: unsent.clone(), call: None };
        let call = async {
            let answer =
                guard.call.insert(Box::pin(async move { sender.send(&write, Some(unsent), patience).await })).await;
            guard.call = None;
            guard.undo.take_if(|_| answer.as_ref().map_or_else(|error| !error.may_have_applied(), Option::is_some));
            answer
        };
        self.monitor.call(name, call).await
    }
}

/// An input that the store can never hold is no reason to retry.
fn claim_failure(error: StoreError) -> Error {
    if error.is_too_large() { Error::InputTooLarge } else { error.into() }
}

/// Once a claim is sent, the store may apply it even if the call times out, fails, stays busy or is cancelled.
/// Dropping this then undoes it, so that a retry finds the key as it was.
struct UndoOnDrop {
    /// `None` once the answer is known.
    undo: Option<(Attempt, FinalWrite, OwnedSemaphorePermit)>,
    unsent: Unsent,
    /// The call, while it has no reply.
    call: Option<BoxFuture<'static, StoreResult<Option<Answer>>>>,
}

impl Drop for UndoOnDrop {
    fn drop(&mut self) {
        let Some((attempt, undo, permit)) = self.undo.take().filter(|_| !self.unsent.take()) else { return };
        // A call that is unwinding cannot be polled again.
        let call = self.call.take().filter(|_| !std::thread::panicking());
        attempt.engine.clone().spawn(async move {
            // Without waiting for the reply, the undo could reach the store first and do nothing.
            if let Some(call) = call {
                let _ = tokio::time::timeout(attempt.claim.lease, call).await;
            }
            Arc::new(attempt).end_with_retries(undo.into()).await;
            drop(permit);
        });
    }
}
