//! One attempt at a key under a lease: what its ticket and its steps share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::backend::{Ending, FinalWrite};
use super::journaling::{JournalWriter, Journaling};
use super::{Engine, WorkName};
use crate::observe::Incident;
use crate::store::{Claim, ClaimOutcome};
use crate::{Error, OnInterrupt};

pub struct Attempt {
    pub(crate) engine: Arc<Engine>,
    pub(crate) claim: Claim,
    pub(super) name: WorkName,
    pub(super) start: Start,
    /// When the claim was sent. `None` on an inline store, whose leases do not lapse.
    pub(super) claimed_at: Option<Instant>,
    /// Whether the work has waited for anything since the store last confirmed that the key is its own.
    pub(super) has_waited: AtomicBool,
    is_over: AtomicBool,
    /// Made by the first write or step, so that other work does not pay for it.
    journaling: OnceLock<Box<Journaling>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    New,
    /// The last owner died, and may have left a journal.
    TakenOver,
    /// The last owner failed after a step began.
    Resumed,
}

impl Attempt {
    pub(super) fn new(
        engine: Arc<Engine>,
        claim: Claim,
        name: WorkName,
        outcome: &ClaimOutcome,
        claimed_at: Option<Instant>,
    ) -> Self {
        let start = match outcome {
            ClaimOutcome::TakenOver => Start::TakenOver,
            ClaimOutcome::Resumed => Start::Resumed,
            _ => Start::New,
        };
        let (has_waited, is_over, journaling) = Default::default();
        Self { engine, claim, name, start, claimed_at, has_waited, is_over, journaling }
    }

    /// The key's journal, read from the store if an earlier attempt may have written one.
    pub(crate) async fn journal(self: &Arc<Self>) -> Result<JournalWriter<'_>, Error> {
        let writer = self.writer();
        if !writer.is_loaded() {
            Box::pin(writer.load()).await?;
        }
        Ok(writer)
    }

    /// The same, as far as it has been read.
    pub(crate) fn writer(self: &Arc<Self>) -> JournalWriter<'_> {
        JournalWriter::new(self, self.journaling.get_or_init(|| Box::new(Journaling::new(self))))
    }

    /// Call it whenever the whole work returns `Pending`. Returns whether it must be polled again at once.
    pub(crate) fn work_is_pending(&self) -> bool {
        let has_turn = self.journaling.get().is_some_and(|journaling| journaling.turns.advance());
        if !has_turn {
            self.has_waited.store(true, Relaxed);
        }
        has_turn
    }

    /// Which attempt at its key this is, from 1.
    pub(crate) fn number(self: &Arc<Self>) -> u32 {
        // A store without journals shows only that there has been another.
        if self.start == Start::New { 1 } else { self.writer().attempt_number().max(2) }
    }

    /// Reports a final answer that was reached without a step that an earlier attempt took.
    pub(super) fn report_divergence(self: &Arc<Self>) {
        if let Some(step) = (self.start != Start::New).then(|| self.writer().missed_step()).flatten() {
            self.engine.monitor.incident_at_step(Incident::Diverged, self.claim.id, Some(step));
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
        self.journaling.get().is_some() && self.writer().has_steps()
    }

    /// Whether a step has found that the key is another's.
    pub(super) fn is_lost(self: &Arc<Self>) -> bool {
        self.journaling.get().is_some() && self.writer().is_lost()
    }

    /// The claim to end this attempt with.
    pub(super) fn final_claim(&self) -> Claim {
        Claim { has_journal: self.start != Start::New || self.journaling.get().is_some(), ..self.claim }
    }

    /// After a failure the key is freed, unless that would let a step run again, or with other input.
    pub(super) fn after_failure(self: &Arc<Self>) -> Ending {
        self.with_unconfirmed(match self.start {
            _ if self.has_steps() => FinalWrite::Suspend,
            Start::Resumed => FinalWrite::Suspend,
            Start::TakenOver if !self.writer().is_loaded() => FinalWrite::ReleaseUnlessJournaled,
            Start::TakenOver | Start::New => FinalWrite::Release,
        })
    }

    pub(super) fn after_interruption(self: &Arc<Self>) -> Ending {
        match self.claim.on_interrupt {
            OnInterrupt::Retry => self.after_failure(),
            OnInterrupt::Hold => self.with_unconfirmed(FinalWrite::Hold),
        }
    }

    fn with_unconfirmed(self: &Arc<Self>, write: FinalWrite) -> Ending {
        let entries = self.journaling.get().map(|_| self.writer().take_unconfirmed()).unwrap_or_default();
        Ending { entries, write }
    }
}
