//! The driver for tokio-postgres, with deadpool-postgres.

use std::ops::Deref;

use deadpool::managed::Manager;
use deadpool_postgres::{ClientWrapper, Pool, StatementCache};
use futures_util::TryStreamExt;
use futures_util::future::join;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, SimpleQueryMessage, SimpleQueryRow, Statement};

use super::clients::{ClientPool, Pooled};
use super::tokio_postgres_loan::{Loan, OwnedTransaction};
use super::{Connection, QueryOutput, ResultRow, Sql};
use crate::store::sql::dialect::BoundValue;
use crate::store::sql::dialect::postgres::FAIL_IN_A_TRANSACTION;
use crate::store::sql::error::{ErrorKind, SqlError, SqlResult};

impl ClientPool for Pool {
    const NAME: &'static str = "tokio-postgres";
    const LIBRARY_SENDS_BEGIN: bool = true;
    type Client = ClientWrapper;
    type Connection = TokioPostgresConnection;

    async fn get(&self) -> SqlResult<Box<dyn Pooled<ClientWrapper>>> {
        Ok(Box::new(Pool::get(self).await.map_err(SqlError::other)?))
    }

    async fn connect(&self, setup: &str) -> SqlResult<ClientWrapper> {
        let mut client = self.manager().create().await?;
        client.batch_execute(setup).await.inspect_err(|_| self.detach(&mut client))?;
        Ok(client)
    }

    fn detach(&self, client: &mut ClientWrapper) {
        self.manager().detach(client);
    }

    fn max_size(&self) -> usize {
        self.status().max_size
    }

    fn is_closed(&self) -> bool {
        Pool::is_closed(self)
    }
}

#[allow(missing_debug_implementations)]
pub struct TokioPostgresConnection {
    /// `None` while the client is in `work`.
    client: Option<Box<dyn Pooled<ClientWrapper>>>,
    work: Option<TokioPostgresTransaction>,
    in_transaction: bool,
}

impl From<Box<dyn Pooled<ClientWrapper>>> for TokioPostgresConnection {
    fn from(client: Box<dyn Pooled<ClientWrapper>>) -> Self {
        Self { client: Some(client), work: None, in_transaction: false }
    }
}

impl TokioPostgresConnection {
    pub(crate) fn transaction(&mut self) -> &mut TokioPostgresTransaction {
        self.work.as_mut().expect("only an open transaction is lent")
    }

    /// Takes the client back from the work, and leaves its transaction open.
    fn client(&mut self) -> SqlResult<&ClientWrapper> {
        if let Some(work) = self.work.take() {
            self.client = Some(work.0.into_client());
        }
        let client = self.client.as_deref().map(Deref::deref);
        client.ok_or_else(|| SqlError::new(ErrorKind::Disconnected, "the transaction did not begin"))
    }

    async fn open(&mut self) -> SqlResult<&deadpool_postgres::Transaction<'_>> {
        let client = self.client.take().ok_or_else(|| SqlError::other("a transaction is open already"))?;
        self.in_transaction = true;
        Ok(self.work.insert(TokioPostgresTransaction(OwnedTransaction::begin(client).await?)).get())
    }

    async fn end(&mut self, sql: &str) -> SqlResult<()> {
        self.client()?.batch_execute(sql).await?;
        self.in_transaction = false;
        Ok(())
    }
}

impl Connection for TokioPostgresConnection {
    type ResultRow = TokioPostgresRow;

    async fn run(&mut self, sql: Sql<'_>) -> SqlResult<QueryOutput<TokioPostgresRow>> {
        // `self.client()` gives up the `Transaction` value, which the work still needs until it has been lent. So go
        // through that value while it exists.
        let (client, cache) = match self.work.as_ref().and_then(|work| work.0.get()) {
            Some(transaction) => (transaction.client(), &transaction.statement_cache),
            None => self.client().map(|client| (&**client, &client.statement_cache))?,
        };
        run(client, Some(cache), sql).await
    }

    async fn end_foreign_transaction(&mut self) -> SqlResult<()> {
        Ok(self.client()?.batch_execute(FAIL_IN_A_TRANSACTION).await?)
    }

    async fn begin(&mut self, sql: &str) -> SqlResult<()> {
        self.in_transaction = true;
        Ok(self.client()?.batch_execute(sql).await?)
    }

    async fn begin_work(&mut self, sql: &str) -> SqlResult<()> {
        Ok(self.open().await?.batch_execute(sql).await?)
    }

    async fn begin_work_and_run(&mut self, begin: &str, sql: Sql<'_>) -> SqlResult<QueryOutput<TokioPostgresRow>> {
        let work = self.open().await?;
        // Each is sent at its first poll, and `join` polls them in this order.
        let (begun, reply) =
            join(work.batch_execute(begin), run(work.client(), Some(&work.statement_cache), sql)).await;
        begun?;
        reply
    }

    async fn commit(&mut self) -> SqlResult<()> {
        self.end("COMMIT").await
    }

    async fn roll_back(&mut self) -> SqlResult<()> {
        if self.in_transaction { self.end("ROLLBACK").await } else { Ok(()) }
    }

