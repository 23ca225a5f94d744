//! [`Store`] on two SQL tables.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::TableStore;
use super::connections::on_own_connection;
use super::dialect::{Dialect, SWEEP_BATCH, Values, WriteStatements};
use super::driver::Driver;
use super::error::failure;
use crate::error::StoreError;
use crate::format::RecordId;
use crate::store::{
    Capabilities, Change, Finding, Listing, Page, Store, StoreResult, Stored, Write, WriteKind, Written,
};

impl<D: Driver> TableStore<D> {
    async fn write_of_one_kind(&self, kind: WriteKind, writes: &[Write]) -> StoreResult<Vec<Written>> {
        let mut answers = match (kind, self.heartbeats()) {
            (WriteKind::Remove, _) => self.application_session().await?.write(kind, writes).await,
            (WriteKind::Renew, heartbeats) => {
                let renewal = on_own_connection!(self, Renewals, |session| session.write(kind, writes));
                let leases = writes.iter().filter_map(|write| match write.change {
                    Change::Renew { owner, due_in, .. } => Some((owner, due_in)),
                    _ => None,
                });
                match heartbeats {
                    Some(heartbeats) => heartbeats.extend_during(leases, renewal).await,
                    None => renewal.await,
                }
            }
            _ => on_own_connection!(self, Own, |session| session.write(kind, writes)).await,
        }?;
        for (write, answer) in writes.iter().zip(&mut answers) {
            match (&write.change, answer, self.heartbeats()) {
                (_, Written::Refused(Some(found)), _) => self.apply_heartbeat(found),
                (Change::Replace { owner, .. } | Change::Delete { owner, .. }, _, Some(heartbeats)) => {
                    heartbeats.clear(*owner)
                }
                _ => {}
            }
        }
        Ok(answers)
    }
}

impl<D: Driver> Store for TableStore<D> {
    async fn write(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        let mut answers = Vec::with_capacity(writes.len());
        for run in writes.chunk_by(|one, next| one.kind() == next.kind()) {
            match self.write_of_one_kind(run[0].kind(), run).await {
                Ok(written) => answers.extend(written),
                Err(error) => {
                    let error = Arc::new(error);
                    answers.extend(run.iter().map(|_| Written::Failed(StoreError::shared(error.clone()))));
                }
            }
        }
        Ok(answers)
    }

    async fn read(&self, id: &RecordId) -> StoreResult<Option<Stored>> {
        let mut stored = on_own_connection!(self, Own, |session| session.read(id)).await?;
        stored.iter_mut().for_each(|stored| self.apply_heartbeat(&mut stored.found));
        Ok(stored)
    }

    async fn read_many(&self, ids: &[RecordId]) -> StoreResult<Vec<(RecordId, Stored)>> {
        let keys = on_own_connection!(self, Own, |session| session.read_many(ids)).await?;
        Ok(keys.into_iter().filter_map(|(id, stored)| Some((id, stored?))).collect())
    }

    async fn unfinished(&self, listing: &Listing) -> StoreResult<Page> {
        // Behind a pooler, the first transactions that save a job may hold every server connection. So look for the
        // function ahead of them.
        #[cfg(feature = "recovery")]
        if listing.only_outbox {
            self.job_call().await?;
        }
        on_own_connection!(self, Own, |session| session.unfinished(listing)).await
    }

    async fn check(&self) -> StoreResult<Vec<Finding>> {
        self.application_session().await?.check().await
    }

    fn capabilities(&self) -> Capabilities {
        let has_arrays = matches!(self.statements.writes, WriteStatements::Batches(_));
        Capabilities {
            batched: if has_arrays { &WriteKind::COMMON } else { &[WriteKind::Renew, WriteKind::Release] },
            // Only a SQLite database in memory is in-process. `heartbeats` shows that once the first connection has
            // been taken, usually by `migrate`.
            is_in_process: D::Dialect::IS_EMBEDDED && matches!(self.local.heartbeats.get(), Some(None)),
            concurrency: Some(D::Dialect::CONCURRENCY),
            // On SQLite a lease is at least a second, since a renewal may queue for the write lock behind other writes.
            shortest_lease: Duration::from_secs(D::Dialect::IS_EMBEDDED.into()),
            config_error: self.local.driver.config_error(),
            transactions: Some(Arc::new(self.clone())),
            ..Capabilities::default()
        }
    }

    async fn sweep(&self) -> StoreResult<u64> {
        let mut swept = 0;
        loop {
            let started = Instant::now();
            let mut session = self.application_session().await?;
            let values = Values::default();
            session.require_schema().await?;
            let mut batch = session.execute(&self.statements.sweep, values).await.map_err(failure)?;
            swept += batch;
            if batch < SWEEP_BATCH {
                batch = session.drop_orphans(&self.statements.select_orphans, values).await.map_err(failure)?;
            }
            drop(session);
            if batch < SWEEP_BATCH {
                self.heartbeats().inspect(|heartbeats| heartbeats.sweep());
                return Ok(swept);
            }
            if D::Dialect::IS_EMBEDDED {
                // Other writers poll for SQLite's write lock. Leave the lock free for as long as this batch held it.
                tokio::time::sleep(started.elapsed()).await;
            }
        }
    }
}
