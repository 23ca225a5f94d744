//! Locking a transaction's key, and looking it up.
//!
//! The lock is taken before the work's savepoint. One that was taken after it would be lost when a statement of the
//! work fails, and a duplicate could then run while this attempt's final error is being stored. Work that stores no
//! error may have no savepoint.

use crate::error::StoreResult;
use crate::format::RecordId;
use crate::store::Found;
use crate::store::sql::dialect::{BeginMessages, Dialect, Functions, SAVEPOINT, TableKind, Values};
use crate::store::sql::driver::{Connection, Driver, ResultRow, ResultRowOf, Sql, first_integer};
use crate::store::sql::error::{SqlResult, failure};
use crate::store::sql::reads::{FOUND_COLUMNS, decode_found};
use crate::store::sql::session::{Session, sql_of};
use crate::store::transaction::BeginOptions;

pub(super) struct Lookup {
    /// Whether the transaction has the key's lock.
    pub(super) is_locked: bool,
    pub(super) found: Option<Found>,
    /// False if the key is known to have no row, not even an expired one.
    pub(super) may_have_row: bool,
}

/// What [`Functions::lock`] gives if it has the lock. If not, it gives 0.
const LOCKED_WITHOUT_ROW: i64 = 1;
const LOCKED_WITH_ROW: i64 = 2;

/// Sends the dialect's [`BeginMessages`], and leaves the transaction open. It sets the work's savepoint if
/// `with_savepoint`, and may in any case.
pub(super) async fn lock_and_look_up<D: Driver>(
    session: &mut Session<D>,
    id: Option<&RecordId>,
    options: &BeginOptions,
    with_savepoint: bool,
) -> StoreResult<Lookup> {
    let statements = session.statements.clone();
    let key = id.map(|id| (id, || statements.lookup.inlined::<D::Dialect>(Values::id(id))));
    let messages = D::Dialect::begin(&statements.table, key, options, D::LIBRARY_SENDS_BEGIN);
    session.in_transaction = true;
    let lookup = match (&statements.functions, id, messages.lock_number) {
        (Some(functions), Some(id), Some(number)) => {
            let values = Values { number, due_in: options.lease, ..Values::id(id) };
            through_function(session, &messages.begin, functions, values, with_savepoint).await
        }
        _ => Box::pin(through_text(session, messages)).await,
    };
    lookup.inspect_err(|error| statements.doubt_schema_after(error)).map_err(failure)
}

async fn through_function<D: Driver>(
    session: &mut Session<D>,
    begin: &str,
    functions: &Functions,
    values: Values<'_>,
    with_savepoint: bool,
) -> SqlResult<Lookup> {
    // A prepared statement must be alone in its message, and planning the call costs less than a round trip.
    let is_one_message = with_savepoint && D::Connection::READS_ROWS_OF_SEVERAL_STATEMENTS;
    let lock = match is_one_message {
        true => Sql::Text(functions.lock.inlined::<D::Dialect>(values) + "; " + SAVEPOINT),
        false => sql_of::<D>(&session.statements, &functions.lock, values),
    };
    let locked = first_integer(&session.begin_work_and_run(begin, lock).await?.rows)?;
    let is_locked = matches!(locked, Some(LOCKED_WITHOUT_ROW | LOCKED_WITH_ROW));
    let may_have_row = locked != Some(LOCKED_WITHOUT_ROW);
    let mut found = None;
    if may_have_row && let Some(row) = session.run(&functions.lookup, values).await?.rows.first() {
        session.statements.note_table_size(TableKind::Records, row.integer(FOUND_COLUMNS)?.unwrap_or_default());
        found = Some(decode_found(row)?);
    }
    let is_replay = found.as_ref().is_some_and(|found| found.record.is_some());
    if with_savepoint && !is_one_message && is_locked && !is_replay {
        session.fetch_text(SAVEPOINT).await?;
    }
    Ok(Lookup { is_locked, found, may_have_row })
}

async fn through_text<D: Driver>(session: &mut Session<D>, messages: BeginMessages) -> SqlResult<Lookup> {
    let is_key_row = |row: &&ResultRowOf<D>| row.width() == FOUND_COLUMNS;
    let find_key = |rows: &[ResultRowOf<D>]| rows.iter().find(is_key_row).map(decode_found).transpose();
    let mut rows = session.fetch_text(messages.before).await?;
    if let found @ Some(Found { record: Some(_), .. }) = find_key(&rows)? {
        return Ok(Lookup { is_locked: false, found, may_have_row: true });
    }
    session.begin_work(&messages.begin).await?;
    // Some errors make SQLite end the whole transaction. The work's later writes must not commit by themselves.
    session.connection().block_commits(true).await?;
    match session.fetch_text(messages.after).await {
        // A serialization failure: another attempt has recorded the key since the snapshot. No check's row arrives, so
        // the key counts as not locked.
        Err(error) if error.is_conflict() => {}
        after => rows.extend(after?),
    }
    let passed = rows.iter().filter(|row| !is_key_row(row) && matches!(row.integer(0), Ok(Some(1)))).count();
    Ok(Lookup { is_locked: passed == messages.checks, found: find_key(&rows)?, may_have_row: true })
}
