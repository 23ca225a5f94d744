//! Reading and listing keys.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;

use super::dialect::{OUTBOX_AGE, PAGE_ROWS, SliceSize, TableKind, Values, WriteStatements};
use super::driver::{Driver, QueryOutput, ResultRow, ResultRowOf};
use super::error::{ErrorKind, SqlError, SqlResult, failure};
use super::session::Session;
use crate::error::StoreResult;
use crate::format::{Fingerprint, RecordId};
use crate::store::{Found, Listed, Listing, Owner, Page, Row, Stored};

/// How many columns `Statements::lookup` selects.
pub(super) const FOUND_COLUMNS: usize = 8;
const ID_COLUMN: usize = 4;

impl<D: Driver> Session<D> {
    pub(super) async fn read(&mut self, id: &RecordId) -> StoreResult<Option<Stored>> {
        self.require_schema().await?;
        match self.run(&self.statements.clone().read, Values::id(id)).await {
            Ok(reply) => decode_stored(&reply.rows).map_err(failure),
            Err(error) => Err(self.diagnose(error).await),
        }
    }

    /// What is known of these keys after one statement: `None` for an absent one. A key that is large, has a journal or
    /// cannot be decoded is left out, and must be read alone. So is every key where the database has no arrays.
    pub(super) async fn read_many(&mut self, ids: &[RecordId]) -> StoreResult<HashMap<RecordId, Option<Stored>>> {
        let statements = self.statements.clone();
        let (WriteStatements::Batches(batches), [_, _, ..]) = (&statements.writes, ids) else {
            return Ok(HashMap::new());
        };
        self.require_schema().await?;
        let values = Values { ids: Some(ids), ..Values::default() };
        let mut keys: HashMap<_, _> = ids.iter().map(|id| (*id, None)).collect();
        for row in self.run(&batches[SliceSize::Many as usize].read, values).await.map_err(failure)?.rows {
            match decode_id(&row).map_err(failure)? {
                Some(id) => match decode_stored(&[row]) {
                    Ok(stored) => _ = keys.insert(id, stored),
                    Err(_) => _ = keys.remove(&id),
                },
                None => {
                    statements.note_table_size(TableKind::Records, row.integer(2).map_err(failure)?.unwrap_or_default())
                }
            }
        }
        Ok(keys)
    }

    /// A cursor is the due time and the id of a row.
    pub(super) async fn unfinished(&mut self, listing: &Listing) -> StoreResult<Page> {
        let Listing { cursor, only_due, max_overdue, only_outbox } = listing;
        self.require_schema().await?;
        let (due_at, id) =
            cursor.split_first_chunk().map_or((-1, &[][..]), |(due_at, id)| (i64::from_be_bytes(*due_at), id));
        let due_in = if *only_due { Duration::ZERO } else { Duration::MAX };
        let max_overdue = max_overdue.unwrap_or(Duration::MAX);
        let backdated_by = if *only_outbox { OUTBOX_AGE / 2 } else { Duration::ZERO };
        let bounds = Values { id: Some(id), number: due_at, due_in, backdated_by, max_overdue, ..Values::default() };
        let rows = self.select_page(bounds).await.map_err(failure)?.rows;
        let mut keys = Vec::new();
        let mut cursor = Bytes::new();
        for row in &rows {
            let id = row.bytes(ID_COLUMN).map_err(failure)?.unwrap_or_default();
            let due_at = row.integer(FOUND_COLUMNS).map_err(failure)?.unwrap_or_default();
            cursor = [&due_at.to_be_bytes()[..], &id].concat().into();
            let listed = |id| Listed::new(RecordId::from_bytes(id), decode_found(row).ok(), cursor.clone());
            keys.extend(id.try_into().map(listed));
        }
        Ok(Page::new(keys, (rows.len() == PAGE_ROWS).then_some(cursor)))
    }

    /// Falls back to the plain query if the one that forces the index is refused. Recovery must go on while the index
    /// is missing, as when a migration is building it.
    async fn select_page(&mut self, bounds: Values<'_>) -> SqlResult<QueryOutput<ResultRowOf<D>>> {
        let statements = self.statements.clone();
        if let Some(by_index) = &statements.select_unfinished_by_index {
            match self.run(by_index, bounds).await {
                Err(error) if error.kind == ErrorKind::Denied => {}
                reply => return reply,
            }
        }
        self.run(&statements.select_unfinished, bounds).await
    }
}

/// Decodes the rows of `Statements::read`. The row that has an id is the key, and the others are its journal's entries.
fn decode_stored(rows: &[impl ResultRow]) -> SqlResult<Option<Stored>> {
    let mut key = None;
    let mut journal = Vec::new();
    for row in rows {
        let bytes = |column| row.bytes(column).map(|bytes| Bytes::from(bytes.unwrap_or_default()));
        if decode_id(row)?.is_some() {
            key = Some((decode_found(row)?, bytes(FOUND_COLUMNS)?));
        } else {
            journal.push((row.integer(2)?.unwrap_or_default().try_into().map_err(damaged)?, bytes(3)?));
        }
    }
    Ok(key.map(|(found, input)| Stored { found, input, journal }))
}

pub(super) fn decode_id(row: &impl ResultRow) -> SqlResult<Option<RecordId>> {
    row.bytes(ID_COLUMN)?.map(|id| id[..].try_into().map(RecordId::from_bytes).map_err(damaged)).transpose()
}

/// Reads the columns that `Statements::lookup` selects.
pub(super) fn decode_found(row: &impl ResultRow) -> SqlResult<Found> {
    let bytes = |column| row.bytes(column).map(Option::unwrap_or_default);
    let millis = |column| row.integer(column).map(Option::unwrap_or_default);
    let time = |millis: i64| Duration::from_millis(millis.try_into().unwrap_or(0));
    let due_in = millis(2)?;
    let record = row.bytes(3)?.map(Bytes::from);
    let elapsed = time(due_in.saturating_neg());
    let row = Row {
        fingerprint: Fingerprint::from_bytes(bytes(0)?[..].try_into().map_err(damaged)?),
        owner: Owner::from_bytes(bytes(1)?[..].try_into().map_err(damaged)?),
        status: bytes(7)?.into(),
        due_in: time(due_in),
        expires_in: time(millis(5)?) + elapsed,
    };
    Ok(Found { row, elapsed, age: time(millis(6)?), record })
}

fn damaged(error: impl Into<crate::error::BoxError>) -> SqlError {
    SqlError::new(ErrorKind::Undecodable, error)
}
