//! No callee succeeds after its caller has undone it, and none is undone after it has succeeded.
//!
//! A callee has succeeded once the store has its `Ok`. [`Excuse`] lists the exceptions.

use once::store::{Owner, Row};

use super::ledger::{Call, Holder};
use crate::format::{self, Phase};
use crate::settings::Millis;
use crate::tally::Event;
use crate::world::{CallId, Key, World, note};

#[derive(Default)]
pub(super) struct UndoFacts {
    pub(super) has_begun: bool,
    has_succeeded: bool,
    pub(super) freed_at: Option<Millis>,
    excuse: Option<Excuse>,
}

#[derive(Debug, Clone, Copy)]
enum Excuse {
    /// An attempt that had lost its key, inside the step's closure, claimed the callee.
    StaleCaller,
    /// A claim with `recover` reached the store after the callee's key was freed, and so was a new call.
    DelayedClaim,
    /// An attempt of the callee had lost its key to one that freed it, and took it back to store its result.
    TakenBack,
    /// The callee was parked or held, and its slow owner or an operator went on.
    Parked,
    /// An operator gave the callee its result.
    Resolved,
    /// A timeout cancelled the step before or after its call, when the engine cannot know how the callee stands.
    TimeoutOutsideCall,
}

impl World {
    pub(crate) fn begin_undo(&mut self, callee: Key) {
        self.count(if once::attempt().is_last() { Event::CallUndoneAtLast } else { Event::CallUndone });
        self.ledger.keys[callee].undo.has_begun = true;
        self.check_undo(callee, "was undone after it had succeeded");
    }

    pub(super) fn note_success(&mut self, key: Key, row: &Row) {
        let undo = &mut self.ledger.keys[key].undo;
        undo.has_succeeded = true;
        if format::phase(row) == Phase::Resolved {
            undo.excuse = Some(Excuse::Resolved);
        }
        self.check_undo(key, "succeeded after its caller had undone it");
    }

    fn check_undo(&mut self, callee: Key, violation: &str) {
        let UndoFacts { has_begun: true, has_succeeded: true, excuse, .. } = self.ledger.keys[callee].undo else {
            return;
        };
        note!(self, "key {callee} is both undone and done: {excuse:?}");
        self.require(excuse.is_some(), format_args!("key {callee} {violation}"));
        self.count(Event::UndoneDespite);
    }

    pub(crate) fn note_timeout(&mut self, call: CallId, callee: Key) {
        note!(self, "call {call}: the step that calls key {callee} times out");
        self.count(Event::Timeout);
        self.run(call).has_cancelled_step = true;
        let was_in_call = Some(self.now) == self.run(call).dropped_call_at;
        let undo = &mut self.ledger.keys[callee].undo;
        if !was_in_call && !undo.has_begun {
            undo.excuse = Some(Excuse::TimeoutOutsideCall);
        }
    }

    pub(super) fn note_given_up(&mut self, callee: Key) {
        self.ledger.keys[callee].undo.excuse = Some(Excuse::Parked);
    }

    /// Marks the open calls of an attempt whose key is passing to another owner.
    pub(super) fn note_lost_key(&mut self, owner: Owner) {
        let Some(parent) = self.ledger.call_of(owner) else { return };
        for call in self.ledger.calls.iter_mut().filter(|call| call.parent == Some(parent) && call.ended_at.is_none()) {
            call.is_stale = true;
        }
    }

    /// Called for each row that the store is about to take.
    pub(super) fn note_callee_write(&mut self, key: Key, row: &Row) {
        if !self.works[key].is_callee {
            return;
        }
        if format::says_parked(row) {
            return self.note_given_up(key);
        }
        let last_owner = self.table.get(key).map(|slot| slot.row.owner);
        let Some(claim) = self.ledger.call_of(row.owner).filter(|_| last_owner != Some(row.owner)) else { return };
        let excuse = self.excuse_of_claim(key, claim, row.owner);
        let undo = &mut self.ledger.keys[key].undo;
        undo.excuse = excuse.or(undo.excuse);
    }

    fn excuse_of_claim(&self, key: Key, claim: CallId, owner: Owner) -> Option<Excuse> {
        let Call { process, began_at, .. } = self.ledger.calls[claim];
        let facts = &self.ledger.keys[key];
        // A claim with `recover` cannot be told from those of other calls that its process had open.
        let may_have_sent = |call: &Call| {
            call.request.key == key && call.process == process && call.ended_at.is_none_or(|at| at >= began_at)
        };
        let is_insert = self.table.get(key).is_none();
        let has_held = [Holder::Inserted(owner), Holder::TookOver(owner)].iter().any(|own| facts.holders.contains(own));
        let has_lost = has_held && !matches!(facts.holders.last(), Some(Holder::Inserted(last)) if *last == owner);
        if self.ledger.calls.iter().any(|call| call.is_stale && may_have_sent(call)) {
            Some(Excuse::StaleCaller)
        } else if is_insert && self.works[key].recovers && facts.undo.freed_at.is_some_and(|at| at >= began_at) {
            Some(Excuse::DelayedClaim)
        } else {
            (is_insert && has_lost).then_some(Excuse::TakenBack)
        }
    }
}
