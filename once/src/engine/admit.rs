//! Decides whether a call runs, replays, waits or is refused.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio::time::Instant;

use super::attempt::ActiveAttempt;
use super::core::Engine;
use super::io::waiters::{FIRST_POLL, SLOWEST_POLL};
use super::key::{StoredKey, Verdict};
use super::request::ClaimRequest;
use super::ticket::{AbandonedKey, Bid, BidResult, Ticket};
use crate::error::{Error, StoreError};
use crate::format::sealing::Place;
use crate::format::status::Phase;
use crate::format::{Fingerprint, MismatchDetails, RecordId};
use crate::observe::{Incident, Outcome};
use crate::store::{Found, Owner, Write};

/// A claim bids again if another writer changes its key in between. After this many bids, it is "in progress".
pub(super) const MAX_BIDS: usize = 5;

/// What a claim that was not refused leads to.
pub(crate) enum Admission<K> {
    /// Run the work, and count it as this outcome.
    Run(K, Outcome),
    /// Answer from this record.
    Replay(Bytes),
    /// The store has the input of this background work, which recovery will finish. Count the call as this outcome.
    Accepted(Outcome),
}

type Admitted<K> = Result<Admission<K>, Error>;

impl Engine {
    /// What [`admit`](Self::admit) would give for a finished key, if the store can find that without a claim being made.
    #[inline]
    pub(crate) fn replay_at_once(self: &Arc<Self>, request: &ClaimRequest) -> Option<Result<Bytes, Error>> {
        let (fingerprint, record) = request.older_id.is_none().then(|| self.transport.finished(&request.id))??;
        Some(Claimant::new(self, request, None).open_record(fingerprint, record))
    }

    /// Claims the key, and waits for it if the settings say so. The id is the one that the key was found under.
    pub(crate) async fn admit<K: Ticket>(self: &Arc<Self>, request: &ClaimRequest) -> (RecordId, Admitted<K>) {
        let mut claimant = Claimant::new(self, request, None);
        let admitted = if self.shutdown.initialized() && !request.origin.is_part_of_running_work {
            Box::pin(claimant.replay_only()).await
        } else {
            self.transport.sweep_soon();
            match self.transport.run(|| claimant.claim()).await {
                Err(Error::InProgress) if !request.settings.wait.is_zero() => Box::pin(claimant.wait()).await,
                Err(Error::Store(_)) if request.settings.fail_open && !claimant.has_seen_key => {
                    Box::pin(claimant.fail_open()).await
                }
                admitted => admitted,
            }
        };
        (claimant.bid.id, admitted)
    }

    /// Recovery's claim: it takes `due` over if that is unchanged, and never makes a new key.
    #[cfg(feature = "recovery")]
    pub(crate) async fn take_over<K: Ticket>(
        self: &Arc<Self>,
        request: &ClaimRequest,
        due: AbandonedKey,
    ) -> Admitted<K> {
        if self.transport.is_renewing(request.id) {
            return Err(Error::InProgress);
        }
        Claimant::new(self, request, Some(Box::new(due))).bid_for_key(1).await
    }
}

/// One call on its way to its key.
struct Claimant<'a> {
    bid: Bid<'a>,
    /// Whether the key is known to be in use, so that `fail_open` must not run its work.
    has_seen_key: bool,
    /// Worked out at the first mismatch.
    details: OnceLock<Box<MismatchDetails>>,
}

impl<'a> Claimant<'a> {
    #[inline]
    fn new(engine: &'a Arc<Engine>, request: &'a ClaimRequest, abandoned: Option<Box<AbandonedKey>>) -> Self {
        Self { bid: Bid { engine, request, id: request.id, abandoned }, has_seen_key: false, details: OnceLock::new() }
    }

    async fn claim<K: Ticket>(&mut self) -> Admitted<K> {
        if let Some(older_id) = self.bid.request.older_id.as_deref().filter(|_| !self.has_seen_key)
            && Box::pin(self.bid.engine.read(*older_id)).await?.is_some_and(|(key, _)| key.state().is_some())
        {
            self.bid.id = *older_id;
            self.has_seen_key = true;
        }
        self.bid.abandoned = None;
        self.bid_for_key(MAX_BIDS).await
    }

    /// The claim loop: bids, judges the key that was in the way, and bids again if the verdict allows it.
    async fn bid_for_key<K: Ticket>(&mut self, max_bids: usize) -> Admitted<K> {
        let Bid { engine, id, .. } = self.bid;
        for _ in 0..max_bids {
            let found = match K::bid(&self.bid).await? {
                BidResult::Won(ticket) => {
                    if self.bid.abandoned.as_ref().is_some_and(|it| it.key.status.phase != Phase::Suspended) {
                        engine.monitor.incident(Incident::Takeover, id);
                    }
                    return Ok(Admission::Run(ticket, Outcome::Acquired));
                }
                BidResult::Queued => return Ok(Admission::Accepted(Outcome::Acquired)),
                BidResult::Lost(found) => found,
            };
            self.bid.abandoned = None;
            let Some(found) = found else { continue };
            self.has_seen_key = true;
            // A replay need not decode the key's status.
            if let Some(record) = found.record {
                return self.replay(found.row.fingerprint, record);
            }
            let read_at = Instant::now();
            match Box::pin(self.judge(found)).await? {
                (Verdict::Replay(record), key) => return self.replay(key.found.row.fingerprint, record),
                (Verdict::Accepted, _) => return Ok(Admission::Accepted(Outcome::InProgress)),
                (Verdict::TakeOver, key) => self.bid.abandoned = Some(Box::new(AbandonedKey { key, read_at })),
                (Verdict::Free, _) => {}
            }
        }
        Err(Error::InProgress)
    }

