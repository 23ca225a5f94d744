//! One attempt at a key under a lease: what its ticket, its renewals and its steps share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Engine;
use super::dispatch::Answer;
use super::ending::Ending;
use super::journaling::{JournalWriter, Journaling};
use super::key::{Cause, Claim, FinalWrite, Obstacle};
use super::ticket::{ClaimRequest, WorkName};
use crate::error::{Error, StoreError, StoreResult};
use crate::format::RecordId;
use crate::format::journal::Journal;
use crate::format::sealing::Place;
use crate::observe::Incident;
use crate::store::{Change, Found, Write};

pub struct Attempt {
    pub(crate) engine: Arc<Engine>,
    pub(super) id: RecordId,
    pub(crate) claim: Claim,
    pub(super) name: WorkName,
    input: Bytes,
    /// When the claim was sent. `None` on an inline store, whose leases do not lapse.
    pub(super) claimed_at: Option<Instant>,
    /// When an attempt that resumes its key may start no more steps: a provider may have forgotten them by then.
    pub(super) resumes_until: Option<Instant>,
    /// Whether earlier attempts may have had effects. Their steps can arrive between reading the key and taking it.
    pub(super) resumes: AtomicBool,
    /// Whether the work has waited for anything since the store last confirmed that the key is its own.
    pub(super) has_waited: AtomicBool,
    is_over: AtomicBool,
    pub(super) is_loss_reported: AtomicBool,
    /// Whether the key may have been taken back, so that its journal must be written again.
    pub(super) is_reclaimed: AtomicBool,
    /// Whether it has chosen to leave its key unfinished.
    pub(super) leaves_key: AtomicBool,
    holder: Mutex<Holder>,
    /// Whether a shutdown hands the work to another instance, between two steps.
    stops_at_shutdown: bool,
    obstacle: Mutex<Obstacle>,
    /// Made by the first step or by a takeover, so that other work does not pay for it.
    journaling: OnceLock<Box<Journaling>>,
}

/// Whose the key was when the store last said.
#[derive(Clone, Copy, Default)]
enum Holder {
    #[default]
    Own,
    Other,
    /// An operator has given it its record.
    Resolved,
}

impl Attempt {
    pub(super) fn new(
        engine: Arc<Engine>,
        request: &ClaimRequest,
        claim: Claim,
        input: Bytes,
        claimed_at: Option<Instant>,
    ) -> Self {
        let (id, name) = (request.id, request.name.clone());
        let (has_waited, is_over, is_loss_reported, is_reclaimed, leaves_key, holder, journaling) = Default::default();
        Self {
            // Where no other process can finish the work, stopping would lose it.
            stops_at_shutdown: claim.status.recovers() && !request.is_under_way && engine.is_shared(),
            obstacle: Mutex::default(),
            engine,
            id,
            claim,
            name,
            input,
            claimed_at,
            resumes_until: None,
            resumes: AtomicBool::new(false),
            has_waited,
            is_over,
            is_loss_reported,
            is_reclaimed,
            leaves_key,
            holder,
            journaling,
        }
    }

    /// Which attempt at its key this is, from 1.
    pub(crate) fn number(&self) -> u32 {
        self.claim.status.attempts
    }

    pub(super) fn write_of(&self, change: Change) -> Write {
        Write { id: self.id, change, may_have_journal: self.number() > 1 || self.journaling.get().is_some() }
    }

    pub(super) async fn write(&self, change: Change) -> StoreResult<Answer> {
        let answer = self.engine.write(&self.write_of(change)).await?;
        match &answer {
            Answer::Applied => *self.holder.lock() = Holder::Own,
            Answer::Refused(Some(found)) => self.note_holder(Some(found)),
            Answer::Refused(None) => {}
        }
        Ok(answer)
    }

    pub(super) fn note_holder(&self, found: Option<&Found>) {
        *self.holder.lock() = match found {
            Some(found) if found.row.owner == self.claim.owner => Holder::Own,
            Some(found) if self.engine.key(found.clone(), None).is_ok_and(|key| key.is_resolved()) => Holder::Resolved,
            _ => Holder::Other,
        };
    }

    /// Whether the work's result may be delivered, though its record is not stored.
    ///
    /// Once its key is another's, work with steps has no result of its own. Nor has work whose key an operator has
    /// settled: its caller must get the same answer as every retry.
    pub(super) fn may_answer(self: &Arc<Self>) -> bool {
        let holder = *self.holder.lock();
        match holder {
            _ if self.is_lost() => false,
            Holder::Own => true,
            Holder::Other => !self.has_steps(),
            Holder::Resolved => false,
        }
    }

    /// Restarts the lease. Returns whether the key is still this attempt's.
    ///
    /// If the store has lost the key, as a restart can make it, this takes it back.
    pub(super) async fn renew(&self) -> StoreResult<bool> {
        match self.write(self.claim.renew()).await? {
            Answer::Applied => Ok(true),
            Answer::Refused(None) if self.engine.renewals.is_active(self) => self.reclaim().await,
            // Its own completion may have reached the store first. That is no loss.
            Answer::Refused(found) => {
                if found.is_some_and(|found| found.row.owner != self.claim.owner)
                    && self.engine.renewals.is_active(self)
                {
                    self.report_loss();
                }
                Ok(false)
            }
        }
    }

