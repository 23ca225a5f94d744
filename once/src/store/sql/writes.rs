//! Conditional writes as statements.
//!
//! A write skips a row that another transaction has locked, and never holds a lock while the server waits for this
//! process. If a write changed nothing, its key is read to find out why: if the write's condition holds, the row was
//! locked and the answer is `Busy`.

use std::collections::{HashMap, HashSet};

use super::dialect::{
    BatchStatements, Dialect, SingleStatements, SliceSize, Statement, TableKind, Values, WriteStatements,
};
use super::driver::{Driver, ResultRow, ResultRowOf};
use super::error::{SqlError, SqlResult, failure};
use super::reads::{decode_found, decode_id};
use super::session::{ConnectionState, Session};
use crate::error::{StoreError, StoreResult};
use crate::store::{Change, Stored, Write, WriteKind, Written};

/// For each write, its answer if the statement gave one.
type Answers = Vec<Option<Written>>;

impl<D: Driver> Session<D> {
    /// Applies writes of one kind.
    pub(super) async fn write(&mut self, kind: WriteKind, writes: &[Write]) -> StoreResult<Vec<Written>> {
        self.require_schema().await?;
        if let [write] = writes
            && !self.fits(write.payload()).await?
        {
            return Err(StoreError::too_large("the record is larger than the database takes in one statement"));
        }
        let answers = match self.apply(kind, writes).await {
            // The server rolled the statement back, perhaps because of one row. `Busy` has the engine send the writes
            // again, and a write that is sent alone gets its own error.
            Err(error) if error.is_locked() || (writes.len() > 1 && self.can_retry_singly_after(&error)) => {
                writes.iter().map(|_| Some(Written::Busy)).collect()
            }
            Err(error) => return Err(self.diagnose(error).await),
            Ok(answers) => answers,
        };
        let unanswered = writes.iter().zip(&answers).filter(|(_, answer)| answer.is_none());
        let known = self.read_many(&unanswered.map(|(write, _)| write.id).collect::<Vec<_>>()).await?;
        let mut written = Vec::with_capacity(writes.len());
        for (write, answer) in writes.iter().zip(answers) {
            written.push(match (answer, known.get(&write.id)) {
                (Some(answer), _) => answer,
                (None, Some(stored)) => answer_from(write, stored.clone()),
                (None, None) => match self.read(&write.id).await {
                    Err(error) if error.is_corrupt() => Written::Failed(error),
                    stored => answer_from(write, stored?),
                },
            });
        }
        Ok(written)
    }

    fn can_retry_singly_after(&self, error: &SqlError) -> bool {
        error.is_from_server() && !error.may_be_stale() && self.state == ConnectionState::Ready
    }

    async fn apply(&mut self, kind: WriteKind, writes: &[Write]) -> SqlResult<Answers> {
        let statements = self.statements.clone();
        let mut answers = Vec::new();
        match (&statements.writes, kind) {
            (_, WriteKind::Remove) => {
                for write in writes {
                    answers.push(Some(self.remove(Values::of(write)).await?));
                }
            }
            (WriteStatements::Batches(batches), _) => answers = self.apply_batch(batches, kind, writes).await?,
            (WriteStatements::Singles(singles), WriteKind::Claim | WriteKind::Append | WriteKind::Complete) => {
                for write in writes {
                    answers.push(self.apply_one(singles, write).await?);
                }
            }
            (WriteStatements::Singles(singles), _) => {
                answers = self.apply_in_one_message(singles, kind, writes).await?
            }
        }
        Ok(answers)
    }

    async fn apply_batch(
        &mut self,
        batches: &[BatchStatements; 2],
        kind: WriteKind,
        writes: &[Write],
    ) -> SqlResult<Answers> {
        let (batches, values) = match writes {
            [write] => (&batches[SliceSize::One as usize], Values::of(write)),
            _ => (&batches[SliceSize::Many as usize], Values { batch: Some(writes), ..Values::default() }),
        };
        let statement = match kind {
            WriteKind::Claim => return self.insert_all(&batches.insert, values, writes).await,
            WriteKind::Takeover if writes.iter().all(|write| !write.may_have_journal) => {
                &batches.replace_without_journal
            }
            WriteKind::Takeover | WriteKind::Suspend => {
                self.send_one_message(batches.replace.inlined::<D::Dialect>(values)).await?;
                &batches.select_replaced
            }
            WriteKind::Complete if writes.iter().any(|write| write.may_have_journal) => &batches.complete_with_journal,
            WriteKind::Complete => &batches.complete,
            WriteKind::Renew => &batches.renew,
            WriteKind::Append => &batches.append,
            _ => &batches.delete,
        };
        let rows = self.run(statement, values).await?.rows;
        self.applied_at(rows, writes)
    }

    /// Turns a statement's rows into answers. Each row has the position in `writes`, from 1, of a write that applied. A
    /// row whose position is null has the size of the journal's table instead.
    fn applied_at(&self, rows: Vec<ResultRowOf<D>>, writes: &[Write]) -> SqlResult<Answers> {
        let mut applied = HashSet::with_capacity(writes.len());
        for row in rows {
            match row.integer(0)? {
                Some(position) => _ = applied.insert(position),
                None => self.statements.note_table_size(TableKind::Journal, row.integer(1)?.unwrap_or_default()),
            }
        }
        Ok((1..).zip(writes).map(|(position, _)| applied.contains(&position).then_some(Written::Applied)).collect())
    }

