//! What an attempt knows of its hold on its key.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::task::{Holder, OwnershipCheck};
use crate::engine::key::{Claim, FinalWrite, StoredKey};
use crate::format::status::Phase;
use crate::observe::Incident;

pub(crate) struct Ownership {
    pub(super) claim: Claim,
    /// Sealed. It is needed to insert the key again.
    pub(super) input: Bytes,
    /// Puts a key that was taken over back as it was. Boxed, since most keys are new.
    put_back: Option<Box<FinalWrite>>,
    /// Whose the key was when the store last said.
    pub(super) holder: Holder,
    /// When the last write was sent that is known to have started the lease. `None` if the lease cannot lapse.
    leased_at: Option<Instant>,
    /// Whether the work has waited for anything since the store last confirmed the key.
    pub(super) has_waited: bool,
    /// Whether a step has found that the key is another's. That is final.
    pub(super) is_lost: bool,
    pub(super) is_loss_reported: bool,
    /// False once the attempt is giving its key up.
    pub(super) is_renewed: bool,
    /// When the key's `resume_within` ends, if an earlier attempt began it.
    resume_deadline: Option<Instant>,
    /// When the claim was sent. Only work with `recover` needs it.
    pub(crate) began_at: Option<Instant>,
    /// Whether earlier attempts may have had effects.
    pub(super) resumes: bool,
    /// Whether the key's only earlier attempt died. That leaves no failure to delete, unless it died between its last two
    /// writes, and then the failure expires.
    pub(super) follows_one_death: bool,
    /// Those that are yet to be reported, each with the step that it is about.
    pub(super) incidents: Vec<(Incident, Option<String>)>,
}

impl Ownership {
    #[inline]
    pub(crate) fn new(claim: Claim, input: Bytes, leased_at: Option<Instant>) -> Self {
        Self {
            claim,
            input,
            put_back: None,
            holder: Holder::ThisAttempt,
            leased_at,
            has_waited: false,
            is_lost: false,
            is_loss_reported: false,
            is_renewed: true,
            resume_deadline: None,
            began_at: None,
            resumes: false,
            follows_one_death: false,
            incidents: Vec::new(),
        }
    }

    /// Notes that the claim took `key` over. A queued key has had no attempt to resume.
    pub(crate) fn resume(&mut self, key: &StoredKey, put_back: FinalWrite, read_at: Instant) {
        self.put_back = Some(Box::new(put_back));
        if !key.status.is_queued() {
            self.resume_deadline = read_at.checked_add(key.resumable_for());
            self.resumes = key.is_kept();
            self.follows_one_death = key.status.phase == Phase::Running && key.status.attempts == 1;
        }
    }

    /// The final write of an attempt whose work does not begin.
    pub(super) fn undo(&self) -> FinalWrite {
        self.claim.unless_cancelled(self.put_back.as_deref().cloned().unwrap_or_else(|| self.claim.not_begun()))
    }

    pub(super) fn can_lapse(&self) -> bool {
        self.leased_at.is_some()
    }

    pub(super) fn note_renewal(&mut self, sent_at: Instant) {
        self.leased_at = self.leased_at.and(Some(sent_at));
        self.has_waited = false;
    }

    fn is_older_than(&self, age: Duration, now: Instant) -> bool {
        self.leased_at.is_some_and(|at| now.saturating_duration_since(at) >= age)
    }

    /// Whether half of the lease has passed, as far as is known.
    pub(super) fn is_stale(&self, now: Instant) -> bool {
        self.is_older_than(self.claim.lease / 2, now)
    }

    /// A reply can be older than a lease, if it was slow or the process was paused. The key may then be another's.
    pub(super) fn may_have_lapsed(&self, now: Instant) -> bool {
        self.is_older_than(self.claim.lease, now)
    }

    /// A step that directly follows the claim or a save needs no check, unless checking costs no round trip.
    pub(super) fn check_before_step(&self, now: Instant) -> Option<OwnershipCheck> {
        let is_in_doubt = self.is_lost || self.has_waited || !self.can_lapse() || self.is_stale(now);
        is_in_doubt.then_some(OwnershipCheck::Renew)
    }

    /// A provider may have forgotten the keys of earlier steps by now.
    pub(super) fn is_past_resuming(&self, now: Instant) -> bool {
        self.resumes && self.resume_deadline.is_some_and(|deadline| now >= deadline)
    }

    pub(super) fn report(&mut self, incident: Incident) {
        self.incidents.push((incident, None));
    }

    pub(super) fn report_loss(&mut self) {
        if !std::mem::replace(&mut self.is_loss_reported, true) {
            self.report(Incident::LeaseLost);
        }
    }
}
