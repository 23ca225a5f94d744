//! Which connection a call gets.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::future::{Either, select, select_ok};
use futures_util::{FutureExt, TryFutureExt};

use super::TableStore;
use super::dialect::Dialect;
use super::driver::{Driver, ResultRow, Source};
use super::error::failure;
use super::heartbeat::Heartbeats;
use super::session::{ConnectionState, Session};
use crate::error::StoreError;

/// How long a call waits for one source of connections before it asks the others too.
const FIRST_CHOICE_WAIT: Duration = Duration::from_millis(250);
/// How long calls try the application's pool first, after it supplied a connection when the store's own pool did not.
const POOL_FIRST_FOR: Duration = Duration::from_secs(30);
/// While the server refuses statements as read-only or denied, each period allows only as many reconnections as there
/// were open connections at its start.
const REPLACEMENT_PERIOD: Duration = Duration::from_secs(2);

/// Limits how often the store opens connections while the server refuses new ones, or refuses their statements.
#[derive(Default)]
pub(super) struct BackOff {
    pool_first_until: Option<Instant>,
    period_ends: Option<Instant>,
    replacements_left: u32,
}

fn is_in_the_future(time: Option<Instant>) -> bool {
    time.is_some_and(|time| Instant::now() < time)
}

/// Runs `$call`, which must be safe to repeat, on a connection of `$source`. If that connection is dead or stale, the
/// pool's others may be too. So the call is repeated up to once for each open connection, which reaches a new one.
macro_rules! on_own_connection {
    ($store:ident, $source:ident, |$session:ident| $call:expr) => {
        async {
            let mut repeats_left = None;
            let mut last_error = None;
            loop {
                let mut $session = $store.own_session($crate::store::sql::driver::Source::$source).await?;
                let error = match $call.await {
                    // If an earlier try may have applied the write, keep that error: a later "not applied" says nothing
                    // about the earlier try.
                    Err(error) => last_error.filter($crate::error::StoreError::may_have_applied).unwrap_or(error),
                    result => {
                        $session.keep_as_spare(&$store.local.driver);
                        return result;
                    }
                };
                let left = repeats_left.get_or_insert_with(|| $store.open_connections());
                if !$store.marks_for_closing(&mut $session).await || *left == 0 {
                    return Err(error);
                }
                *left -= 1;
                last_error = Some(error);
            }
        }
    };
}
pub(super) use on_own_connection;

impl<D: Driver> TableStore<D> {
    /// A connection of the application's pool.
    pub(super) async fn application_session(&self) -> Result<Session<D>, StoreError> {
        let mut session = Session::checked(&self.local.driver, &self.statements).await?;
        if self.local.heartbeats.get().is_none() {
            let rows = session.fetch_text(D::Dialect::SELECT_FILE).await.map_err(failure)?;
            let file = rows.first().map_or(Ok(None), |row| row.bytes(0)).map_err(failure)?;
            self.local.heartbeats.get_or_init(|| file.map(|file| Heartbeats::beside(&String::from_utf8_lossy(&file))));
        }
        Ok(session)
    }

    /// A connection for a call that would use `own`, which is one of the store's own pools.
    pub(super) async fn own_session(&self, own: Source) -> Result<Session<D>, StoreError> {
        match self.spare_of(own) {
            Some(session) => Ok(session),
            None => self.session_from_a_pool(own).boxed().await,
        }
    }

    fn spare_of(&self, source: Source) -> Option<Session<D>> {
        let may_be_spare = source == Source::Own && !self.local.driver.is_closed();
        may_be_spare.then(|| Session::spare(&self.local.driver, &self.statements))?
    }

    /// If `own` fails or is slow, as when the server is at its connection limit, the other sources are asked too and
    /// the first connection to arrive is used.
    async fn session_from_a_pool(&self, own: Source) -> Result<Session<D>, StoreError> {
        if D::Dialect::IS_EMBEDDED && self.local.heartbeats.get().is_none() {
            self.application_session().await?;
        }
        // A second pool on an in-memory SQLite database may open a new, empty database, so the application's pool is
        // used. A closed pool is asked too, so that the call fails as the application's would.
        if self.local.driver.is_closed() || (D::Dialect::IS_EMBEDDED && self.heartbeats().is_none()) {
            return self.application_session().await;
        }
        let first =
            if is_in_the_future(self.local.back_off.lock().pool_first_until) { Source::Application } else { own };
        let others = || {
            // A renewal may use any pool. Other calls must not use the renewals' pool, whose connections must be opened
            // on the background runtime.
            let sources = [Some(Source::Application), Some(Source::Own), (own != Source::Own).then_some(own)];
            select_ok(sources.into_iter().flatten().filter(|source| *source != first).map(|source| {
                self.session_of(source)
                    .map_ok(move |session| {
                        let is_fallback = source == Source::Application && !D::Dialect::IS_EMBEDDED;
                        self.local.back_off.lock().pool_first_until =
                            is_fallback.then(|| Instant::now() + POOL_FIRST_FOR);
                        session
                    })
                    .boxed()
            }))
            .map_ok(|(session, _)| session)
        };
        let fallback = pin!(tokio::time::sleep(FIRST_CHOICE_WAIT).then(|()| others()));
        match select(pin!(self.session_of(first)), fallback).await {
            Either::Left((Err(_), _)) => others().await,
            Either::Right((Err(_), first)) => first.await,
            Either::Left((session, _)) | Either::Right((session, _)) => session,
        }
    }

    async fn session_of(&self, source: Source) -> Result<Session<D>, StoreError> {
        // The pool does not know of a spare, and would open a connection that the server may have no room for.
        if let Some(session) = self.spare_of(source) {
            return Ok(session);
        }
        match source {
            Source::Application => self.application_session().boxed().await,
            own => Session::own(&self.local.driver, own, &self.statements).await,
        }
    }

    /// How many open connections, all perhaps dead, a call may be handed before a pool opens a new one.
    pub(super) fn open_connections(&self) -> u32 {
        let driver = &self.local.driver;
        let uses_pool = is_in_the_future(self.local.back_off.lock().pool_first_until);
        driver.own_size().saturating_add(if uses_pool { driver.size() } else { 0 }).max(1)
    }

    /// After a failed call, decides whether its connection is closed, and returns that. A connection that may be stale
    /// is closed only while this period has replacements left: if new connections are refused too, reconnecting does
    /// not help.
    pub(super) async fn marks_for_closing(&self, session: &mut Session<D>) -> bool {
        if session.may_be_stale {
            let is_kept = !self.take_replacement() && session.roll_back().await.is_ok();
            session.state = if is_kept { ConnectionState::Ready } else { ConnectionState::Broken };
            session.in_transaction &= !is_kept;
        }
        session.state == ConnectionState::Broken
    }

    /// Returns whether one more stale connection may be replaced in this period, and counts it.
    fn take_replacement(&self) -> bool {
        let open = self.open_connections();
        let mut back_off = self.local.back_off.lock();
        if !is_in_the_future(back_off.period_ends) {
            back_off.period_ends = Some(Instant::now() + REPLACEMENT_PERIOD);
            back_off.replacements_left = open;
        }
        let is_allowed = back_off.replacements_left > 0;
        back_off.replacements_left = back_off.replacements_left.saturating_sub(1);
        is_allowed
    }
}
