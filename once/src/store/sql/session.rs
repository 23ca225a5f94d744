//! A `Session`: one connection taken from a pool, with what the store knows of its state. Leases and transactions both
//! send their statements through it.

use std::sync::Arc;
use std::time::Duration;

use self::ConnectionState::{AwaitingReply, Broken, Ready};
use super::dialect::{Dialect, Statement, Statements, Values};
use super::driver::spares::ReturnTime;
use super::driver::{Connection, Driver, QueryOutput, ResultRowOf, Source, Sql, first_integer};
use super::error::{ErrorKind, SqlError, SqlResult, failure};
use crate::background;
use crate::error::{StoreError, StoreResult};

/// Tries at a statement that fails with a deadlock or a serialization failure.
const MAX_STATEMENT_TRIES: usize = 8;
/// The largest record that the store writes. A MySQL server's `max_allowed_packet` may lower it.
const MAX_RECORD: usize = 256 << 20;
/// A record this small is sent without asking for the server's limit first.
const ALWAYS_FITS: usize = 512 << 10;
/// Room in a packet for the statement's other parameters.
const PACKET_OVERHEAD: usize = 1024;
/// How long a transaction of the store's own may sit idle before the server ends it. It bounds how long a stopped
/// process keeps rows locked.
const LONGEST_IDLE: Duration = Duration::from_secs(5);
/// How long the connection of a cancelled call may take to deliver its reply, before it is closed.
const LATE_REPLY_WAIT: Duration = Duration::from_secs(10);

#[allow(missing_debug_implementations)]
pub struct Session<D: Driver> {
    /// `None` only while the session ends.
    connection: Option<D::Connection>,
    pub(super) statements: Arc<Statements>,
    pub(super) state: ConnectionState,
    pub(super) in_transaction: bool,
    /// Whether the last statement was refused for a reason that reconnecting may cure: a fail-over, or rotated
    /// credentials.
    pub(super) may_be_stale: bool,
    /// Whether the connection has settings or locks that the pool's next user must not inherit. If so, dropping the
    /// session closes the connection.
    pub(super) is_altered: bool,
    /// Set if the connection may be kept as a spare.
    return_time: Option<ReturnTime>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ConnectionState {
    Ready,
    AwaitingReply,
    /// The connection has died, leads to a server that is no longer the primary, or is in an unknown state.
    Broken,
}

impl<D: Driver> Session<D> {
    fn on(connection: D::Connection, statements: &Arc<Statements>, return_time: Option<ReturnTime>) -> Self {
        Self {
            connection: Some(connection),
            statements: statements.clone(),
            state: Ready,
            in_transaction: false,
            may_be_stale: false,
            is_altered: false,
            return_time,
        }
    }

    pub(super) async fn open(driver: &D, source: Source, statements: &Arc<Statements>) -> StoreResult<Self> {
        Ok(Self::on(driver.acquire(source).await.map_err(failure)?, statements, None))
    }

    /// Takes one of the store's own connections. Only the store has used it, so it cannot be inside a foreign
    /// transaction.
    pub(super) async fn own(driver: &D, source: Source, statements: &Arc<Statements>) -> StoreResult<Self> {
        let paused = (source == Source::Own).then(|| driver.spares().pause());
        let mut session = Self::open(driver, source, statements).await?;
        session.return_time = paused.map(|_| ReturnTime::of_new_connection());
        session.check_autocommit().await.map(|()| session)
    }

    /// Takes the connection that another call has just used, if there is one. It needs no check.
    pub(super) fn spare(driver: &D, statements: &Arc<Statements>) -> Option<Self> {
        let (connection, return_time) = driver.spares().take()?;
        Some(Self::on(connection, statements, Some(return_time)))
    }

    /// Ends the session, and keeps its connection for the next call if that is safe.
    pub(super) fn keep_as_spare(mut self, driver: &D) {
        if let Some(return_time) = self.return_time
            && self.state == Ready
            && !(self.in_transaction || self.is_altered || self.may_be_stale)
            && let Some(connection) = self.connection.take()
        {
            driver.spares().keep(connection, return_time);
        }
    }

    /// Takes a connection from the application's pool that is alive, outside a transaction and in autocommit mode. Each
    /// one that fails the check is discarded.
    pub(super) async fn checked(driver: &D, statements: &Arc<Statements>) -> StoreResult<Self> {
        let mut discards_left = driver.size();
        loop {
            let mut session = Self::open(driver, Source::Application, statements).await?;
            let Err(error) = session.end_foreign_transaction().await else { return Ok(session) };
            session.state = Broken;
            discards_left = discards_left.checked_sub(1).ok_or(error)?;
        }
    }

    pub(crate) fn connection(&mut self) -> &mut D::Connection {
        self.connection.as_mut().expect("only the end of the session takes the connection")
    }

    /// Rolls back a transaction that the connection's last user left open, as a cancelled `begin()` can, or fails if
    /// the driver cannot. A claim written inside that transaction would never commit, and the work would run again.
    async fn end_foreign_transaction(&mut self) -> StoreResult<()> {
        self.state = AwaitingReply;
        self.connection().end_foreign_transaction().await.map_err(failure)?;
        self.state = Ready;
        self.check_autocommit().await
    }

    async fn check_autocommit(&mut self) -> StoreResult<()> {
        if self.fetch_text(D::Dialect::SELECT_IF_NO_AUTOCOMMIT).await.map_err(failure)?.is_empty() {
            return Ok(());
        }
        Err(StoreError::new("`autocommit` is off, so no record would be committed; turn it on for this pool"))
    }

    pub(super) async fn begin(&mut self, sql: &str) -> SqlResult<()> {
        self.in_transaction = true;
        self.state = AwaitingReply;
        let result = self.connection().begin(sql).await;
        self.note_reply(result)
    }

