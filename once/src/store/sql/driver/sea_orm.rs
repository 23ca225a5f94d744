//! The driver for SeaORM. Its pool is sqlx's, so only the work's transaction goes through SeaORM itself.

use sea_orm::sea_query::{ArrayType, Value as OrmValue};
use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseConnectionType, DatabaseTransaction, DbBackend, DbErr, QueryResult,
    RuntimeErr, Statement, TransactionTrait,
};
use sqlx::Postgres;
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgRow;
use tokio::sync::OwnedSemaphorePermit;

use super::spares::Spares;
use super::sqlx::{Sqlx, error_kind};
use super::{Connection, Driver, QueryOutput, ResultRow, Source, Sql};
use crate::background;
use crate::error::ConfigError;
use crate::store::sql::dialect::BoundValue;
use crate::store::sql::dialect::postgres::{self, each_statement, gives_rows};
use crate::store::sql::error::{ErrorKind, SqlError, SqlResult};

const NOT_POSTGRES: &str = "a `SeaOrmStore` needs a `DatabaseConnection` to PostgreSQL";

#[derive(Debug)]
pub struct SeaOrm {
    database: DatabaseConnection,
    /// `None` if the database is of another kind.
    pools: Option<Sqlx<Postgres>>,
    spares: Spares<SeaOrmConnection>,
}

impl SeaOrm {
    pub(crate) fn new(database: DatabaseConnection) -> Self {
        let is_postgres = matches!(database.inner, DatabaseConnectionType::SqlxPostgresPoolConnection(_));
        Self {
            pools: is_postgres.then(|| Sqlx::new(database.get_postgres_connection_pool().clone())),
            database,
            spares: Spares::default(),
        }
    }
}

impl Driver for SeaOrm {
    const NAME: &'static str = "SeaORM";
    const LIBRARY_SENDS_BEGIN: bool = true;
    type Dialect = postgres::Postgres;
    type Connection = SeaOrmConnection;

    fn on_same_pool(&self) -> Self {
        Self::new(self.database.clone())
    }

    async fn acquire(&self, source: Source) -> SqlResult<SeaOrmConnection> {
        let pools = self.pools.as_ref().ok_or_else(|| SqlError::other(NOT_POSTGRES))?;
        let (held, permit) = match source {
            // SeaORM takes a connection itself in `begin_work`, so only the permit is taken here.
            Source::Work => (Held::Nothing, pools.application.queue.permit().await),
            _ => (Held::Pooled(pools.acquire(source).await?), None),
        };
        Ok(SeaOrmConnection {
            database: self.database.clone(),
            held,
            permit,
            was_lent: false,
            lost_its_transaction: false,
        })
    }

    fn spares(&self) -> &Spares<SeaOrmConnection> {
        &self.spares
    }

    fn size(&self) -> u32 {
        self.pools.as_ref().map_or(0, Driver::size)
    }

    fn max_size(&self) -> usize {
        self.pools.as_ref().map_or(0, Driver::max_size)
    }

    fn own_size(&self) -> u32 {
        self.pools.as_ref().map_or(0, Driver::own_size)
    }

    fn is_closed(&self) -> bool {
        self.pools.as_ref().is_none_or(Driver::is_closed)
    }

    fn config_error(&self) -> Option<ConfigError> {
        self.pools.is_none().then(|| ConfigError::new("store", NOT_POSTGRES))
    }
}

#[derive(Debug)]
pub struct SeaOrmConnection {
    database: DatabaseConnection,
    held: Held,
    /// The permit of the pool's queue, held until the work's transaction has its connection.
    permit: Option<OwnedSemaphorePermit>,
    was_lent: bool,
    lost_its_transaction: bool,
}

#[derive(Debug)]
enum Held {
    Nothing,
    Pooled(PoolConnection<Postgres>),
    Transaction(DatabaseTransaction),
}

impl SeaOrmConnection {
    pub(crate) fn transaction(&mut self) -> &mut DatabaseTransaction {
        self.was_lent = true;
        match &mut self.held {
            Held::Transaction(transaction) => transaction,
            _ => unreachable!("only an open transaction is lent"),
        }
    }

