//! The driver for diesel-async.

use std::fmt;
use std::num::NonZeroU32;

use diesel::QueryResult;
use diesel::connection::InstrumentationEvent;
use diesel::pg::Pg;
use diesel::query_builder::{AstPass, Query, QueryFragment, QueryId};
use diesel::result::{DatabaseErrorKind, Error};
use diesel::row::{Field, Row as _};
use diesel::serialize::{self, IsNull, Output, ToSql};
use diesel::sql_types::{Array, BigInt, Binary, Untyped};
use diesel_async::pooled_connection::{bb8, deadpool};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncConnectionCore, AsyncPgConnection, SimpleAsyncConnection,
    TransactionManager,
};
use futures_util::TryStreamExt;

use super::clients::{ClientPool, Pooled};
use super::{Connection, QueryOutput, ResultRow, Sql};
use crate::store::sql::dialect::BoundValue;
use crate::store::sql::dialect::postgres::{FAIL_IN_A_TRANSACTION, each_statement, gives_rows};
use crate::store::sql::error::{ErrorKind, SqlError, SqlResult};

/// A deadpool or bb8 pool of `AsyncPgConnection`s. Either converts into this.
#[derive(Clone)]
#[allow(missing_debug_implementations)]
pub enum DieselPool {
    Deadpool(deadpool::Pool<AsyncPgConnection>),
    Bb8(bb8::Pool<AsyncPgConnection>),
}

impl From<deadpool::Pool<AsyncPgConnection>> for DieselPool {
    fn from(pool: deadpool::Pool<AsyncPgConnection>) -> Self {
        Self::Deadpool(pool)
    }
}

impl From<bb8::Pool<AsyncPgConnection>> for DieselPool {
    fn from(pool: bb8::Pool<AsyncPgConnection>) -> Self {
        Self::Bb8(pool)
    }
}

impl ClientPool for DieselPool {
    const NAME: &'static str = "Diesel";
    const LIBRARY_SENDS_BEGIN: bool = false;
    type Client = AsyncPgConnection;
    type Connection = DieselConnection;

    async fn get(&self) -> SqlResult<Box<dyn Pooled<AsyncPgConnection>>> {
        Ok(match self {
            Self::Deadpool(pool) => Box::new(pool.get().await.map_err(SqlError::other)?),
            Self::Bb8(pool) => Box::new(pool.get_owned().await.map_err(SqlError::other)?),
        })
    }

    async fn connect(&self, setup: &str) -> SqlResult<AsyncPgConnection> {
        let client = match self {
            Self::Deadpool(pool) => ::deadpool::managed::Manager::create(pool.manager()).await,
            Self::Bb8(pool) => pool.dedicated_connection().await,
        };
        let mut client = client.map_err(SqlError::other)?;
        client.batch_execute(setup).await?;
        Ok(client)
    }

    fn max_size(&self) -> usize {
        match self {
            Self::Deadpool(pool) => pool.status().max_size,
            Self::Bb8(pool) => pool.config().max_size as usize,
        }
    }

    fn is_closed(&self) -> bool {
        matches!(self, Self::Deadpool(pool) if pool.is_closed())
    }
}

impl Pooled<AsyncPgConnection> for bb8::PooledConnection<'static, AsyncPgConnection> {
    fn discard(mut self: Box<Self>) {
        // bb8 closes a connection only if its manager reports it broken, which this status makes Diesel's manager do.
        AnsiTransactionManager::transaction_manager_status_mut(&mut **self).set_in_error();
    }
}

#[allow(missing_debug_implementations)]
pub struct DieselConnection(Box<dyn Pooled<AsyncPgConnection>>);

impl From<Box<dyn Pooled<AsyncPgConnection>>> for DieselConnection {
    fn from(client: Box<dyn Pooled<AsyncPgConnection>>) -> Self {
        Self(client)
    }
}

impl DieselConnection {
    pub(crate) fn client(&mut self) -> &mut AsyncPgConnection {
        &mut self.0
    }

    /// Sends `COMMIT` or `ROLLBACK` directly, and resets Diesel's transaction manager. The manager would end only the
    /// innermost level, and can panic if the work cancelled a nested transaction.
    async fn end(&mut self, sql: &str) -> SqlResult<()> {
        self.client().batch_execute(sql).await?;
        *self.client().transaction_state() = AnsiTransactionManager::default();
        Ok(())
    }
}

impl Connection for DieselConnection {
    const READS_ROWS_OF_SEVERAL_STATEMENTS: bool = false;
    type ResultRow = DieselRow;

    async fn run(&mut self, sql: Sql<'_>) -> SqlResult<QueryOutput<DieselRow>> {
        run(self.client(), sql).await
    }

    async fn end_foreign_transaction(&mut self) -> SqlResult<()> {
        if self.transaction_depth() > 0 {
            return Err(SqlError::other("a pooled connection was left inside a transaction"));
        }
        Ok(self.client().batch_execute(FAIL_IN_A_TRANSACTION).await?)
    }

    async fn begin(&mut self, sql: &str) -> SqlResult<()> {
        Ok(AnsiTransactionManager::begin_transaction_sql(self.client(), sql).await?)
    }

    async fn commit(&mut self) -> SqlResult<()> {
        self.client().instrumentation().on_connection_event(InstrumentationEvent::commit_transaction(NonZeroU32::MIN));
        self.end("COMMIT").await
    }