    /// Decides what the call may do about an unfinished key. Frees the key if it has expired, and parks it if it is due for that.
    async fn judge(&self, found: Found) -> Result<(Verdict, StoredKey), Error> {
        let Bid { engine, request, id, .. } = self.bid;
        let mut key = engine.key(found, None)?;
        let mut saved_input = Ok(None);
        // A queued key has no journal, and a background call does not take it over.
        if key.is_abandoned() && !(key.status.is_queued() && request.is_background()) {
            let Some((read, journal)) = engine.read(id).await? else { return Ok((Verdict::Free, key)) };
            key = read;
            saved_input = journal.map(|journal| journal.input);
            engine.park(id, &key).await;
        }
        let claim = self.bid.first_claim(Owner::random(), request.settings.lease);
        let runs_here = key.is_abandoned() && engine.transport.is_renewing(id);
        let verdict = claim.judge(&key, self.accepts(key.found.row.fingerprint), runs_here);
        let verdict =
            verdict.map_err(|error| if matches!(error, Error::Mismatch) { self.mismatch() } else { error })?;
        match verdict {
            Verdict::Free => _ = engine.transport.write(&Write::new(id, key.free())).await?,
            // An unreadable journal is an error here, since its steps would run again.
            Verdict::TakeOver if saved_input?.is_some_and(|input| request.would_drop_part_of(&input)) => {
                tracing::warn!(%id, "a retry leaves its idempotency key for a build that reads all of the saved input");
                return Err(Error::InProgress);
            }
            _ => {}
        }
        Ok((verdict, key))
    }

    /// Whether a key with this fingerprint was made by the same call, under today's rules or earlier ones.
    #[inline]
    fn accepts(&self, fingerprint: Fingerprint) -> bool {
        fingerprint == self.bid.request.fingerprint || self.details().older.contains(&fingerprint)
    }

    fn details(&self) -> &MismatchDetails {
        self.details.get_or_init(|| Box::new(self.bid.request.after_mismatch.details()))
    }

    /// A header that changes between attempts is the usual cause, and only the log can say which ones count.
    fn mismatch(&self) -> Error {
        if let Some(headers) = &self.details().headers {
            let id = self.bid.id;
            tracing::warn!(%id, headers, "an idempotency key was reused with another request, or with other values of these headers");
        }
        Error::Mismatch
    }

    fn replay<K>(&self, fingerprint: Fingerprint, record: Bytes) -> Admitted<K> {
        self.open_record(fingerprint, record).map(Admission::Replay)
    }

    #[inline]
    fn open_record(&self, fingerprint: Fingerprint, record: Bytes) -> Result<Bytes, Error> {
        if !self.accepts(fingerprint) {
            return Err(self.mismatch());
        }
        self.bid.engine.sealing.open(Place::Record(self.bid.id), record)
    }

    /// What a call gets during a shutdown: its key's record, or an error to retry on another instance.
    async fn replay_only<K>(&mut self) -> Admitted<K> {
        let Bid { engine, request, .. } = self.bid;
        for id in request.older_id.as_deref().into_iter().chain([&request.id]) {
            let Some((key, _)) = engine.read(*id).await.map_err(|_| StoreError::shutting_down())? else { continue };
            let Some(record) = key.found.record else { break };
            self.bid.id = *id;
            return self.replay(key.found.row.fingerprint, record);
        }
        Err(StoreError::shutting_down().into())
    }

    /// Claims again and again while the key is in progress, for as long as `wait` allows.
    ///
    /// `fail_open` does not apply: this caller is known to be a duplicate.
    async fn wait<K: Ticket>(&mut self) -> Admitted<K> {
        let Bid { engine, request, id, .. } = self.bid;
        let deadline = Instant::now() + request.settings.wait;
        let waiter = engine.waiters.register(id);
        let mut pause = FIRST_POLL;
        loop {
            // Listen before claiming, so that work which ends in between still wakes this waiter.
            let ended = waiter.as_ref().map(|waiter| waiter.ended());
            match (self.claim().await, ended) {
                (Err(Error::InProgress), Some(ended)) if Instant::now() < deadline => {
                    let _ = tokio::time::timeout_at(deadline.min(Instant::now() + pause), ended).await;
                    pause = SLOWEST_POLL.min(pause * 2);
                }
                (admitted, _) => return admitted,
            }
        }
    }

    async fn fail_open<K: Ticket>(&self) -> Admitted<K> {
        let Bid { engine, request, id, .. } = self.bid;
        tracing::warn!(%id, "the idempotency store is unavailable; running unguarded");
        let attempt = ActiveAttempt::unclaimed(engine, Some((id, request.fingerprint)), K::MODE, request.origin);
        Ok(Admission::Run(K::unclaimed(attempt, &request.settings).await?, Outcome::FailedOpen))
    }
}
