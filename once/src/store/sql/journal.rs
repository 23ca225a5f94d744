//! The journal on a SQL table, which a database made by an earlier release may lack.

use std::sync::atomic::Ordering::Relaxed;

use super::dialect::{Dialect, Statement, Values};
use super::driver::{Driver, Row, RowOf};
use super::error::{SqlResult, failure};
use super::session::{ConnectionState, Session};
use crate::RecordId;
use crate::store::{Bytes, Claim, Owner, StoreError, StoreResult};

impl<D: Driver> Session<D> {
    /// Asks each time until the table is seen, since another instance may create it.
    pub(super) async fn has_journal(&mut self) -> SqlResult<bool> {
        let statements = self.statements.clone();
        if !statements.has_journal.load(Relaxed) && !self.fetch_text(&statements.journal.select_table).await?.is_empty()
        {
            statements.has_journal.store(true, Relaxed);
        }
        Ok(statements.has_journal.load(Relaxed))
    }

    pub(super) async fn require_journal(&mut self) -> StoreResult<()> {
        let fix = "steps need the journal's table; call `migrate()` on the store, or run what `schema()` gives, \
            and grant this user the table";
        self.has_journal().await.map_err(failure)?.then_some(()).ok_or_else(|| StoreError::unsupported(fix))
    }

    pub(super) async fn insert_entry(&mut self, claim: &Claim, number: u32, entry: &[u8]) -> StoreResult<bool> {
        self.require_journal().await?;
        let values = Values { number, record: Some(entry), ..Values::claim(claim) };
        self.insert(&self.statements.clone().journal.append, values).await
    }

    pub(super) async fn append(&mut self, claim: &Claim, number: u32, entry: &[u8]) -> StoreResult<bool> {
        if self.insert_entry(claim, number, entry).await? {
            return Ok(true);
        }
        let (statements, values) = (self.statements.clone(), Values { number, ..Values::claim(claim) });
        let existing = self.entries(&statements.journal.read_own_entry, values).await?;
        Ok(existing.first().is_some_and(|(_, existing)| existing == entry))
    }

    pub(super) async fn journal(&mut self, id: &RecordId) -> StoreResult<Vec<(u32, Bytes)>> {
        self.require_journal().await?;
        self.entries(&self.statements.clone().journal.read, Values::id(id)).await
    }

    async fn entries(&mut self, statement: &Statement, values: Values<'_>) -> StoreResult<Vec<(u32, Bytes)>> {
        let entry = |row: &RowOf<D>| {
            let number = row.integer(0).map_err(failure)?.unwrap_or_default();
            let bytes = row.bytes(1).map_err(failure)?.unwrap_or_default();
            Ok((number.try_into().map_err(StoreError::corrupt)?, bytes.into()))
        };
        self.run(statement, values).await.map_err(failure)?.rows.iter().map(entry).collect()
    }

    /// Runs `update`, which gives the row of `from` to `to`. If it does, the journal goes with the row.
    pub(super) async fn transfer(&mut self, update: &Statement, from: Owner, to: &Claim) -> SqlResult<bool> {
        let values = Values { dead_owner: Some(from.as_bytes()), ..Values::claim(to) };
        if !self.has_journal().await? {
            return Ok(self.execute(update, values).await? > 0);
        }
        self.begin(D::Dialect::BEGIN_TRANSFER).await?;
        let transfer = async {
            let is_updated = self.execute(update, values).await? > 0;
            if is_updated {
                self.execute(&self.statements.clone().journal.transfer, values).await?;
            }
            self.commit().await.map(|()| is_updated)
        };
        let result = transfer.await;
        if result.is_err() && self.state == ConnectionState::Ready {
            self.roll_back().await?;
        }
        self.in_transaction = self.state != ConnectionState::Ready;
        result
    }

    /// Deletes the entries of a claim that has ended. If that fails, a sweep does it.
    pub(super) async fn drop_journal(&mut self, claim: &Claim) {
        if claim.has_journal && self.statements.has_journal.load(Relaxed) {
            let _ = self.delete_entries(&claim.id, claim.owner.as_bytes()).await;
        }
    }

    /// Deletes the entries that `select` finds to count no longer. Returns how many keys they were of.
    pub(super) async fn drop_orphans(&mut self, select: &Statement, values: Values<'_>) -> SqlResult<u64> {
        if !self.has_journal().await? {
            return Ok(0);
        }
        let mut dropped = 0;
        for row in self.run(select, values).await?.rows {
            if let (Some(Ok(id)), Some(owner)) = (row.bytes(0)?.map(TryInto::try_into), row.bytes(1)?) {
                dropped += u64::from(self.delete_entries(&RecordId::from_bytes(id), &owner).await? > 0);
            }
        }
        Ok(dropped)
    }

    async fn delete_entries(&mut self, id: &RecordId, owner: &[u8]) -> SqlResult<u64> {
        let values = Values { dead_owner: Some(owner), ..Values::id(id) };
        self.execute(&self.statements.clone().journal.delete, values).await
    }
}