    async fn insert_all(&mut self, insert: &Statement, values: Values<'_>, writes: &[Write]) -> SqlResult<Answers> {
        let mut rows = HashMap::with_capacity(writes.len());
        for row in self.run(insert, values).await?.rows {
            match decode_id(&row)? {
                Some(id) => _ = rows.insert(id, row),
                None => self.statements.note_table_size(TableKind::Records, row.integer(2)?.unwrap_or_default()),
            }
        }
        let answer = |write: &Write| match (rows.get(&write.id).map(decode_found), &write.change) {
            // The statement left this key out: its record is too large for a batch's reply, or another transaction
            // wrote the row meanwhile. A lone write then reads the key.
            (None, _) => (writes.len() > 1).then_some(Written::Busy),
            (Some(Ok(found)), Change::Insert { row, .. })
                if (found.row.owner, &found.row.status, &found.record) == (row.owner, &row.status, &None) =>
            {
                Some(Written::Applied)
            }
            (Some(found), _) => {
                Some(found.map_or_else(|error| Written::Failed(failure(error)), |found| Written::Refused(Some(found))))
            }
        };
        Ok(writes.iter().map(answer).collect())
    }

    /// Sends the writes as one message, with their values in the text. They must have no record or input, since
    /// libraries log the text.
    async fn apply_in_one_message(
        &mut self,
        singles: &SingleStatements,
        kind: WriteKind,
        writes: &[Write],
    ) -> SqlResult<Answers> {
        let statement = match kind {
            WriteKind::Renew => match D::Dialect::renew_together(&self.statements.table, writes) {
                Some(text) => return self.send_one_message(text).await.and_then(|rows| self.applied_at(rows, writes)),
                None => &singles.renew,
            },
            WriteKind::Release => &singles.delete,
            _ => &singles.replace,
        };
        let text = |write| statement.inlined::<D::Dialect>(Values::of(write));
        let rows = self.send_one_message(writes.iter().map(text).collect()).await?;
        let answer = |at: usize| {
            Ok((rows.get(at).map(|row| row.integer(0)).transpose()? == Some(Some(1))).then_some(Written::Applied))
        };
        (0..writes.len()).map(answer).collect()
    }

    /// Runs statements as one transaction.
    async fn send_one_message(&mut self, statements: String) -> SqlResult<Vec<ResultRowOf<D>>> {
        let (begin, commit) = D::Dialect::ONE_MESSAGE;
        self.in_transaction = !commit.is_empty();
        let rows = self.fetch_text(format!("{begin};{statements}{commit}")).await;
        if self.in_transaction && self.state == ConnectionState::Ready {
            // If `ROLLBACK` fails, as when the error has ended the transaction already, `in_transaction` stays set and
            // the connection is closed on drop.
            self.in_transaction = rows.is_err() && self.fetch_text("ROLLBACK").await.is_err();
        }
        rows
    }

    async fn apply_one(&mut self, singles: &SingleStatements, write: &Write) -> SqlResult<Option<Written>> {
        let statements = self.statements.clone();
        let values = Values::of(write);
        let is_applied = match write.change {
            // Look the key up first, so that a replay writes nothing.
            Change::Insert { .. } => match self.run(&statements.lookup, values).await?.rows.first() {
                Some(row) => return Ok(Some(Written::Refused(Some(decode_found(row)?)))),
                None => self.insert_or_overwrite(Values { owner: None, ..values }).await?,
            },
            Change::Append { .. } => self.insert(&singles.append, values).await?,
            _ => {
                let is_applied = self.execute(&singles.complete, values).await? > 0;
                if is_applied && write.may_have_journal {
                    // If this fails, a later sweep deletes the journal.
                    let _ = self.execute(&statements.delete_journal, values).await;
                }
                is_applied
            }
        };
        Ok(is_applied.then_some(Written::Applied))
    }

    async fn remove(&mut self, values: Values<'_>) -> SqlResult<Written> {
        let statements = self.statements.clone();
        let is_removed = self.execute(&statements.remove, values).await? > 0;
        self.drop_orphans(&statements.select_orphans_of_id, values).await?;
        Ok(if is_removed { Written::Applied } else { Written::Refused(None) })
    }

    /// Inserts the key's row, or overwrites one that has expired or is an unfinished, due row of `values.owner`.
    /// Returns whether it wrote.
    pub(super) async fn insert_or_overwrite(&mut self, values: Values<'_>) -> SqlResult<bool> {
        let statements = self.statements.clone();
        Ok(self.insert(&statements.insert, values).await? || self.execute(&statements.overwrite, values).await? > 0)
    }

    /// Deletes the orphans that `select` finds: journal entries whose key has gone, has finished or has another owner.
    /// Returns how many journals it deleted.
    pub(super) async fn drop_orphans(&mut self, select: &Statement, values: Values<'_>) -> SqlResult<u64> {
        let mut dropped = 0;
        for row in self.run(select, values).await?.rows {
            let id = row.bytes(0)?;
            let owner = row.bytes(1)?;
            let values = Values { id: id.as_deref(), owner: owner.as_deref(), ..Values::default() };
            dropped += u64::from(self.execute(&self.statements.clone().delete_journal, values).await? > 0);
        }
        Ok(dropped)
    }
}

/// The answer to a write that its statement did not report as applied, from what its key holds now.
fn answer_from(write: &Write, stored: Option<Stored>) -> Written {
    let (found, journal) = stored.map_or((None, Vec::new()), |stored| (Some(stored.found), stored.journal));
    let applies = write.applies_to(found.as_ref(), &journal);
    match (&write.change, &found) {
        (Change::Append { number, .. }, _) if applies && journal.iter().any(|(taken, _)| taken == number) => {
            Written::Applied
        }
        (Change::Replace { row, record: None, .. }, Some(found))
            if (found.row.owner, &found.row.status, &found.record) == (row.owner, &row.status, &None) =>
        {
            Written::Applied
        }
        _ if applies => Written::Busy,
        _ => Written::Refused(found),
    }
}