    async fn roll_back(&mut self) -> SqlResult<()> {
        if self.transaction_depth() == 0 {
            return Ok(());
        }
        self.client()
            .instrumentation()
            .on_connection_event(InstrumentationEvent::rollback_transaction(NonZeroU32::MIN));
        self.end("ROLLBACK").await
    }

    fn transaction_depth(&mut self) -> usize {
        let depth = AnsiTransactionManager::transaction_manager_status_mut(self.client()).transaction_depth();
        depth.map_or(usize::MAX, |depth| depth.map_or(0, |depth| depth.get() as usize))
    }

    async fn ping(&mut self) -> SqlResult<()> {
        Ok(self.client().batch_execute("").await?)
    }

    fn discard(self) {
        self.0.discard();
    }
}

pub(super) async fn run(client: &mut AsyncPgConnection, sql: Sql<'_>) -> SqlResult<QueryOutput<DieselRow>> {
    let mut reply = QueryOutput::default();
    match sql {
        // Statements that give no rows go in one message, which makes them one transaction. A takeover relies on
        // that to change the owner of a key and of its journal together.
        Sql::Text(sql) if !each_statement(&sql).any(gives_rows) => client.batch_execute(&sql).await?,
        Sql::Text(sql) => {
            for text in each_statement(&sql) {
                run_one(client, DieselStatement { text, values: Vec::new(), is_cached: false }, &mut reply).await?;
            }
        }
        Sql::Prepared { text, values, named } => {
            let values = values.into_iter().map(Bind).collect();
            run_one(client, DieselStatement { text: &text, values, is_cached: named }, &mut reply).await?;
        }
    }
    Ok(reply)
}

async fn run_one(
    client: &mut AsyncPgConnection,
    statement: DieselStatement<'_>,
    reply: &mut QueryOutput<DieselRow>,
) -> QueryResult<()> {
    if gives_rows(statement.text) {
        let mut rows = client.load(statement).await?;
        while let Some(row) = rows.try_next().await? {
            reply.rows.push(DieselRow(row));
        }
    } else if statement.values.is_empty() && !statement.is_cached {
        client.batch_execute(statement.text).await?;
    } else {
        reply.changed += client.execute_returning_count(statement).await? as u64;
    }
    Ok(())
}

/// Unlike `sql_query`, this can stay in the connection's cache of prepared statements.
struct DieselStatement<'a> {
    text: &'a str,
    values: Vec<Bind<'a>>,
    is_cached: bool,
}

impl QueryFragment<Pg> for DieselStatement<'_> {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        if !self.is_cached {
            out.unsafe_to_cache_prepared();
        }
        // Diesel writes the placeholders itself. The dialect's are in the same order, and each is used once.
        let mut pieces = self.text.split('$');
        out.push_sql(pieces.next().unwrap_or_default());
        for (piece, value) in pieces.zip(&self.values) {
            match value.0 {
                BoundValue::Bytes(_) => out.push_bind_param::<Binary, _>(value)?,
                BoundValue::Integer(_) => out.push_bind_param::<BigInt, _>(value)?,
                BoundValue::BytesArray(_) => out.push_bind_param::<Array<Binary>, _>(value)?,
                BoundValue::IntegerArray(_) => out.push_bind_param::<Array<BigInt>, _>(value)?,
            }
            out.push_sql(piece.trim_start_matches(|letter: char| letter.is_ascii_digit()));
        }
        Ok(())
    }
}

impl QueryId for DieselStatement<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for DieselStatement<'_> {
    type SqlType = Untyped;
}

/// Keeps records out of Diesel's instrumentation, which prints each parameter.
struct Bind<'a>(BoundValue<'a>);

impl fmt::Debug for Bind<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("_")
    }
}

impl<T> ToSql<T, Pg> for Bind<'_> {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> serialize::Result {
        match &self.0 {
            BoundValue::Bytes(None) => Ok(IsNull::Yes),
            BoundValue::Bytes(Some(bytes)) => ToSql::<Binary, Pg>::to_sql(bytes, out),
            BoundValue::Integer(number) => ToSql::<BigInt, Pg>::to_sql(number, out),
            BoundValue::BytesArray(elements) => ToSql::<Array<Binary>, Pg>::to_sql(elements, out),
            BoundValue::IntegerArray(elements) => ToSql::<Array<BigInt>, Pg>::to_sql(elements, out),
        }
    }
}

#[allow(missing_debug_implementations)]
pub struct DieselRow(<AsyncPgConnection as AsyncConnectionCore>::Row<'static, 'static>);

impl DieselRow {
    fn decode<T: diesel::deserialize::FromSql<S, Pg>, S>(&self, column: usize) -> SqlResult<Option<T>> {
        let field = self.0.get(column).ok_or_else(|| SqlError::other("a row has too few columns"))?;
        field.value().map(T::from_sql).transpose().map_err(|error| SqlError::new(ErrorKind::Undecodable, error))
    }
}

impl ResultRow for DieselRow {
    fn width(&self) -> usize {
        self.0.field_count()
    }

    fn bytes(&self, column: usize) -> SqlResult<Option<Vec<u8>>> {
        self.decode::<_, Binary>(column)
    }

    fn integer(&self, column: usize) -> SqlResult<Option<i64>> {
        self.decode::<_, BigInt>(column)
    }
}

impl From<Error> for SqlError {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::DatabaseError(DatabaseErrorKind::ClosedConnection, _) => ErrorKind::Disconnected,
            Error::DatabaseError(_, details) => {
                details.sqlstate().map_or(ErrorKind::Disconnected, |state| ErrorKind::of_sql_state(state.as_str()))
            }
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
