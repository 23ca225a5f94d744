//! Taking a connection and beginning the work's transaction, unless the key has a record.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use tokio::sync::{Mutex, Semaphore};

use super::lock::{Lookup, lock_and_look_up};
use super::open::{LocalLocks, SqlTransaction};
use crate::background;
use crate::error::StoreResult;
use crate::format::RecordId;
use crate::store::sql::TableStore;
use crate::store::sql::dialect::{CompleteCall, Dialect};
use crate::store::sql::driver::{Driver, Source};
use crate::store::sql::session::Session;
use crate::store::transaction::{BeginOptions, Begun, OpenTransaction, TransactionStore};
use crate::store::{Found, Store};

/// How long a keyed transaction waits for a connection before it looks for a record on another.
const POOL_WAIT: Duration = Duration::from_millis(100);

impl<D: Driver> TransactionStore for TableStore<D> {
    const NAME: &'static str = D::NAME;
    type Open = SqlTransaction<D>;

    // This is no `async fn`, so that the signature states `Send`. A user's crate would otherwise have to prove `Send`
    // through the driver's futures, which can exceed the compiler's recursion limit.
    fn begin(
        &self,
        id: Option<RecordId>,
        options: BeginOptions,
    ) -> impl Future<Output = StoreResult<Begun<Self::Open>>> + Send {
        self.begin_or_replay(id, options)
    }

    fn unattended_connections(&self) -> &Arc<Semaphore> {
        &self.local.unattended_connections
    }
}

impl<D: Driver> TableStore<D> {
    async fn begin_or_replay(
        &self,
        id: Option<RecordId>,
        options: BeginOptions,
    ) -> StoreResult<Begun<SqlTransaction<D>>> {
        if id.is_some_and(|id| self.local.running.lock().contains(&id)) {
            return Ok((None, None));
        }
        let open = pin!(async {
            match self.open(id, options, D::Dialect::BEGIN_CHECKS_CONNECTION).await {
                // The connection may have been dead, or inside a transaction. Try again on one that is checked first.
                Err(_) if D::Dialect::BEGIN_CHECKS_CONNECTION => Box::pin(self.open(id, options, false)).await,
                opened => opened,
            }
        });
        // A replay should not wait for SQLite's write lock, nor for a pool that slow work has filled. So the key is
        // also read on one of the store's own connections: at once on SQLite, and after a short wait elsewhere.
        let first = if D::Dialect::IS_EMBEDDED {
            Either::Right((self.finished_or_running(id).await, open))
        } else {
            // `open` is still polled during the read. Behind a pooler it may hold the server connection that the read
            // is waiting for.
            let wait = tokio::time::sleep(POOL_WAIT.min(options.timeout / 4));
            match select(open, pin!(wait.then(|()| self.finished_or_running(id)))).await {
                Either::Left((opened, _)) => Either::Left(opened),
                Either::Right(read) => Either::Right(read),
            }
        };
        let (mut transaction, Lookup { is_locked, mut found, may_have_row }) = match first {
            Either::Left(opened) => opened?,
            Either::Right((Ok(None), open)) => open.await?,
            Either::Right((found, _)) => return Ok((found?, None)),
        };
        found.iter_mut().for_each(|found| self.apply_heartbeat(found));
        if !is_locked || found.as_ref().is_some_and(|found| found.record.is_some()) {
            transaction.end().await;
            return Ok((found, None));
        }
        transaction.may_have_row = may_have_row;
        self.local.running.lock().extend(id);
        transaction.locks.iter_mut().for_each(|locks| locks.running = id);
        Ok((found, Some(transaction)))
    }

    async fn finished_or_running(&self, id: Option<RecordId>) -> StoreResult<Option<Found>> {
        let Some(id) = id else { return Ok(None) };
        Ok(self.read(&id).await?.map(|stored| stored.found).filter(|found| found.record.is_some() || !found.is_due()))
    }

    /// `None` if the database has no functions.
    async fn complete_call(&self) -> StoreResult<Option<Arc<CompleteCall>>> {
        let Some(functions) = &self.statements.functions else { return Ok(None) };
        let known = self.statements.complete_call.lock().clone();
        match known {
            Some(call) => Ok(Some(call)),
            None => {
                Box::pin(async { self.application_session().await?.require_functions(functions).await.map(Some) }).await
            }
        }
    }

    /// Takes a connection and begins a transaction.
    async fn open(
        &self,
        id: Option<RecordId>,
        options: BeginOptions,
        skips_connection_check: bool,
    ) -> StoreResult<(SqlTransaction<D>, Lookup)> {
        let _writer = if D::Dialect::IS_EMBEDDED { Some(self.local.writer.clone().lock_owned().await) } else { None };
        let locks = Some(LocalLocks { store: self.clone(), running: None, _writer, _guard: None });
        if !self.statements.has_schema.load(Relaxed) {
            self.application_session().await?.require_schema().await?;
        }
        let complete_call = if id.is_some() { self.complete_call().await? } else { None };
        let session = if skips_connection_check {
            Session::open(&self.local.driver, Source::Work, &self.statements).await
        } else {
            self.application_session().await
        };
        let session = Arc::new(Mutex::new(session?));
        let transaction =
            SqlTransaction { session, id, timeout: options.timeout, complete_call, may_have_row: true, locks };
        let with_savepoint = options.may_undo_work || !transaction.function_checks_all();
        let begin = async move {
            let lookup =
                lock_and_look_up(&mut *transaction.session.lock().await, id.as_ref(), &options, with_savepoint).await?;
            Ok((transaction, lookup))
        };
        let abandoned = async |begun: StoreResult<(SqlTransaction<D>, _)>| {
            if let Ok((transaction, _)) = begun {
                transaction.end().await;
            }
        };
        background::finish_anyway(options.lease, begin, abandoned).await
    }
}
