//! Jobs that a transaction of the application's saves.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::admit::MAX_BIDS;
use super::core::Engine;
use super::key::Verdict;
use super::lease::sealed_input;
use super::request::ClaimRequest;
use super::ticket::Bid;
use crate::error::{ConfigError, Error};
use crate::observe::Outcome;
use crate::store::outbox::{JobRow, JobTransaction, Outbox, Saved};
use crate::store::transaction::TransactionStore;
use crate::store::{Listed, Owner, Write};

impl Engine {
    /// Inserts the request's key as queued, unless the same job is there. It changes no key that is in its way, since
    /// the transaction would hold that key's lock.
    pub(crate) async fn save_in<C: JobTransaction>(
        self: &Arc<Self>,
        transaction: &mut C,
        request: &ClaimRequest,
    ) -> Result<Outcome, Error> {
        let store = self.capabilities.transactions::<C::Store>().ok_or_else(|| {
            let name = C::Store::NAME;
            let problem =
                format!("a {name} transaction needs a store on {name}, in the same database; or await the call itself");
            ConfigError::new("in_transaction", problem)
        })?;
        self.transport.sweep_soon();
        let bid = Bid { engine: self, request, id: request.id, abandoned: None };
        let claim = bid.first_claim(Owner::random(), request.settings.lease);
        let timeout = self.monitor.store_timeout;
        let mut job = JobRow { id: bid.id, row: claim.first_row(), input: sealed_input(&bid), replaces: None, timeout };
        for _ in 0..MAX_BIDS {
            let key = match self.monitor.timed("claim", store.save_job(transaction, &job)).await? {
                Saved::Inserted => return Ok(Outcome::Acquired),
                Saved::Exists(Some(found)) => self.key(found, None)?,
                Saved::Exists(None) => continue,
                Saved::Misconfigured(error) => return Err(error.into()),
            };
            let verdict = match claim.judge(
                &key,
                request.accepted_fingerprints().contains(&key.found.row.fingerprint),
                self.transport.is_renewing(job.id),
            ) {
                // It is the same job, whose `result` says what became of it.
                Err(error @ (Error::OutcomeUnknown | Error::Cancelled)) => return Ok(error.outcome()),
                verdict => verdict?,
            };
            match verdict {
                Verdict::Replay(_) => return Ok(Outcome::Replayed),
                Verdict::Accepted => return Ok(Outcome::InProgress),
                // The key was left by a build whose function saved no input, so recovery could not finish it.
                Verdict::TakeOver => return Err(Error::OutcomeUnknown),
                // Only a reading of the key's journal can show that it has expired.
                Verdict::Free => match self.read(job.id).await? {
                    Some((key, _)) if key.state().is_some() => return Err(Error::OutcomeUnknown),
                    _ => job.replaces = Some(key.found.row.owner),
                },
            }
        }
        Err(Error::InProgress)
    }

    pub(crate) fn has_outbox(&self) -> bool {
        self.capabilities.has_outbox()
    }

    /// Makes these keys of the outbox due now. A search that lists the present then finds them.
    ///
    /// A key whose row is locked stays for the next pass, so that it holds up no other.
    pub(crate) async fn move_out_of_outbox(&self, keys: &[Listed]) -> Result<(), Error> {
        let renewals = keys.iter().filter_map(|Listed { id, found, .. }| {
            let write = Write::new(*id, self.key(found.clone()?, None).ok()?.make_due_now());
            Some(async move { self.transport.write_unless_busy(&write).await })
        });
        try_join_all(renewals).await?;
        Ok(())
    }
}
