//! Which connection a call gets.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};

use super::TableStore;
use super::dialect::Dialect;
use super::driver::{Driver, Row, Source};
use super::error::failure;
use super::heartbeat::Heartbeats;
use super::session::Session;
use crate::error::StoreError;

const OWN_CONNECTION_WAIT: Duration = Duration::from_millis(250);

/// Runs `$call`, which must be safe to repeat, on a connection of `$source`. If that had died while it
/// was idle, others may have too, so it goes on to the next.
macro_rules! on_own_connection {
    ($store:ident, $source:ident, |$session:ident| $call:expr) => {
        async {
            let mut repeats_left = D::Dialect::CONNECTIONS;
            loop {
                let mut $session = $store.own_session($crate::store::sql::driver::Source::$source).await?;
                match $call.await {
                    Err(_)
                        if $session.state == $crate::store::sql::session::ConnectionState::Broken
                            && repeats_left > 0 =>
                    {
                        repeats_left -= 1
                    }
                    result => return result,
                }
            }
        }
    };
}
pub(super) use on_own_connection;

impl<D: Driver> TableStore<D> {
    /// A connection of the application's pool.
    pub(super) async fn session(&self) -> Result<Session<D>, StoreError> {
        let mut session = Session::checked(&self.local.driver, &self.statements).await?;
        if self.local.heartbeats.get().is_none() {
            let rows = session.fetch_text(D::Dialect::SELECT_FILE).await.map_err(failure)?;
            let file = rows.first().map_or(Ok(None), |row| row.bytes(0)).map_err(failure)?;
            self.local.heartbeats.get_or_init(|| file.map(|file| Heartbeats::beside(&String::from_utf8_lossy(&file))));
        }
        Ok(session)
    }

    /// A connection of `own`, or of the application's pool if none comes soon: the server may allow no more.
    pub(super) async fn own_session(&self, own: Source) -> Result<Session<D>, StoreError> {
        if D::Dialect::IS_EMBEDDED && self.local.heartbeats.get().is_none() {
            self.session().await?;
        }
        // Another connection to a database that is not a file may lead to another, empty one.
        if self.local.driver.is_closed() || (D::Dialect::IS_EMBEDDED && self.heartbeats().is_none()) {
            return self.session().await;
        }
        let own = pin!(Session::own(&self.local.driver, own, &self.statements));
        let fallback = pin!(tokio::time::sleep(OWN_CONNECTION_WAIT).then(|()| self.session().boxed()));
        match select(own, fallback).await {
            Either::Left((Err(_), _)) => self.session().await,
            Either::Right((Err(_), own)) => own.await,
            Either::Left((session, _)) | Either::Right((session, _)) => session,
        }
    }
}
