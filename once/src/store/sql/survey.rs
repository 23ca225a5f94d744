//! What an operator reads from a SQL table.

use std::time::Duration;

use super::dialect::Values;
use super::driver::{Driver, Row};
use super::error::failure;
use super::session::{Session, decode_entry};
use crate::RecordId;
use crate::store::{Entry, Page, StoreError, StoreResult};

/// Greater than every id.
const END: &[u8] = &[0xff; 33];

impl<D: Driver> Session<D> {
    pub(super) async fn inspect(&mut self, id: &RecordId) -> StoreResult<Option<Entry>> {
        let rows = self.run(&self.statements.clone().inspect, Values::id(id)).await.map_err(failure)?.rows;
        Ok(rows.first().map(decode_inspected).transpose()?.flatten().map(|(_, entry)| entry))
    }

    /// Pages are ranges of the primary key, so each is a short read that locks nothing.
    pub(super) async fn unfinished(&mut self, after: &[u8]) -> StoreResult<Page> {
        let statements = self.statements.clone();
        let range = |until| Values { range: (after, until), ..Values::default() };
        let rows = self.run(&statements.select_page_end, range(END)).await.map_err(failure)?.rows;
        let until = rows.first().map_or(Ok(None), |row| row.bytes(0)).map_err(failure)?;
        let page = range(until.as_deref().unwrap_or(END));
        let rows = self.run(&statements.select_unfinished, page).await.map_err(failure)?.rows;
        let damaged = |_: &_| tracing::warn!("an unreadable row is left out of the list");
        let entries = rows.iter().filter_map(|row| decode_inspected(row).inspect_err(damaged).ok()?);
        Ok(Page::new(entries.collect(), until.map(Into::into)))
    }
}

/// Reads the columns that `Statements::inspect` selects. `None` if the row has expired.
fn decode_inspected(row: &impl Row) -> StoreResult<Option<(RecordId, Entry)>> {
    let Some(millis_left @ 1..) = row.integer(4).map_err(failure)? else { return Ok(None) };
    let id = row.bytes(5).map_err(failure)?.unwrap_or_default()[..].try_into().map_err(StoreError::corrupt)?;
    let entry = decode_entry(row)?.0.expiring_in(Duration::from_millis(millis_left.unsigned_abs()));
    Ok(Some((RecordId::from_bytes(id), entry)))
}
