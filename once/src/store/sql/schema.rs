//! Bringing the tables to the one schema that the store uses, and refusing any other.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::TableStore;
use super::dialect::{ADDED_COLUMNS, Dialect, journal_table};
use super::driver::{Driver, Source};
use super::error::{SqlError, SqlResult, failure};
use super::session::{ConnectionState, Session};
use crate::error::{StoreError, StoreResult};

const LOCK_POLL: Duration = Duration::from_millis(25);

impl<D: Driver> Session<D> {
    async fn finds(&mut self, select: &str) -> SqlResult<bool> {
        Ok(!self.fetch_text(select).await?.is_empty())
    }

    /// What keeps the store from using its tables.
    pub(super) async fn schema_problem(&mut self) -> SqlResult<Option<String>> {
        let table = self.statements.table.clone();
        let [.., last_added] = ADDED_COLUMNS;
        for (table, column) in [(table.clone(), last_added), (journal_table(&table), "entry_number")] {
            if !self.finds(&D::Dialect::select_column(&table, column)).await? {
                return Ok(Some(format!(
                    "the table `{table}` is missing, out of date, or not granted to this user; call `migrate()` on the \
                     store or run `once migrate`, and grant SELECT, INSERT, UPDATE and DELETE"
                )));
            }
        }
        Ok(None)
    }

    /// Asks each time until the schema is seen, since another instance may migrate it.
    pub(super) async fn require_schema(&mut self) -> StoreResult<()> {
        if !self.statements.has_schema.load(Relaxed) {
            if let Some(problem) = self.schema_problem().await.map_err(failure)? {
                // The credentials may have been rotated since this connection was opened.
                self.may_be_stale = true;
                return Err(StoreError::unsupported(problem));
            }
            self.statements.has_schema.store(true, Relaxed);
        }
        Ok(())
    }

    /// A statement's error, or its cause if a table or a grant has gone since the schema was seen.
    pub(super) async fn explain(&mut self, error: SqlError) -> StoreError {
        if error.is_read_only() {
            return StoreError::not_applied(error.source);
        }
        if error.is_from_server() && self.state == ConnectionState::Ready && !self.in_transaction {
            self.statements.has_schema.store(false, Relaxed);
            if let Err(problem) = self.require_schema().await {
                return problem;
            }
            self.may_be_stale = error.may_be_stale();
        }
        failure(error)
    }

    /// Begins a transaction in which no other instance migrates. It polls, because a statement that waited
    /// for the lock would in turn hold up the index that the lock's holder is building.
    async fn lock_migrations(&mut self) -> SqlResult<()> {
        loop {
            self.begin(D::Dialect::BEGIN_SOON).await?;
            if !self.finds(D::Dialect::SELECT_IF_MIGRATIONS_ARE_LOCKED).await? {
                return Ok(());
            }
            self.unlock_migrations().await?;
            tokio::time::sleep(LOCK_POLL).await;
        }
    }

    async fn unlock_migrations(&mut self) -> SqlResult<()> {
        self.commit().await?;
        self.in_transaction = false;
        Ok(())
    }

    /// Runs `statements` unless `is_done` gives a row.
    async fn upgrade(&mut self, is_done: &str, statements: &[String]) -> SqlResult<()> {
        if self.finds(is_done).await? {
            return Ok(());
        }
        for statement in statements {
            // MySQL commits before it changes a table, so there another instance may have been first.
            if let Err(error) = self.fetch_text(statement).await {
                return self.finds(is_done).await.unwrap_or(false).then_some(()).ok_or(error);
            }
        }
        Ok(())
    }
}

impl<D: Driver> TableStore<D> {
    pub(super) fn schema(&self) -> String {
        D::Dialect::schema(&self.statements.table) + &D::Dialect::journal_schema(&journal_table(&self.statements.table))
    }

    /// Each step is atomic and checks whether it is needed, so a migration that was interrupted goes on where it stopped.
    pub(super) async fn migrate(&self) -> StoreResult<()> {
        let (table, journal) = (&self.statements.table, journal_table(&self.statements.table));
        let mut upgrades = vec![
            (D::Dialect::select_column(table, "lease_until"), D::Dialect::schema(table)),
            (D::Dialect::select_column(&journal, "entry_number"), D::Dialect::journal_schema(&journal)),
        ];
        for (column, kind) in ADDED_COLUMNS.into_iter().zip(D::Dialect::ADDED_TYPES) {
            let add = format!("ALTER TABLE {} ADD COLUMN {column} {kind}", D::Dialect::quoted(table));
            upgrades.push((D::Dialect::select_column(table, column), add));
        }
        let mut session = self.session().await?;
        for (is_done, statement) in upgrades {
            if !session.finds(&is_done).await.map_err(failure)? {
                session.lock_migrations().await.map_err(failure)?;
                session.upgrade(&is_done, &[statement]).await.map_err(failure)?;
                // A table of this name may be another's, with other columns. It must be left as it is.
                if !session.finds(&is_done).await.map_err(failure)? {
                    return Err(StoreError::unsupported(format!(
                        "`{table}` is not this store's table, or is not granted to this user"
                    )));
                }
                session.unlock_migrations().await.map_err(failure)?;
            }
        }
        let (is_done, statements) = D::Dialect::due_index(table);
        if !session.finds(&is_done).await.map_err(failure)? {
            session.lock_migrations().await.map_err(failure)?;
            // An index is built without blocking writes only outside a transaction.
            let mut builder = if D::Dialect::IS_EMBEDDED { None } else { Some(self.own_session(Source::Own).await?) };
            builder.as_mut().unwrap_or(&mut session).upgrade(&is_done, &statements).await.map_err(failure)?;
            session.unlock_migrations().await.map_err(failure)?;
        }
        session.require_schema().await
    }
}
