//! [`Store`] on a SQL table. Every write is one statement that checks its own precondition.

use std::sync::Arc;
use std::time::Instant;

use futures_util::TryFutureExt;

use super::TableStore;
use super::connections::on_own_connection;
use super::dialect::{Dialect, SWEEP_BATCH, Values};
use super::driver::Driver;
use super::error::failure;
use super::session::{Session, decode_entry};
use crate::RecordId;
use crate::store::batch::CallKind;
use crate::store::{
    Batch, Bytes, Capabilities, Claim, ClaimOutcome, Entry, Finding, Page, State, Store, StoreError, StoreResult,
};

/// A claim starts again if another writer changes its row in between. After this many, it is "in progress".
const MAX_CLAIM_RACES: usize = 3;

impl<D: Driver> TableStore<D> {
    /// `unconfirmed` is a takeover that was sent on a connection which then broke. It may commit at any
    /// moment, so it stays set. Otherwise finding its own row would look like a first attempt, which
    /// reads no journal and releases the key if it fails.
    async fn claim_on(
        &self,
        session: &mut Session<D>,
        claim: &Claim,
        unconfirmed: &mut Option<ClaimOutcome>,
    ) -> StoreResult<ClaimOutcome> {
        for _ in 0..MAX_CLAIM_RACES {
            let found = match &self.statements.lookup_or_insert {
                Some(both) => match session.run(both, Values::claim(claim)).await {
                    Err(error) if error.is_locked() => break,
                    reply => reply.map_err(failure)?.rows.first().map(decode_entry).transpose()?,
                },
                None => match session.lookup(&claim.id).await? {
                    None if session.put(claim, None, None).await? => return Ok(ClaimOutcome::Acquired),
                    found => found,
                },
            };
            let Some((entry, owner)) = found else { continue };
            let outcome = claim.judge(self.with_heartbeat(entry));
            if !outcome.replaces_an_owner() {
                return Ok(unconfirmed.clone().filter(|_| outcome.is_won()).unwrap_or(outcome));
            }
            match session.transfer(&self.statements.replace, owner, claim).await {
                Ok(true) => return Ok(outcome),
                Ok(false) => {}
                Err(error) if error.is_locked() => break,
                Err(error) if error.is_conflict() => {}
                Err(error) => {
                    *unconfirmed = Some(outcome);
                    return Err(failure(error));
                }
            }
        }
        match unconfirmed {
            // The lock may be this claim's own, so the engine must clean up as after any lost reply.
            Some(_) => Err(StoreError::new("a takeover was sent, and its commit is not confirmed")),
            None => Ok(ClaimOutcome::InProgress),
        }
    }

    async fn renew_on(&self, session: &mut Session<D>, claim: &Claim) -> StoreResult<bool> {
        // MySQL can be set to count only rows that changed, and a repeat may change none.
        Ok(session.execute(&self.statements.renew, Values::claim(claim)).await.map_err(failure)? > 0
            || matches!(own_state(session, claim).await?, Some(State::Running(_) | State::Interrupted(_))))
    }

    async fn complete_on(&self, session: &mut Session<D>, claim: &Claim, record: &[u8]) -> StoreResult<bool> {
        if !session.fits(record).await? {
            return Err(StoreError::too_large("the record is larger than the database takes in one statement"));
        }
        let values = Values { record: Some(record), ..Values::claim(claim) };
        let resolved = if claim.replaces_resolution { session.lookup(&claim.id).await? } else { None };
        let updated = match resolved.filter(|(entry, _)| entry.is_resolved) {
            Some((_, operator)) => {
                let values = Values { dead_owner: Some(operator.as_bytes()), ..values };
                session.execute(&self.statements.replace_record, values).await
            }
            None => session.execute(&self.statements.complete, values).await,
        };
        let updated = updated.map_err(failure)?;
        self.clear_heartbeat(claim);
        let is_done = updated > 0 || matches!(own_state(session, claim).await?, Some(State::Completed(_)));
        if is_done {
            session.drop_journal(claim).await;
        }
        Ok(is_done)
    }

    async fn release_on(&self, session: &mut Session<D>, claim: &Claim) -> StoreResult<()> {
        session.execute(&self.statements.release, Values::claim(claim)).await.map_err(failure)?;
        session.drop_journal(claim).await;
        Ok(())
    }

    fn clear_heartbeat(&self, claim: &Claim) {
        if let Some(heartbeats) = self.heartbeats() {
            heartbeats.clear(claim.owner);
        }
    }
}

