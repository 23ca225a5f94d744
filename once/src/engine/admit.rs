//! Decides whether a call runs, replays, waits or is refused.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Admission, Admitted, ClaimRequest, Engine, Ticket};
use crate::error::{Error, StoreError};
use crate::format::{Fingerprint, MismatchDetails, RecordId};
use crate::observe::Outcome;

const FIRST_POLL: Duration = Duration::from_millis(10);
const SLOWEST_POLL: Duration = Duration::from_millis(250);

impl Engine {
    /// Claims the key, waiting for it if the settings say so. `request.id` may change to an older id.
    pub(crate) async fn admit<K: Ticket>(self: &Arc<Self>, request: &mut ClaimRequest) -> Admitted<K> {
        if self.shutdown.initialized() && !request.is_under_way {
            return Box::pin(self.replay_only(request)).await;
        }
        self.sweep_soon();
        let first_try = self.claim(request).await;
        let settings = &request.settings;
        let admission = match first_try {
            Err(Error::InProgress) if !settings.wait.is_zero() => Box::pin(self.wait(request)).await,
            Err(Error::Store(_)) if settings.fail_open => {
                tracing::warn!(id = %request.id, "the idempotency store is unavailable; running unguarded");
                Ok(Admission::Run(Box::pin(K::keyless(self, settings)).await?, Outcome::FailedOpen))
            }
            admission => admission,
        };
        // It holds the request's body, which the work may not need for long.
        request.after_mismatch = Default::default();
        admission
    }

    /// What a call gets during a shutdown: its key's record, or an error to retry on another instance.
    async fn replay_only<K>(&self, request: &mut ClaimRequest) -> Admitted<K> {
        for id in request.older_id.take().map(|id| *id).into_iter().chain([request.id]) {
            let Some((key, _)) = self.read(id).await.map_err(|_| StoreError::shutting_down())? else { continue };
            let Some(record) = key.found.record else { break };
            request.id = id;
            if key.found.row.fingerprint != request.fingerprint {
                let details = request.after_mismatch.details();
                if !details.older.contains(&key.found.row.fingerprint) {
                    return Err(mismatch(id, &details));
                }
            }
            return self.replay(request, record);
        }
        Err(StoreError::shutting_down().into())
    }

    /// Claims the key, or finds the entry that this call made under an earlier id or fingerprint.
    async fn claim<K: Ticket>(self: &Arc<Self>, request: &mut ClaimRequest) -> Admitted<K> {
        if let Some(id) = request.older_id.take()
            && Box::pin(self.fingerprint(*id)).await?.is_some()
        {
            // The key is known to be in use, so `fail_open` must not run it.
            (request.id, request.settings.fail_open) = (*id, false);
        }
        match K::claim(self, request).await {
            Err(Error::Mismatch) => {}
            admission => return admission,
        }
        Box::pin(self.claim_after_mismatch(request)).await
    }

    /// Claims again if the key has an older fingerprint of this same call, or has gone meanwhile.
    async fn claim_after_mismatch<K: Ticket>(self: &Arc<Self>, request: &mut ClaimRequest) -> Admitted<K> {
        let details = request.after_mismatch.details();
        if details.older.is_empty() {
            return Err(Error::Mismatch);
        }
        match self.fingerprint(request.id).await? {
            Some(found) if found != request.fingerprint && !details.older.contains(&found) => {
                Err(mismatch(request.id, &details))
            }
            found => {
                request.older_fingerprint = found;
                K::claim(self, request).await
            }
        }
    }

    async fn fingerprint(&self, id: RecordId) -> Result<Option<Fingerprint>, Error> {
        Ok(self.read(id).await?.and_then(|(key, _)| key.entry()).map(|entry| entry.fingerprint))
    }

    /// Claims again and again while the key is in progress, for as long as `wait` allows.
    ///
    /// `fail_open` does not apply: this caller is known to be a duplicate.
    async fn wait<K: Ticket>(self: &Arc<Self>, request: &mut ClaimRequest) -> Admitted<K> {
        let deadline = Instant::now() + request.settings.wait;
        let waiter = self.waiters.register(request.id);
        let mut pause = FIRST_POLL;
        loop {
            // Listen before claiming, so that work which ends in between still wakes this waiter.
            let ended = waiter.as_ref().map(|waiter| waiter.ended());
            match (self.claim(request).await, ended) {
                (Err(Error::InProgress), Some(ended)) if Instant::now() < deadline => {
                    let _ = tokio::time::timeout_at(deadline.min(Instant::now() + pause), ended).await;
                    pause = SLOWEST_POLL.min(pause * 2);
                }
                (admission, _) => return admission,
            }
        }
    }
}

/// A header that changes between attempts is the usual cause, and only the log can say which ones count.
fn mismatch(id: RecordId, details: &MismatchDetails) -> Error {
    if let Some(headers) = &details.headers {
        tracing::warn!(%id, headers, "an idempotency key was reused with another request, or with other values of these headers");
    }
    Error::Mismatch
}