    pub(super) async fn begin_work(&mut self, sql: &str) -> SqlResult<()> {
        self.in_transaction = true;
        self.state = AwaitingReply;
        let result = self.connection().begin_work(sql).await;
        self.note_reply(result)
    }

    /// Begins the work's transaction and runs `sql` in it, pipelined if the driver can.
    pub(super) async fn begin_work_and_run(
        &mut self,
        begin: &str,
        sql: Sql<'_>,
    ) -> SqlResult<QueryOutput<ResultRowOf<D>>> {
        self.in_transaction = true;
        self.state = AwaitingReply;
        let result = self.connection().begin_work_and_run(begin, sql).await;
        self.note_reply(result)
    }

    pub(super) async fn commit(&mut self) -> SqlResult<()> {
        self.state = AwaitingReply;
        let result = self.connection().commit().await;
        self.note_reply(result)
    }

    /// Rolls back the transaction and any that are nested in it.
    pub(super) async fn roll_back(&mut self) -> SqlResult<()> {
        self.connection().roll_back().await
    }

    /// Runs statements that have no parameters, and gives their rows. Empty text is not sent.
    pub(super) async fn fetch_text(&mut self, sql: impl Into<String>) -> SqlResult<Vec<ResultRowOf<D>>> {
        let sql = sql.into();
        if sql.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.send(Sql::Text(sql)).await?.rows)
    }

    /// Runs a statement, and counts the rows that it changed.
    pub(super) async fn execute(&mut self, statement: &Statement, values: Values<'_>) -> SqlResult<u64> {
        Ok(self.run(statement, values).await?.changed)
    }

    pub(super) async fn run(
        &mut self,
        statement: &Statement,
        values: Values<'_>,
    ) -> SqlResult<QueryOutput<ResultRowOf<D>>> {
        let mut tries = 1;
        loop {
            let result = match sql_of::<D>(&self.statements, statement, values) {
                sql @ Sql::Prepared { named: false, .. } if !self.in_transaction => {
                    self.send_in_a_transaction(sql).await
                }
                sql => self.send(sql).await,
            };
            // A serialization failure or a deadlock undoes a lone statement, which can then run again.
            if !result.as_ref().is_err_and(SqlError::is_conflict) || self.in_transaction || tries == MAX_STATEMENT_TRIES
            {
                return result;
            }
            tries += 1;
        }
    }

    /// An unnamed statement is prepared and executed in separate round trips. The transaction keeps a pooler from
    /// sending the two to different server connections.
    async fn send_in_a_transaction(&mut self, sql: Sql<'_>) -> SqlResult<QueryOutput<ResultRowOf<D>>> {
        self.begin(&format!("{}; {}", D::Dialect::BEGIN_SHORT, D::Dialect::end_if_idle(LONGEST_IDLE))).await?;
        let reply = self.send(sql).await?;
        self.commit().await?;
        self.in_transaction = false;
        Ok(reply)
    }

    async fn send(&mut self, sql: Sql<'_>) -> SqlResult<QueryOutput<ResultRowOf<D>>> {
        self.state = AwaitingReply;
        let result = self.connection().run(sql).await;
        self.note_reply(result)
    }

    fn note_reply<T>(&mut self, result: SqlResult<T>) -> SqlResult<T> {
        self.state = if result.as_ref().is_err_and(SqlError::breaks_the_connection) { Broken } else { Ready };
        self.may_be_stale = result.as_ref().is_err_and(SqlError::may_be_stale);
        result
    }

    /// Returns whether a row was inserted. An existing key is no error.
    pub(super) async fn insert(&mut self, statement: &Statement, values: Values<'_>) -> SqlResult<bool> {
        match self.execute(statement, values).await {
            Err(error) if error.kind == ErrorKind::Duplicate => Ok(false),
            result => Ok(result? > 0),
        }
    }

    /// Whether the server accepts a record of this size. MySQL drops the connection if a statement is too large.
    pub(super) async fn fits(&mut self, record: &[u8]) -> StoreResult<bool> {
        if record.len() <= ALWAYS_FITS {
            return Ok(true);
        }
        let rows = self.fetch_text(D::Dialect::SELECT_MAX_PACKET).await.map_err(failure)?;
        let max_packet = first_integer(&rows).map_err(failure)?;
        Ok(record.len() <= MAX_RECORD && max_packet.is_none_or(|max| (record.len() + PACKET_OVERHEAD) as i64 <= max))
    }
}

/// With prepared statements turned off, values are written into the text. A record or an input is still bound as a
/// parameter, because libraries log the text.
pub(super) fn sql_of<'a, D: Driver>(statements: &Statements, statement: &Statement, values: Values<'a>) -> Sql<'a> {
    match statements.are_prepared {
        false if !values.has_payload() => Sql::Text(statement.inlined::<D::Dialect>(values)),
        named => Sql::Prepared { text: statements.text_to_prepare(statement), values: statement.bind(values), named },
    }
}

impl<D: Driver> Drop for Session<D> {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        if self.in_transaction || self.is_altered || (self.state == Broken && !D::Dialect::IS_EMBEDDED) {
            connection.discard();
        } else if self.state == AwaitingReply
            && !D::Dialect::IS_EMBEDDED
            && let Ok(runtime) = background::runtime()
        {
            // The call was cancelled before its reply came. The pool would wait for that reply without a limit, so wait
            // here, and close the connection only if the reply is too late.
            runtime.spawn(async move {
                if !matches!(tokio::time::timeout(LATE_REPLY_WAIT, connection.ping()).await, Ok(Ok(()))) {
                    connection.discard();
                }
            });
        }
    }
}