    /// A nested transaction borrows the work's, so it has ended when the work has.
    fn transaction_depth(&mut self) -> usize {
        self.in_transaction.into()
    }

    async fn ping(&mut self) -> SqlResult<()> {
        Ok(self.client()?.batch_execute("").await?)
    }

    fn discard(self) {
        if let Some(client) = self.work.map(|work| work.0.into_client()).or(self.client) {
            client.discard();
        }
    }
}

pub(super) async fn run(
    client: &Client,
    cache: Option<&StatementCache>,
    sql: Sql<'_>,
) -> SqlResult<QueryOutput<TokioPostgresRow>> {
    let mut reply = QueryOutput::default();
    match sql {
        Sql::Text(sql) => {
            for message in client.simple_query(&sql).await? {
                match message {
                    SimpleQueryMessage::Row(row) => reply.rows.push(TokioPostgresRow::Text(row)),
                    SimpleQueryMessage::CommandComplete(count) => reply.changed += count,
                    _ => {}
                }
            }
        }
        Sql::Prepared { text, values, named } => {
            let (values, types): (Vec<_>, Vec<_>) = values.iter().map(bind).unzip();
            let mut rows = std::pin::pin!(if let Some(cache) = cache.filter(|_| named) {
                client.query_raw(&cache.prepare_typed(client, &text, &types).await?, values).await?
            } else {
                client.query_typed_raw(&text, values.into_iter().zip(types).collect::<Vec<_>>()).await?
            });
            while let Some(row) = rows.try_next().await? {
                reply.rows.push(TokioPostgresRow::Binary(row));
            }
            reply.changed = rows.rows_affected().unwrap_or_default();
        }
    }
    Ok(reply)
}

/// A tokio-postgres transaction, for [`execute_in_transaction`](crate::Operation::execute_in_transaction),
/// whose closure cannot name a type with a lifetime. Elsewhere, take a `&mut Transaction<'_>`.
///
/// It has the `&self` methods of [`Client`], and `&**tx` is a `GenericClient`.
#[allow(missing_debug_implementations)]
pub struct TokioPostgresTransaction(OwnedTransaction);

impl TokioPostgresTransaction {
    /// Begins a nested transaction, which is a savepoint.
    ///
    /// # Errors
    /// If the server refuses the savepoint.
    pub async fn transaction(&mut self) -> Result<deadpool_postgres::Transaction<'_>, Error> {
        self.0.savepoint().await
    }

    /// Prepares a statement, or takes it from the connection's cache, as deadpool's transaction does.
    ///
    /// # Errors
    /// If the server refuses the statement.
    pub async fn prepare_cached(&self, query: &str) -> Result<Statement, Error> {
        self.get().prepare_cached(query).await
    }

    pub(super) fn get(&self) -> &deadpool_postgres::Transaction<'_> {
        self.0.get().expect("the work gets either this or the transaction in it")
    }

    pub(crate) fn lend(&mut self) -> Loan<'_> {
        self.0.lend()
    }
}

impl Deref for TokioPostgresTransaction {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.get().client()
    }
}

fn bind<'a>(value: &'a BoundValue<'_>) -> (&'a (dyn ToSql + Sync), Type) {
    match value {
        BoundValue::Bytes(bytes) => (bytes, Type::BYTEA),
        BoundValue::Integer(number) => (number, Type::INT8),
        BoundValue::BytesArray(elements) => (elements, Type::BYTEA_ARRAY),
        BoundValue::IntegerArray(elements) => (elements, Type::INT8_ARRAY),
    }
}

#[derive(Debug)]
pub enum TokioPostgresRow {
    Binary(tokio_postgres::Row),
    Text(SimpleQueryRow),
}

fn undecodable(error: impl Into<crate::error::BoxError>) -> SqlError {
    SqlError::new(ErrorKind::Undecodable, error)
}

impl ResultRow for TokioPostgresRow {
    fn width(&self) -> usize {
        match self {
            Self::Binary(row) => row.len(),
            Self::Text(row) => row.len(),
        }
    }

    fn bytes(&self, column: usize) -> SqlResult<Option<Vec<u8>>> {
        let decode = |text: &str| match text.strip_prefix(r"\x") {
            Some(digits) => hex::decode(digits).map_err(undecodable),
            None => Err(SqlError::other("the server's `bytea_output` must be `hex`")),
        };
        match self {
            Self::Binary(row) => row.try_get(column).map_err(undecodable),
            Self::Text(row) => row.try_get(column).map_err(undecodable)?.map(decode).transpose(),
        }
    }

    fn integer(&self, column: usize) -> SqlResult<Option<i64>> {
        match self {
            Self::Binary(row) => row.try_get(column).map_err(undecodable),
            Self::Text(row) => {
                row.try_get(column).map_err(undecodable)?.map(str::parse).transpose().map_err(undecodable)
            }
        }
    }
}

impl From<Error> for SqlError {
    fn from(error: Error) -> Self {
        Self::new(error.code().map_or(ErrorKind::Disconnected, |state| ErrorKind::of_sql_state(state.code())), error)
    }
}
