//! Changing the tables while other instances use them.
//!
//! While an `ALTER TABLE` waits for its table's lock, every other statement on the table queues behind it. So a change
//! has a short lock timeout, and is tried again after a pause. The migration lock is held during the pause, so that no
//! other instance blocks the table with a try of its own.

mod blockers;
mod builder;
mod lock;
mod upgrade;

use std::time::Duration;

use self::builder::IndexBuilder;
use self::upgrade::Upgrade;
use super::TableStore;
use super::dialect::Dialect;
use super::driver::{Driver, Source};
use super::error::{ErrorKind, SqlError, SqlResult, failure};
use super::session::Session;
use crate::error::{StoreError, StoreResult};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// How a try at an upgrade ended.
enum UpgradeOutcome {
    Done,
    /// It gave up waiting for another transaction.
    Blocked(SqlError),
    /// The index build hit a timeout that cannot be lifted behind a pooler, without having waited for another
    /// transaction.
    TooSlow,
    Failed(SqlError),
    /// Its statements succeeded, but the table, column or index is still missing.
    NoEffect,
}

impl<D: Driver> TableStore<D> {
    /// Each upgrade checks whether it is needed, so a migration that was interrupted goes on where it stopped.
    pub(super) async fn migrate(&self) -> StoreResult<()> {
        let mut session = self.application_session().await?;
        for upgrade in Upgrade::all::<D::Dialect>(&self.statements.table) {
            if !session.gives_a_row(&upgrade.is_done).await.map_err(failure)? {
                self.upgrade(&mut session, &upgrade).await?;
            }
        }
        session.require_schema().await
    }

    async fn upgrade(&self, session: &mut Session<D>, upgrade: &Upgrade) -> StoreResult<()> {
        let adds = &upgrade.adds;
        tracing::info!(adds, "migrating");
        let mut builder = None;
        if let Some(sql) = D::Dialect::CONCURRENT_BUILD.filter(|_| upgrade.is_index) {
            let own = self.own_session(Source::Own).await?;
            builder = Some(IndexBuilder::new(own, session, &sql).await.map_err(failure)?);
        }
        let mut pause = Duration::ZERO;
        loop {
            if session.lock_migrations().await.map_err(failure)? {
                pause = pause.max(FIRST_PAUSE);
            }
            let outcome = self.try_upgrade(session, builder.as_mut(), upgrade, pause).await.map_err(failure)?;
            let ended = match outcome {
                UpgradeOutcome::Done => session.commit_migration().await,
                _ => session.roll_back_migration().await,
            };
            match outcome {
                UpgradeOutcome::Done => return ended.map_err(failure),
                UpgradeOutcome::Blocked(error) => {
                    ended.map_err(failure)?;
                    tracing::warn!(
                        adds,
                        error = %error.source,
                        "the migration waits for open transactions that use the table, and will try again"
                    );
                }
                UpgradeOutcome::TooSlow => {
                    return Err(StoreError::unsupported(format!(
                        "the server stopped the build of `{adds}`, and behind a pooler its `statement_timeout` cannot \
                         be lifted; run `once migrate` on a direct connection"
                    )));
                }
                // On MySQL an instance of an earlier release takes no migration lock, and may have made this change
                // first.
                UpgradeOutcome::Failed(_) if session.gives_a_row(&upgrade.is_done).await.unwrap_or(false) => {
                    return Ok(());
                }
                UpgradeOutcome::Failed(error) if upgrade.is_optional && error.kind == ErrorKind::Denied => {
                    tracing::warn!(
                        adds,
                        error = %error.source,
                        "this user may not create the functions that `transaction` and `in_transaction` need; leases work without them"
                    );
                    return ended.map_err(failure);
                }
                UpgradeOutcome::Failed(error) => return Err(failure(error)),
                UpgradeOutcome::NoEffect => return Err(StoreError::unsupported(upgrade.problem())),
            }
            pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
    }

    /// `session` holds the lock on migrations.
    async fn try_upgrade(
        &self,
        session: &mut Session<D>,
        builder: Option<&mut IndexBuilder<D>>,
        upgrade: &Upgrade,
        pause: Duration,
    ) -> SqlResult<UpgradeOutcome> {
        if session.gives_a_row(&upgrade.is_done).await? {
            return Ok(UpgradeOutcome::Done);
        }
        session.fetch_text(D::Dialect::KEEP_MIGRATION_LOCK).await?;
        tokio::time::sleep(pause).await;
        let keeps_timeouts = builder.as_ref().is_some_and(|builder| builder.keeps_timeouts);
        let session = match builder {
            Some(builder) => &mut builder.session,
            None => {
                session.fetch_text(D::Dialect::LIMIT_TABLE_LOCKS).await?;
                session
            }
        };
        let (result, has_waited) = self.logging_blockers(upgrade.apply(session)).await;
        Ok(match result {
            Ok(()) if session.gives_a_row(&upgrade.is_done).await? => UpgradeOutcome::Done,
            Ok(()) => UpgradeOutcome::NoEffect,
            Err(error) => match error.kind {
                ErrorKind::Locked | ErrorKind::Conflict => UpgradeOutcome::Blocked(error),
                ErrorKind::Cancelled if keeps_timeouts && has_waited => UpgradeOutcome::Blocked(error),
                ErrorKind::Cancelled if keeps_timeouts => UpgradeOutcome::TooSlow,
                _ => UpgradeOutcome::Failed(error),
            },
        })
    }
}
