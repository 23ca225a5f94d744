//! Work with `recover` is finished with no caller, not before it is due, and within its limits.

use once::store::{Change, Owner, Row, Write};

use super::ledger::{Call, Ending, Holder};
use crate::callers::Request;
use crate::format;
use crate::settings::{Front, Millis};
use crate::store::Slot;
use crate::tally::Event;
use crate::world::{CallId, Key, Process, World, note};

impl World {
    /// All claims of a handler or a registered closure look alike, so each is a call of its own until its work begins.
    pub(super) fn begin_claim(&mut self, write: &Write, process: Process) -> CallId {
        let key = self.key(&write.id);
        let input = match &write.change {
            Change::Insert { input, .. } if self.works[key].front == Front::Executor => format::saved_input(input),
            Change::Insert { row, .. } => self.request_behind(key, row).0,
            _ => self.bound_input(key),
        };
        self.ledger.calls.push(Call::new(process, Request::plain(key, input), self.now));
        self.ledger.calls.len() - 1
    }

    /// The call whose work is beginning: `caller`, or else the claim that recovery has made.
    pub(crate) fn find_attempt(&mut self, process: Process, caller: Option<CallId>, key: Key, input: u8) -> CallId {
        if let Some(caller) = caller.filter(|_| !self.has_fixed_options(key)) {
            return caller;
        }
        let owner = self.table.get(key).map(|slot| slot.row.owner);
        let claim = owner.and_then(|owner| self.ledger.call_of(owner));
        let claim = claim
            .filter(|claim| self.ledger.calls[*claim].process == process && self.ledger.calls[*claim].run.is_none());
        self.require(claim.is_some(), format_args!("process {process} began work on key {key} without a claim"));
        self.require(input == self.bound_input(key), format_args!("key {key} was run with other input"));
        let (Some(owner), Some(claim)) = (owner, claim) else { return 0 };
        if let Some(caller) = caller {
            note!(self, "call {claim} was the claim of call {caller}");
            self.ledger.assign(owner, Some(caller));
            return caller;
        }
        if self.ledger.keys[key].holders.last() == Some(&Holder::TookOver(owner)) {
            self.count(Event::Recovery);
        }
        self.require(!self.ledger.calls[claim].was_early, format_args!("recovery took key {key} before it was due"));
        claim
    }

    pub(super) fn check_next_attempt(&mut self, key: Key, slot: &Slot, call: CallId) {
        // This attempt may have read the key before a late write parked it again.
        if format::may_park(&slot.row) && self.ledger.keys[key].unparked_by == Some(slot.row.owner) {
            return;
        }
        self.ledger.calls[call].was_early = slot.first_due_at > self.now;
        if format::is_last_attempt(&slot.row) {
            self.require(self.may_seem_plain(key, slot), format_args!("key {key} was taken after its last attempt"));
            self.count(Event::PlainPastLimit);
        }
    }

    pub(super) fn note_limits(&mut self, key: Key, row: &Row) {
        self.ledger.keys[key].may_have_parked |= format::may_park(row);
    }

    /// Only a first attempt that fails has told its caller so.
    pub(super) fn check_input_may_go(&mut self, key: Key, owner: Owner) {
        let is_first = self.ledger.keys[key].holders.last() == Some(&Holder::Inserted(owner));
        let has_failed = self.ledger.run_of(owner).is_none_or(|run| run.ending == Some(Ending::Failed));
        let holds = !self.works[key].recovers || is_first && has_failed;
        self.require(holds, format_args!("key {key} was freed, though recovery had to finish it"));
    }

    /// If the key has `recover` and is unfinished: when it is due.
    pub(crate) fn recovery_due_at(&self, key: Key) -> Option<Millis> {
        let slot = self.table.get(key).filter(|slot| self.works[key].recovers && slot.record.is_none())?;
        // A parked key is not due before it expires, and an operator need not wait for that.
        Some(if slot.row.due_in == slot.row.expires_in { self.now } else { slot.due_at() })
    }

    pub(crate) fn begin_shutdown(&mut self, process: Process) {
        note!(self, "process {process} is told to stop");
        self.has_had_faults = true;
        self.processes[process].is_stopping = true;
    }

    pub(crate) fn note_shutdown(&mut self, process: Process) {
        note!(self, "process {process} has shut down");
        self.count(Event::Shutdown);
        self.has_shut_down = Some(process);
        let is_running =
            |call: &Call| call.process == process && call.run.as_ref().is_some_and(|run| run.ending.is_none());
        let interrupted = self.ledger.calls.iter().position(is_running);
        self.require(interrupted.is_none(), format_args!("a shutdown did not wait for call {interrupted:?}"));
    }
}
