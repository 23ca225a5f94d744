//! [`Store`] on a SQL table. Every write is one statement that checks its own precondition.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::SqlStore;
use super::dialect::{Dialect, SWEEP_BATCH, Values};
use super::driver::Driver;
use super::session::{Session, failure};
use crate::RecordId;
use crate::store::{Capabilities, Claim, ClaimOutcome, Entry, State, Store, StoreError};

/// A claim starts again if another writer changes its row in between. After this many, it is "in progress".
const MAX_CLAIM_RACES: usize = 3;

impl<DB: Driver> SqlStore<DB> {
    /// A connection that does not wait behind handlers, nor depend on their runtime.
    async fn renewal_session(&self) -> Result<Session<DB>, StoreError> {
        let options = || (*self.pool.connect_options()).clone();
        let renewals = self.local.renewals.get_or_init(|| {
            let sized = self.pool.options().clone().min_connections(0).max_connections(2);
            let timed = sized.acquire_timeout(Duration::from_secs(1)).idle_timeout(Duration::from_secs(60));
            timed.connect_lazy_with(options())
        });
        // The caller may have rotated its credentials.
        renewals.set_connect_options(options());
        Session::open(renewals, &self.statements).await
    }

    fn clear_heartbeat(&self, claim: &Claim) {
        if let Some(heartbeats) = self.heartbeats() {
            heartbeats.clear(claim.owner);
        }
    }

    async fn renew_row(&self, claim: &Claim) -> Result<bool, StoreError> {
        if !self.pool.is_closed()
            && let Ok(session) = self.renewal_session().await
            && let Ok(renewed) = self.renew_on(session, claim).await
        {
            return Ok(renewed);
        }
        // The server may allow no more connections.
        self.renew_on(self.session().await?, claim).await
    }

    async fn renew_on(&self, mut session: Session<DB>, claim: &Claim) -> Result<bool, StoreError> {
        // MySQL can be set to count only rows that changed, and a repeat may change none.
        Ok(session.execute(&self.statements.renew, Values::claim(claim)).await.map_err(failure)? > 0
            || matches!(own_state(&mut session, claim).await?, Some(State::Running(_) | State::Interrupted(_))))
    }
}

/// The entry's state, if the entry is this claim's.
async fn own_state<DB: Driver>(session: &mut Session<DB>, claim: &Claim) -> Result<Option<State>, StoreError> {
    Ok(session.lookup(&claim.id).await?.filter(|(_, owner)| *owner == claim.owner).map(|(entry, _)| entry.state))
}

impl<DB: Driver> Store for SqlStore<DB> {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        let mut session = self.session().await?;
        for _ in 0..MAX_CLAIM_RACES {
            let found = match &self.statements.lookup_or_insert {
                Some(both) => session.fetch(both, Values::claim(claim)).await?,
                None => match session.lookup(&claim.id).await? {
                    None if session.put(claim, None, None).await? => return Ok(ClaimOutcome::Acquired),
                    found => found,
                },
            };
            let Some((entry, owner)) = found else { continue };
            let outcome = claim.judge(self.with_heartbeat(entry));
            if outcome != ClaimOutcome::TakenOver || session.put(claim, None, Some(owner)).await? {
                return Ok(outcome);
            }
        }
        Ok(ClaimOutcome::InProgress)
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        match self.heartbeats() {
            Some(heartbeats) if !claim.lease.is_zero() => heartbeats.during(claim, self.renew_row(claim)).await,
            _ => {
                self.clear_heartbeat(claim);
                self.renew_row(claim).await
            }
        }
    }

    async fn complete(&self, claim: &Claim, record: &[u8]) -> Result<bool, StoreError> {
        let mut session = self.session().await?;
        if !session.fits(record).await? {
            return Err(StoreError::too_large("the record is larger than the database takes in one statement"));
        }
        let values = Values { record: Some(record), ..Values::claim(claim) };
        let updated = session.execute(&self.statements.complete, values).await.map_err(failure)?;
        self.clear_heartbeat(claim);
        Ok(updated > 0 || matches!(own_state(&mut session, claim).await?, Some(State::Completed(_))))
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.clear_heartbeat(claim);
        self.session().await?.execute(&self.statements.release, Values::claim(claim)).await.map(drop).map_err(failure)
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        Ok(self.session().await?.lookup(id).await?.map(|(entry, _)| self.with_heartbeat(entry)))
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        Ok(self.session().await?.execute(&self.statements.remove, Values::id(id)).await.map_err(failure)? > 0)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { transactions: Some(Arc::new(self.clone())), ..Capabilities::default() }
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        let mut swept = 0;
        loop {
            let started = Instant::now();
            let batch =
                self.session().await?.execute(&self.statements.sweep, Values::default()).await.map_err(failure)?;
            swept += batch;
            if batch < SWEEP_BATCH {
                self.heartbeats().inspect(|heartbeats| heartbeats.sweep());
                return Ok(swept);
            }
            if DB::Dialect::IS_EMBEDDED {
                // Other writers poll for the lock, so leave it free long enough for them to get it.
                tokio::time::sleep(started.elapsed()).await;
            }
        }
    }
}
