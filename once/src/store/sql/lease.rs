//! [`Store`] on a SQL table. Every write is one statement that checks its own precondition.

use std::time::{Duration, Instant};

use super::SqlStore;
use super::dialect::{Dialect, Row};
use super::session::{Session, bytes, failure, row_params};
use super::statements::{Param, SWEEP_BATCH};
use crate::RecordId;
use crate::store::{Claim, ClaimOutcome, Entry, State, Store, StoreError, millis};

/// Races that a claim may lose in a row before it answers "in progress".
const MAX_CLAIM_RACES: usize = 3;

impl<DB: Dialect> SqlStore<DB> {
    /// A connection that does not wait behind handlers, nor depend on their runtime.
    async fn renewal_session(&self) -> Result<Session<DB>, StoreError> {
        let options = || (*self.pool.connect_options()).clone();
        let renewals = self.local.renewals.get_or_init(|| {
            let settings = self.pool.options().clone().min_connections(0).max_connections(2);
            settings
                .acquire_timeout(Duration::from_secs(1))
                .idle_timeout(Duration::from_secs(60))
                .connect_lazy_with(options())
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
        let [lease, retention] = [claim.lease, claim.retention()].map(|duration| Param::Millis(millis(duration)));
        let params = [lease, retention, bytes(claim.id.as_bytes()), bytes(claim.owner.as_bytes())];
        // MySQL can be set to count only rows that changed, and a repeat may change none.
        Ok(session.execute(&self.statements.renew, &params).await.map_err(failure)? > 0
            || owned(&mut session, claim).await?.is_some_and(|row| row.record.is_none()))
    }
}

async fn owned<DB: Dialect>(session: &mut Session<DB>, claim: &Claim) -> Result<Option<Row>, StoreError> {
    Ok(session.row(&claim.id).await?.filter(|row| row.owner == claim.owner.as_bytes()))
}

impl<DB: Dialect> Store for SqlStore<DB> {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        let mut session = self.session().await?;
        for _ in 0..MAX_CLAIM_RACES {
            let row = match &self.statements.lookup_or_insert {
                Some(both) => {
                    session.fetch(both, &[&[bytes(claim.id.as_bytes())][..], &row_params(claim, None)].concat()).await?
                }
                None => match session.row(&claim.id).await? {
                    None if session.put(claim, None, None).await? => return Ok(ClaimOutcome::Acquired),
                    row => row,
                },
            };
            let Some(entry) = self.entry(row)? else { continue };
            let dead_owner = if let State::Interrupted(owner) = entry.state { Some(owner) } else { None };
            let outcome = claim.judge(entry);
            if outcome != ClaimOutcome::TakenOver || session.put(claim, None, dead_owner).await? {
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
        let params = [
            Param::Record(record),
            Param::Millis(millis(claim.ttl)),
            bytes(claim.id.as_bytes()),
            bytes(claim.owner.as_bytes()),
        ];
        let updated = session.execute(&self.statements.complete, &params).await.map_err(failure)?;
        self.clear_heartbeat(claim);
        Ok(updated > 0 || owned(&mut session, claim).await?.is_some_and(|row| row.record.is_some()))
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.clear_heartbeat(claim);
        let params = [bytes(claim.id.as_bytes()), bytes(claim.owner.as_bytes())];
        self.session().await?.execute(&self.statements.release, &params).await.map(drop).map_err(failure)
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let row = self.session().await?.row(id).await?;
        self.entry(row)
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        Ok(self.session().await?.execute(&self.statements.remove, &[bytes(id.as_bytes())]).await.map_err(failure)? > 0)
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        let mut swept = 0;
        loop {
            let started = Instant::now();
            let batch = self.session().await?.execute(&self.statements.sweep, &[]).await.map_err(failure)?;
            swept += batch;
            if batch < SWEEP_BATCH {
                self.heartbeats().inspect(|heartbeats| heartbeats.sweep());
                return Ok(swept);
            }
            if DB::EMBEDDED {
                // Waiting writers only poll for the one lock, so it must stand free for a while.
                tokio::time::sleep(started.elapsed()).await;
            }
        }
    }
}
