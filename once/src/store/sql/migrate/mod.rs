//! Changing the tables while other instances use them.

mod upgrade;

use std::time::Duration;

use self::upgrade::Upgrade;
use super::TableStore;
use super::dialect::Dialect;
use super::driver::{Driver, Source};
use super::error::{SqlResult, failure};
use super::session::Session;
use crate::error::{StoreError, StoreResult};

const LOCK_POLL: Duration = Duration::from_millis(25);

impl<D: Driver> TableStore<D> {
    /// Each upgrade checks whether it is needed, so a migration that was interrupted goes on where it stopped.
    pub(super) async fn migrate(&self) -> StoreResult<()> {
        let mut session = self.session().await?;
        for upgrade in Upgrade::all::<D::Dialect>(&self.statements.table) {
            if !session.finds(&upgrade.is_done).await.map_err(failure)? {
                self.upgrade(&mut session, &upgrade).await?;
            }
        }
        session.require_schema().await
    }

    async fn upgrade(&self, session: &mut Session<D>, upgrade: &Upgrade) -> StoreResult<()> {
        session.lock_migrations().await.map_err(failure)?;
        if !session.finds(&upgrade.is_done).await.map_err(failure)? {
            // An index is built without blocking writes only outside a transaction.
            let needs_builder = upgrade.is_index && !D::Dialect::IS_EMBEDDED;
            let mut builder = if needs_builder { Some(self.own_session(Source::Own).await?) } else { None };
            let result = upgrade.apply(builder.as_mut().unwrap_or(session)).await;
            // MySQL commits before it changes a table, so there another instance may have been first.
            if !session.finds(&upgrade.is_done).await.unwrap_or(false) {
                return Err(result.map_or_else(failure, |()| StoreError::unsupported(upgrade.problem())));
            }
        }
        session.unlock_migrations().await.map_err(failure)
    }
}

impl<D: Driver> Session<D> {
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
}
