//! The ticket of work that runs under a lease.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::MappedMutexGuard;
use tokio::time::Instant;

use super::attempt::{ActiveAttempt, detached_limit};
use super::io::answer::Answer;
use super::key::Cause;
use super::request::ClaimRequest;
use super::run::{Mode, Ownership, Run, Task};
use super::settings::{CallSettings, OnInterrupt};
use super::stored_keys::INPUT_NUMBER;
use super::ticket::{AbandonedKey, Bid, BidResult, Ticket, WorkResult};
use crate::error::Error;
use crate::format::journal::{self, NewEntry};
use crate::format::sealing::Place;
use crate::store::Write;

/// However it is dropped, its attempt is ended.
pub struct Lease(Arc<ActiveAttempt>);

impl Lease {
    #[inline]
    fn run_at_its_end(&self) -> MappedMutexGuard<'_, Run> {
        let mut run = self.0.lock_run();
        run.limit_wait(|| Instant::now().into_std());
        run
    }
}

impl Ticket for Lease {
    type Connection = ();

    const MODE: Mode = Mode::Steps;

    async fn bid(bid: &Bid<'_>) -> Result<BidResult<Self>, Error> {
        let Bid { engine, request, id, abandoned } = bid;
        // The owner is a fencing token, so no two bids share one: a delayed copy of a takeover must not match twice.
        let (owner, lease, sent_at) = engine.transport.new_lease(request.settings.lease);
        let first = bid.first_claim(owner, lease);
        let input = sealed_input(bid);
        let takeover = abandoned.as_ref().map(|abandoned| Box::new(first.take_over(&abandoned.key)));
        let (claim, change) = match takeover.as_deref() {
            Some((claim, change, _)) => (claim, change.clone()),
            None => (&first, first.insert(input.clone())),
        };
        let new_run = |input| {
            let mut ownership = Ownership::new(*claim, input, sent_at.map(Into::into));
            ownership.began_at = request.recovery.as_ref().map(|_| sent_at.unwrap_or_else(Instant::now).into_std());
            if let (Some(AbandonedKey { key, read_at }), Some((.., put_back))) =
                (abandoned.as_deref(), takeover.as_deref())
            {
                ownership.resume(key, put_back.clone(), read_at.into_std());
            }
            Run::leased(ownership, request.origin, engine.is_shared())
        };
        // An undo needs no input, and may be kept for as long as the store is down.
        let undo_claim = || {
            let attempt = ActiveAttempt::leased(engine, *id, request.name.clone(), new_run(Bytes::new()));
            attempt.lock_run().interrupt(Cause::Cancellation);
            attempt.end_with_retries().boxed()
        };
        // No step of a queued key has begun, so none can be saved late.
        let may_have_journal = abandoned.as_ref().is_some_and(|it| it.key.has_journal || !it.key.status.is_queued());
        let write = Write { id: *id, change, may_have_journal };
        match engine.transport.write_claim(write, lease, undo_claim).await {
            Ok(Some(Answer::Applied)) => {}
            // The write was sent twice, and has met its own first copy.
            Ok(Some(Answer::Refused(Some(found)))) if found.row.owner == owner => {}
            Ok(Some(Answer::Refused(found))) => return Ok(BidResult::Lost(found)),
            Ok(None) => return Err(Error::InProgress),
            // An input that the store can never hold is no reason to retry.
            Err(error) if error.is_too_large() => return Err(Error::InputTooLarge),
            Err(error) => return Err(error.into()),
        }
        if claim.status.is_queued() {
            return Ok(BidResult::Queued);
        }
        let run = new_run(input);
        let must_prepare = run.must_prepare();
        let ticket = Self(ActiveAttempt::leased(engine, *id, request.name.clone(), run));
        if let Some(sent_at) = sent_at {
            ticket.0.start_renewals(lease, sent_at);
        }
        if must_prepare {
            ticket.0.perform(Task::prepare()).await?;
        }
        Ok(BidResult::Won(ticket))
    }

    async fn unclaimed(attempt: Arc<ActiveAttempt>, _: &CallSettings) -> Result<Self, Error> {
        Ok(Self(attempt))
    }

    fn connection_without_ticket() -> Option<()> {
        Some(())
    }

    fn attempt(&self) -> &Arc<ActiveAttempt> {
        &self.0
    }

    fn has_key(&self) -> bool {
        self.0.has_lease()
    }

    async fn lend_connection(&self) {}

    /// If the store does not take the final write now, dropping `self` retries it in the background.
    async fn settle(self, result: WorkResult) -> Result<(), Error> {
        let attempt = &self.0;
        match result {
            WorkResult::Succeeded(record) | WorkResult::Declined(record) => {
                let record = attempt.seal_record(record);
                self.run_at_its_end().end(Ok(record));
            }
            WorkResult::Failed => self.run_at_its_end().end(Err(Cause::Failure)),
            WorkResult::Rejected => attempt.lock_run().withdraw(),
        }
        attempt.engine.transport.run(|| attempt.end_once()).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let cause = match (std::thread::panicking(), detached_limit::is_exceeded()) {
            (true, _) => Cause::Panic,
            (false, true) => Cause::Timeout,
            (false, false) => Cause::Cancellation,
        };
        let mut run = self.run_at_its_end();
        if run.interrupt(cause) {
            self.0.report_incidents(run);
            self.0.engine.transport.run_in_background(self.0.clone().end_with_retries());
        }
    }
}

/// Work with `recover` saves its arguments, and held work its name, for the operator. Other work has no input.
pub(super) fn sealed_input(bid: &Bid<'_>) -> Bytes {
    let ClaimRequest { recovery, settings, name, .. } = bid.request;
    let entry = match (recovery, settings.on_interrupt) {
        (Some(recovery), _) => journal::encode(&recovery.header, NewEntry::Input(&recovery.arguments)),
        (None, OnInterrupt::Hold) => journal::encode(&name.first_header(), NewEntry::Attempt),
        (None, OnInterrupt::Retry) => return Bytes::new(),
    };
    bid.engine.sealing.seal(Place::JournalEntry(bid.id, INPUT_NUMBER), entry).into()
}