    fn take(&mut self) -> Held {
        std::mem::replace(&mut self.held, Held::Nothing)
    }

    fn pooled(&mut self) -> SqlResult<&mut PoolConnection<Postgres>> {
        match &mut self.held {
            Held::Pooled(connection) => Ok(connection),
            _ => Err(SqlError::other("this needs a connection outside a transaction")),
        }
    }
}

impl Connection for SeaOrmConnection {
    const READS_ROWS_OF_SEVERAL_STATEMENTS: bool = false;
    const COUNTS_NESTED_TRANSACTIONS: bool = false;
    type ResultRow = SeaOrmRow;

    async fn run(&mut self, sql: Sql<'_>) -> SqlResult<QueryOutput<SeaOrmRow>> {
        if let Held::Transaction(transaction) = &self.held {
            return Ok(run_in(transaction, sql).await?);
        }
        // At the higher isolation levels, a lookup comes before the transaction.
        if self.permit.is_some() && matches!(self.held, Held::Nothing) {
            self.held = Held::Pooled(self.database.get_postgres_connection_pool().acquire().await?);
        }
        let QueryOutput { changed, rows } = self.pooled()?.run(sql).await?;
        Ok(QueryOutput { changed, rows: rows.into_iter().map(|row| SeaOrmRow(row.into())).collect() })
    }

    async fn end_foreign_transaction(&mut self) -> SqlResult<()> {
        self.pooled()?.end_foreign_transaction().await
    }

    async fn begin(&mut self, sql: &str) -> SqlResult<()> {
        self.pooled()?.begin(sql).await
    }

    async fn begin_work(&mut self, sql: &str) -> SqlResult<()> {
        self.held = Held::Nothing;
        let transaction = self.database.begin().await?;
        self.permit = None;
        if let Err(error) = transaction.execute_unprepared(sql).await {
            // The connection's last user may have left a transaction open. SeaORM has then only made a savepoint, and
            // dropping `transaction` would not end the outer one. After a plain `ROLLBACK` the drop's own rollback
            // fails, so the pool closes the connection.
            let _ = transaction.execute_unprepared("ROLLBACK").await;
            return Err(error.into());
        }
        self.held = Held::Transaction(transaction);
        Ok(())
    }

    async fn commit(&mut self) -> SqlResult<()> {
        if let Held::Pooled(connection) = &mut self.held {
            return connection.commit().await;
        }
        match self.take() {
            Held::Transaction(transaction) => Ok(transaction.commit().await?),
            _ => Err(SqlError::other("no transaction is open")),
        }
    }

    async fn roll_back(&mut self) -> SqlResult<()> {
        if let Held::Pooled(connection) = &mut self.held {
            return connection.roll_back().await;
        }
        if let Held::Transaction(transaction) = self.take() {
            self.lost_its_transaction = self.was_lent && undo_every_level(&transaction).await;
            transaction.rollback().await?;
        }
        Ok(())
    }

    fn lost_its_transaction(&self) -> bool {
        self.lost_its_transaction
    }

    /// SeaORM does not expose its depth, so its transaction counts as 1. A nested one that the work left open still
    /// fails the commit, because releasing the store's savepoint has removed the nested one's too.
    fn transaction_depth(&mut self) -> usize {
        match &mut self.held {
            Held::Nothing => 0,
            Held::Pooled(connection) => connection.transaction_depth(),
            Held::Transaction(_) => 1,
        }
    }

    async fn ping(&mut self) -> SqlResult<()> {
        self.pooled()?.ping().await
    }

    /// SeaORM has no way to close a transaction's connection. So the transaction is rolled back in the background,
    /// after any statement that is still running.
    fn discard(self) {
        match self.held {
            Held::Nothing => {}
            Held::Pooled(connection) => connection.discard(),
            Held::Transaction(transaction) => {
                let rollback = async move {
                    if self.was_lent {
                        undo_every_level(&transaction).await;
                    }
                    transaction.rollback().await
                };
                drop(background::runtime().map(|runtime| runtime.spawn(rollback)));
            }
        }
    }
}

