//! Saving a job through a connection that the application has borrowed, inside its transaction.

use std::sync::Arc;

use super::TableStore;
use super::connections::on_own_connection;
use super::dialect::{Dialect, JobFunction, OUTBOX_AGE, Statement, Values};
use super::driver::borrowed::Borrowed;
use super::driver::{Driver, QueryOutput, ResultRow, ResultRowOf};
use super::error::{ErrorKind, SqlResult, failure};
use super::reads::decode_found;
use super::session::{Session, sql_of};
use crate::error::{ConfigError, StoreResult};
use crate::store::outbox::{JobRow, JobTransaction, Outbox, Saved};
use crate::store::{Found, Store, within};

#[diagnostic::do_not_recommend]
impl<B: Borrowed> JobTransaction for B {
    type Store = TableStore<B::Driver>;
}

impl<B: Borrowed> Outbox<B> for TableStore<B::Driver> {
    async fn save_job(&self, transaction: &mut B, job: &JobRow) -> StoreResult<Saved> {
        let values = Values {
            owner: job.replaces.as_ref().map(|owner| &owner.as_bytes()[..]),
            input: Some(&job.input),
            backdated_by: OUTBOX_AGE,
            ..Values::id(&job.id).with_row(&job.row)
        };
        if self.statements.job_function.is_some() {
            self.save_by_function(transaction, job, values).await
        } else {
            self.save_by_statements(transaction, job, values).await
        }
    }
}

impl<D: Driver> TableStore<D> {
    async fn save_by_function(
        &self,
        transaction: &mut impl Borrowed<Driver = D>,
        job: &JobRow,
        values: Values<'_>,
    ) -> StoreResult<Saved> {
        let misconfigured = |problem| Ok(Saved::Misconfigured(ConfigError::new("in_transaction", problem)));
        let name = || format!("`{}_save_job_v1`", self.statements.table);
        let Some(call) = within(job.timeout, self.job_call()).await? else {
            return misconfigured(format!(
                "the function {} is missing or not granted to this user; call `migrate()` on the store or run \
                 `once migrate`, as a user that may create functions, and grant EXECUTE",
                name()
            ));
        };
        let found = match self.run_in(transaction, &call, values).await {
            Ok(reply) => first_found(&reply)?,
            Err(error) if error.kind == ErrorKind::Denied => {
                self.statements.doubt_schema_after(&error);
                return misconfigured(format!(
                    "the transaction must be in the store's database, and its role needs EXECUTE on {} and USAGE on \
                     its schema: {}",
                    name(),
                    error.source
                ));
            }
            Err(error) => return Err(failure(error)),
        };
        Ok(match found {
            Some(found) if found.row.owner == job.row.owner => Saved::Inserted,
            Some(found) => Saved::Exists(Some(found)),
            None => Saved::Exists(self.committed(job).await?),
        })
    }

    /// MySQL locks a row that an insert or an update meets until the commit, which would stop a running job's renewals.
    /// So each write is made only if no live key has been committed.
    async fn save_by_statements(
        &self,
        transaction: &mut impl Borrowed<Driver = D>,
        job: &JobRow,
        values: Values<'_>,
    ) -> StoreResult<Saved> {
        for write in [&self.statements.insert, &self.statements.overwrite] {
            // SQLite's transaction sees every key. A database in memory has no other connection to ask.
            let committed = if D::Dialect::IS_EMBEDDED { None } else { self.committed(job).await? };
            if let Some(found) = committed.filter(|found| Some(found.row.owner) != job.replaces) {
                return Ok(Saved::Exists(Some(found)));
            }
            match self.run_in(transaction, write, values).await {
                Ok(reply) if reply.changed > 0 => return Ok(Saved::Inserted),
                Err(error) if error.kind != ErrorKind::Duplicate => return Err(failure(error)),
                _ => {}
            }
        }
        let reply = self.run_in(transaction, &self.statements.lookup, values).await.map_err(failure)?;
        first_found(&reply).map(Saved::Exists)
    }

    async fn run_in(
        &self,
        transaction: &mut impl Borrowed<Driver = D>,
        statement: &Statement,
        values: Values<'_>,
    ) -> SqlResult<QueryOutput<ResultRowOf<D>>> {
        transaction.run(sql_of::<D>(&self.statements, statement, values)).await
    }

    /// The key as other transactions have left it, whatever this one's snapshot shows.
    async fn committed(&self, job: &JobRow) -> StoreResult<Option<Found>> {
        Ok(within(job.timeout, self.read(&job.id)).await?.map(|stored| stored.found))
    }

    /// `None` if the database has no job function. Only its presence is remembered, since it may be created at any time.
    pub(super) async fn job_call(&self) -> StoreResult<Option<Arc<Statement>>> {
        let known = self.statements.job_call.lock().clone();
        let (None, Some(function)) = (&known, &self.statements.job_function) else { return Ok(known) };
        let call =
            on_own_connection!(self, Own, |session| async { session.find(function).await.map_err(failure) }).await?;
        self.statements.job_call.lock().clone_from(&call);
        Ok(call)
    }
}

impl<D: Driver> Session<D> {
    async fn find(&mut self, function: &JobFunction) -> SqlResult<Option<Arc<Statement>>> {
        let Some(row) = self.fetch_text(&function.select_settings).await?.pop() else { return Ok(None) };
        let schema = row.bytes(0)?.and_then(|name| String::from_utf8(name).ok());
        let (role, search_path) = (row.bytes(1)?.unwrap_or_default(), row.bytes(2)?.unwrap_or_default());
        Ok(Some(Arc::new(function.call::<D::Dialect>(schema.as_deref(), &role, &search_path))))
    }
}

fn first_found(reply: &QueryOutput<impl ResultRow>) -> StoreResult<Option<Found>> {
    reply.rows.first().map(decode_found).transpose().map_err(failure)
}