/// The entry's state, if the entry is this claim's.
async fn own_state<D: Driver>(session: &mut Session<D>, claim: &Claim) -> StoreResult<Option<State>> {
    Ok(session.lookup(&claim.id).await?.filter(|(_, owner)| *owner == claim.owner).map(|(entry, _)| entry.state))
}

impl<D: Driver> Store for TableStore<D> {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        let mut unconfirmed = None;
        on_own_connection!(self, Own, |session| self.claim_on(&mut session, claim, &mut unconfirmed)).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        let renewal = on_own_connection!(self, Own, |session| self.renew_on(&mut session, claim));
        match self.heartbeats() {
            Some(heartbeats) => heartbeats.during([claim], renewal).await,
            None => renewal.await,
        }
    }

    async fn complete(&self, claim: &Claim, record: &[u8]) -> Result<bool, StoreError> {
        on_own_connection!(self, Own, |session| self.complete_on(&mut session, claim, record)).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.clear_heartbeat(claim);
        on_own_connection!(self, Own, |session| self.release_on(&mut session, claim)).await
    }

    async fn append(&self, claim: &Claim, number: u32, entry: &[u8]) -> Result<bool, StoreError> {
        on_own_connection!(self, Own, |session| session.append(claim, number, entry)).await
    }

    async fn journal(&self, id: &RecordId) -> Result<Vec<(u32, Bytes)>, StoreError> {
        on_own_connection!(self, Own, |session| session.journal(id)).await
    }

    async fn suspend(&self, claim: &Claim) -> Result<(), StoreError> {
        self.clear_heartbeat(claim);
        let (update, suspended) = (&self.statements.journal.suspend, claim.suspended());
        on_own_connection!(self, Own, |session| session.transfer(update, claim.owner, &suspended).map_err(failure))
            .await
            .map(drop)
    }

    async fn batch(&self, batch: &mut Batch) -> Result<(), StoreError> {
        if batch.kind != CallKind::Renew {
            let ending = batch.calls.iter().filter(|_| batch.kind != CallKind::Append);
            ending.for_each(|call| self.clear_heartbeat(&call.claim));
            return on_own_connection!(self, Own, |session| session.batch(batch)).await;
        }
        let claims: Vec<_> = batch.calls.iter().map(|call| call.claim).collect();
        let renewal = on_own_connection!(self, Renewals, |session| session.batch(batch));
        match self.heartbeats() {
            Some(heartbeats) => heartbeats.during(&claims, renewal).await,
            None => renewal.await,
        }
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let found = on_own_connection!(self, Own, |session| session.inspect(id)).await?;
        Ok(found.map(|entry| self.with_heartbeat(entry)))
    }

    async fn unfinished(&self, cursor: &[u8]) -> Result<Page, StoreError> {
        let Page { entries, next } = on_own_connection!(self, Own, |session| session.unfinished(cursor)).await?;
        Ok(Page::new(entries.into_iter().map(|(id, entry)| (id, self.with_heartbeat(entry))).collect(), next))
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        self.session().await?.check().await
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        let (mut session, values) = (self.session().await?, Values::id(id));
        let removed = session.execute(&self.statements.remove, values).await.map_err(failure)?;
        session.drop_orphans(&self.statements.journal.select_orphans_of_id, values).await.map_err(failure)?;
        Ok(removed > 0)
    }

    fn capabilities(&self) -> Capabilities {
        let has_arrays = self.statements.batches.iter().all(Option::is_some);
        Capabilities {
            batched: if has_arrays { &CallKind::ALL } else { &[CallKind::Renew, CallKind::Release] },
            concurrency: Some(D::Dialect::CONCURRENCY),
            config_error: self.local.driver.config_error(),
            transactions: Some(Arc::new(self.clone())),
            ..Capabilities::default()
        }
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        let mut swept = 0;
        loop {
            let started = Instant::now();
            let (mut session, values) = (self.session().await?, Values::default());
            let mut batch = session.execute(&self.statements.sweep, values).await.map_err(failure)?;
            swept += batch;
            if batch < SWEEP_BATCH {
                batch = session.drop_orphans(&self.statements.journal.select_orphans, values).await.map_err(failure)?;
            }
            drop(session);
            if batch < SWEEP_BATCH {
                self.heartbeats().inspect(|heartbeats| heartbeats.sweep());
                return Ok(swept);
            }
            if D::Dialect::IS_EMBEDDED {
                // Other writers poll for the lock, so leave it free long enough for them to get it.
                tokio::time::sleep(started.elapsed()).await;
            }
        }
    }
}