/// Rolls back every level of the transaction. If a nested transaction outlives the work, SeaORM's rollback undoes only
/// that level, and whoever holds the nested one could still commit the rest.
///
/// Returns whether statements may have committed by themselves. When a nested `begin` fails or is
/// cancelled, SeaORM rolls back the whole transaction, and nothing stops the work's later statements.
async fn undo_every_level(transaction: &DatabaseTransaction) -> bool {
    const NO_ACTIVE_TRANSACTION: &str = "25P01";
    // After a failed nested `begin`, the next statement gets the error of the rollback that SeaORM queued. If that
    // statement is this one, the work sent nothing in between, so nothing has committed by itself.
    let Err(DbErr::Exec(RuntimeErr::SqlxError(error))) = transaction.execute_unprepared("ROLLBACK AND CHAIN").await
    else {
        return false;
    };
    let state = error.as_database_error().and_then(|error| error.code());
    // The server has no transaction. If the work sent its own `COMMIT` or `ROLLBACK`, sqlx still counts one as open, so
    // `begin` sends `SAVEPOINT` and fails. If `begin` succeeds, it was SeaORM that ended the transaction.
    state.is_some_and(|state| state == NO_ACTIVE_TRANSACTION) && transaction.begin().await.is_ok()
}

pub(super) async fn run_in(transaction: &DatabaseTransaction, sql: Sql<'_>) -> Result<QueryOutput<SeaOrmRow>, DbErr> {
    let mut reply = QueryOutput::default();
    let statements = match sql {
        Sql::Text(sql) => each_statement(&sql).map(|text| Statement::from_string(DbBackend::Postgres, text)).collect(),
        Sql::Prepared { text, values, .. } => {
            vec![Statement::from_sql_and_values(DbBackend::Postgres, &*text, values.into_iter().map(bind))]
        }
    };
    for statement in statements {
        if gives_rows(&statement.sql) {
            reply.rows.extend(transaction.query_all_raw(statement).await?.into_iter().map(SeaOrmRow));
        } else if statement.values.is_none() {
            reply.changed += transaction.execute_unprepared(&statement.sql).await?.rows_affected();
        } else {
            reply.changed += transaction.execute_raw(statement).await?.rows_affected();
        }
    }
    Ok(reply)
}

fn bind(value: BoundValue<'_>) -> OrmValue {
    let array = |kind, elements| OrmValue::Array(kind, Some(Box::new(elements)));
    match value {
        BoundValue::Bytes(bytes) => bytes.map(<[u8]>::to_vec).into(),
        BoundValue::Integer(number) => number.into(),
        BoundValue::BytesArray(elements) => array(ArrayType::Bytes, elements.into_iter().map(Into::into).collect()),
        BoundValue::IntegerArray(elements) => array(ArrayType::BigInt, elements.into_iter().map(Into::into).collect()),
    }
}

#[derive(Debug)]
pub struct SeaOrmRow(QueryResult);

impl SeaOrmRow {
    fn row(&self) -> SqlResult<&PgRow> {
        self.0.try_as_pg_row().ok_or_else(|| SqlError::other(NOT_POSTGRES))
    }
}

impl ResultRow for SeaOrmRow {
    fn width(&self) -> usize {
        self.row().map_or(0, ResultRow::width)
    }

    fn bytes(&self, column: usize) -> SqlResult<Option<Vec<u8>>> {
        self.row()?.bytes(column)
    }

    fn integer(&self, column: usize) -> SqlResult<Option<i64>> {
        self.row()?.integer(column)
    }
}

impl From<DbErr> for SqlError {
    fn from(error: DbErr) -> Self {
        let kind = match &error {
            DbErr::Conn(RuntimeErr::SqlxError(error))
            | DbErr::Exec(RuntimeErr::SqlxError(error))
            | DbErr::Query(RuntimeErr::SqlxError(error)) => error_kind(error),
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
