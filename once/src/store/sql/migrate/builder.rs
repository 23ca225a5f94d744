//! The connection on which an index is built outside a transaction, where `SET LOCAL` cannot lift a timeout.

use crate::store::sql::dialect::ConcurrentBuild;
use crate::store::sql::driver::{Driver, first_integer};
use crate::store::sql::error::SqlResult;
use crate::store::sql::session::Session;

/// How often `is_shared` asks. A pooler may by chance use the same server process a few times in a row, but hardly this
/// often.
const POOLER_PROBES: usize = 16;

pub(super) struct IndexBuilder<D: Driver> {
    pub(super) session: Session<D>,
    /// Whether the server's timeouts still apply. They are not lifted behind a transaction-mode pooler, where the
    /// setting could reach other clients and miss the build.
    pub(super) keeps_timeouts: bool,
}

impl<D: Driver> IndexBuilder<D> {
    /// `other` is another connection, outside a transaction.
    pub(super) async fn new(mut session: Session<D>, other: &mut Session<D>, sql: &ConcurrentBuild) -> SqlResult<Self> {
        let has_timeouts = session.gives_a_row(sql.select_if_timeouts).await?;
        let keeps_timeouts = has_timeouts && is_shared(&mut session, other, sql).await?;
        if has_timeouts && !keeps_timeouts {
            session.is_altered = true;
            session.fetch_text(sql.lift_timeouts).await?;
        }
        Ok(Self { session, keeps_timeouts })
    }
}

/// Whether a pooler shares the server's processes among its clients. If it does, the process behind `own` changes, or
/// `other` reaches the same one.
async fn is_shared<D: Driver>(own: &mut Session<D>, other: &mut Session<D>, sql: &ConcurrentBuild) -> SqlResult<bool> {
    let first = backend_pid(own, sql).await?;
    for _ in 0..POOLER_PROBES {
        if backend_pid(own, sql).await? != first || backend_pid(other, sql).await? == first {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn backend_pid<D: Driver>(session: &mut Session<D>, sql: &ConcurrentBuild) -> SqlResult<Option<i64>> {
    first_integer(&session.fetch_text(sql.select_backend_pid).await?)
}
