//! One call from its claim to its stored result. Every front end runs its work through this.

use std::sync::Arc;

use bytes::Bytes;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Context, Once};
use crate::engine::run::Origin;
use crate::engine::{ActiveAttempt, Admission, CallSettings, ClaimRequest, Ticket, WorkResult};
use crate::error::Error;
use crate::format::RecordId;
use crate::observe::Outcome;

/// A call whose work may run. Dropping it unsettled is an interruption.
pub(crate) struct Runner<K> {
    ticket: K,
    /// After the ticket, so that it is dropped last.
    call: CountOnDrop,
}

/// Counts the call when it is dropped, so that a panic or a cancellation is counted too. Until then `drain` waits.
struct CountOnDrop {
    once: Once,
    outcome: Option<Outcome>,
    _drain_token: TaskTrackerToken,
}

impl Drop for CountOnDrop {
    fn drop(&mut self) {
        self.outcome.inspect(|outcome| self.once.engine().monitor.count(*outcome));
    }
}

/// Why a call's work does not run. Its front end counts it, since a replay can still fail to decode.
#[cfg_attr(not(all(feature = "axum", feature = "recovery")), allow(dead_code))]
pub(crate) enum NotRun {
    Replay(RecordId, Bytes),
    /// Recovery will finish the work.
    Accepted(RecordId, Outcome),
    Refused(RecordId, Error),
}

/// Makes a final result of its record.
pub(crate) type Keep = fn(Vec<u8>) -> WorkResult;

impl<K: Ticket> Runner<K> {
    pub(crate) async fn admit(once: &Once, request: &ClaimRequest) -> Result<Self, NotRun> {
        match once.engine().replay_at_once(request) {
            Some(Ok(record)) => return Err(NotRun::Replay(request.id, record)),
            Some(Err(error)) => return Err(NotRun::Refused(request.id, error)),
            None => {}
        }
        // A shutdown must wait for work that has been let in, even while its claim is in flight.
        let drain_token = once.engine().tasks.token();
        match once.engine().admit(request).await {
            (_, Ok(Admission::Run(ticket, outcome))) => Ok(Self::new(once, ticket, outcome, drain_token)),
            (id, Ok(Admission::Accepted(outcome))) => Err(NotRun::Accepted(id, outcome)),
            (id, Ok(Admission::Replay(record))) => Err(NotRun::Replay(id, record)),
            (id, Err(error)) => Err(NotRun::Refused(id, error)),
        }
    }

    /// For a key that recovery has claimed.
    pub(crate) fn recovered(once: &Once, ticket: K) -> Self {
        Self::new(once, ticket, Outcome::Recovered, once.engine().tasks.token())
    }

    /// For a request without a key whose handler needs a transaction.
    #[cfg_attr(not(feature = "axum"), allow(dead_code))]
    pub(crate) async fn without_key(once: &Once, settings: &CallSettings) -> Result<Self, Error> {
        let drain_token = once.engine().tasks.token();
        let attempt = ActiveAttempt::unclaimed(once.engine(), None, K::MODE, Origin::CALLER);
        Ok(Self::new(once, K::unclaimed(attempt, settings).await?, Outcome::Bypassed, drain_token))
    }

    fn new(once: &Once, ticket: K, outcome: Outcome, _drain_token: TaskTrackerToken) -> Self {
        Self { ticket, call: CountOnDrop { once: once.clone(), outcome: Some(outcome), _drain_token } }
    }

    pub(crate) fn attempt(&self) -> &Arc<ActiveAttempt> {
        self.ticket.attempt()
    }

    /// The work must run in this.
    pub(crate) fn context(&self) -> Context {
        Context::of_work(self.call.once.clone(), self.attempt().clone())
    }

    /// What this gives must be dropped before [`settle`](Self::settle).
    pub(crate) fn lend_connection(&self) -> impl Future<Output = K::Connection> + Send {
        self.ticket.lend_connection()
    }

    /// The rule for a final result. A success may be stored. An error may not while the work has a step or a guarded call
    /// to make again, since that may be its cause. The front end's own rule, such as `store_if`, comes on top.
    pub(crate) fn keep(&self, is_success: bool) -> Option<Keep> {
        match is_success {
            true => Some(WorkResult::Succeeded),
            false => self.attempt().lock_run().may_store_error().then_some(WorkResult::Declined),
        }
    }

    /// Notes that the work has its result. Dropping this then stores "not replayable" instead of freeing the key.
    pub(crate) fn note_work_done(&self) {
        self.attempt().lock_run().note_work_done();
    }

    /// Ends the attempt. An error means that the work's result must not be delivered.
    pub(crate) async fn settle(self, result: WorkResult) -> Result<(), Error> {
        let Self { ticket, mut call } = self;
        let settled = ticket.settle(result).await;
        if let Err(error) = &settled {
            call.outcome = call.outcome.and(Some(error.outcome()));
        }
        settled
    }
}

#[cfg(feature = "axum")]
impl<K: Ticket> Runner<K> {
    pub(crate) fn once(&self) -> &Once {
        &self.call.once
    }

    /// Whether a record will be stored.
    pub(crate) fn has_key(&self) -> bool {
        self.ticket.has_key()
    }

    /// Replaces the outcome that the call is counted as, and returns the earlier one. With `None` it is not counted.
    pub(crate) fn count_as(&mut self, outcome: Option<Outcome>) -> Option<Outcome> {
        std::mem::replace(&mut self.call.outcome, outcome)
    }

    /// Gives the key back, uncounted, because the request does not reach this call's work.
    pub(crate) async fn withdraw(mut self) {
        self.count_as(None);
        let _ = self.settle(WorkResult::Rejected).await;
    }
}
