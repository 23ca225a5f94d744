//! The right to run the work, whether a lease or a transaction backs it.

use std::sync::Arc;

use tokio::time::Instant;

use super::attempt::ActiveAttempt;
use super::core::Engine;
use super::key::{Claim, StoredKey};
use super::request::{ClaimRequest, Start};
use super::run::Mode;
use super::settings::CallSettings;
use crate::error::Error;
use crate::format::RecordId;
use crate::format::status::NameTag;
use crate::store::{Found, Owner};

/// A key that a claim may take over.
pub(crate) struct AbandonedKey {
    pub(crate) key: StoredKey,
    /// From before it was read, so that a slow reply cannot extend its `resume_within`.
    pub(crate) read_at: Instant,
}

/// One try at getting a key.
pub struct Bid<'a> {
    pub(super) engine: &'a Arc<Engine>,
    pub(super) request: &'a ClaimRequest,
    /// The request's id, or its older one.
    pub(super) id: RecordId,
    /// The key to take over, as it was read. With `None` there must be no key.
    pub(super) abandoned: Option<Box<AbandonedKey>>,
}

impl Bid<'_> {
    /// The claim that the request would have on a new key.
    #[inline]
    pub(super) fn first_claim(&self, owner: Owner, lease: std::time::Duration) -> Claim {
        let ClaimRequest { fingerprint, settings, recovery, .. } = self.request;
        let claim = Claim::first(*fingerprint, owner, &CallSettings { lease, ..*settings });
        let Some(recovery) = recovery else { return claim };
        let name = NameTag::of(&recovery.header.operation);
        let claim = claim.with_recovery(name, self.request.is_background(), self.id.as_bytes()[31]);
        if recovery.start == Start::Queued { claim.queued() } else { claim }
    }
}

pub enum BidResult<K> {
    Won(K),
    /// The key is saved, and recovery will make its first attempt.
    Queued,
    /// The store has this for the key, which is not what the bid expected.
    Lost(Option<Found>),
}

/// How the work ended.
pub enum WorkResult {
    /// Keep its writes and this record.
    Succeeded(Vec<u8>),
    /// A final error: keep this record, and undo its writes where that is possible.
    Declined(Vec<u8>),
    /// Free the key, and undo its writes where that is possible.
    Failed,
    /// The request was turned away before the work began, so this was no attempt.
    Rejected,
}

/// Held while the work runs. Dropping it unsettled is an interruption.
pub trait Ticket: Sized + Send + Sync + 'static {
    /// What the work is lent: the connection of a transaction, or `()`.
    type Connection: Send + 'static;

    const MODE: Mode;

    fn bid(bid: &Bid<'_>) -> impl Future<Output = Result<BidResult<Self>, Error>> + Send;

    /// A ticket that claims no key and stores no record.
    fn unclaimed(
        attempt: Arc<ActiveAttempt>,
        settings: &CallSettings,
    ) -> impl Future<Output = Result<Self, Error>> + Send;

    /// What work without a key is lent, if it needs no ticket for that.
    fn connection_without_ticket() -> Option<Self::Connection>;

    fn attempt(&self) -> &Arc<ActiveAttempt>;

    /// Whether a record will be stored.
    fn has_key(&self) -> bool;

    /// What this gives must be dropped before [`settle`](Self::settle).
    fn lend_connection(&self) -> impl Future<Output = Self::Connection> + Send;

    /// Ends the attempt. An error means that the work's result must not be delivered.
    fn settle(self, result: WorkResult) -> impl Future<Output = Result<(), Error>> + Send;
}