    /// Takes back a key that the store has lost. Returns whether it is this attempt's.
    pub(super) async fn reclaim(&self) -> StoreResult<bool> {
        self.report_loss();
        // Noted first, since the reply may be lost.
        self.is_reclaimed.store(true, Relaxed);
        Ok(match self.write(self.claim.insert(self.input.clone())).await? {
            Answer::Applied => true,
            Answer::Refused(found) => found.is_some_and(|found| found.row.owner == self.claim.owner),
        })
    }

    pub(super) fn report_loss(&self) {
        if !self.is_loss_reported.swap(true, Relaxed) {
            self.engine.monitor.incident(Incident::LeaseLost, self.id);
        }
    }

    /// The key's journal in the store. If the key is another's, it is in progress.
    pub(super) async fn read_journal(&self) -> Result<Journal, Error> {
        let own = self.engine.read(self.id).await?.filter(|(key, _)| key.found.row.owner == self.claim.owner);
        own.ok_or(Error::InProgress)?.1
    }

    /// Goes on from what earlier attempts did.
    pub(super) async fn load_journal(&self) -> Result<(), Error> {
        let journal = self.read_journal().await?;
        self.resumes.fetch_or(journal.step_count() > 0, Relaxed);
        self.journaling.get_or_init(|| Box::new(Journaling::new(self, journal)));
        Ok(())
    }

    pub(crate) fn writer(self: &Arc<Self>) -> JournalWriter<'_> {
        JournalWriter::new(self, self.journaling.get_or_init(|| Box::new(Journaling::new(self, Journal::default()))))
    }

    /// The same, if the work has a journal.
    fn writer_in_use(self: &Arc<Self>) -> Option<JournalWriter<'_>> {
        self.journaling.get().map(|journaling| JournalWriter::new(self, journaling))
    }

    /// Call it whenever the whole work returns `Pending`. Returns whether it must be polled again at once.
    pub(crate) fn work_is_pending(&self) -> bool {
        let has_turn = self.journaling.get().is_some_and(|journaling| journaling.turns.advance());
        if !has_turn {
            self.has_waited.store(true, Relaxed);
        }
        has_turn
    }

    /// Reports a final answer that was reached without a step that an earlier attempt took.
    fn report_divergence(self: &Arc<Self>) {
        if let Some(step) = self.writer_in_use().filter(|_| self.number() > 1).and_then(JournalWriter::missed_step) {
            self.engine.monitor.incident_at_step(Incident::Diverged, self.id, Some(step));
        }
    }

    pub(super) fn note_over(&self) {
        self.is_over.store(true, Relaxed);
    }

    pub(crate) fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    pub(crate) fn saved_bytes(self: &Arc<Self>) -> usize {
        self.writer().read(|journal| journal.saved_bytes())
    }

    pub(super) fn has_steps(self: &Arc<Self>) -> bool {
        self.writer_in_use().is_some_and(JournalWriter::has_steps)
    }

    /// Whether a step has found that the key is another's.
    pub(super) fn is_lost(self: &Arc<Self>) -> bool {
        self.writer_in_use().is_some_and(JournalWriter::is_lost)
    }

    /// Notes what a step has met. Nothing replaces a shutdown.
    pub(crate) fn note_obstacle(&self, change: impl FnOnce(Obstacle) -> Obstacle) {
        let mut obstacle = self.obstacle.lock();
        if *obstacle != Obstacle::Shutdown {
            *obstacle = change(*obstacle);
        }
    }

    /// Refuses a step that another instance is to run.
    pub(crate) fn check_shutdown(&self) -> Result<(), Error> {
        if self.stops_at_shutdown && self.engine.shutdown.initialized() {
            self.note_obstacle(|_| Obstacle::Shutdown);
            return Err(StoreError::shutting_down().into());
        }
        Ok(())
    }

    /// The last writes of work that came to this record, or to none for this cause.
    pub(super) fn ending(self: &Arc<Self>, result: Result<Vec<u8>, Cause>) -> Ending {
        self.note_over();
        let obstacle = *self.obstacle.lock();
        let cause = match obstacle.decide(result) {
            Ok(record) => {
                self.report_divergence();
                return FinalWrite::Complete(self.engine.sealing.seal(Place::Record(self.id), record).into()).into();
            }
            Err(cause) => cause,
        };
        let entries = self.writer_in_use().map(JournalWriter::take_unconfirmed).unwrap_or_default();
        let end = self.claim.after(cause, self.has_steps());
        if matches!(end, FinalWrite::Leave(status, _) if status.retries.parks_for.is_some()) && !self.is_lost() {
            self.engine.monitor.incident(Incident::Parked, self.id);
        }
        Ending { entries, end }
    }
}
