//! A key that was accepted ends, or is parked with an incident. The scheduler's last rounds wait for one or the other.

use once::RecordId;

use crate::callers::Request;
use crate::format;
use crate::settings::Front;
use crate::tally::Event;
use crate::world::{CallId, Key, Process, World, note};

impl World {
    pub(crate) fn check_acceptance(&mut self, call: CallId) {
        note!(self, "call {call} gets a 202");
        let Request { key, input, .. } = self.ledger.calls[call].request;
        let is_stored = self.table.get(key).is_some() && self.bound_input(key) == input;
        self.require(self.works[key].front == Front::Background, format_args!("call {call} got a 202 for no reason"));
        self.require(is_stored, format_args!("call {call} got a 202, but key {key} does not hold its input"));
        self.ledger.keys[key].is_accepted = true;
        self.note_fingerprint_use(call);
        self.count(Event::Accepted);
    }

    pub(crate) fn note_parked_incident(&mut self, process: Process, id: &RecordId) {
        // A death runs destructors here, which it would not in a real process.
        if self.processes[process].is_alive {
            let key = self.key(id);
            note!(self, "process {process} reports that key {key} is parked");
            self.ledger.keys[key].is_parking_reported = true;
        }
    }

    pub(crate) fn check_parking_is_reported(&mut self, key: Key) {
        if !self.works[key].recovers || !self.says_parked(key) {
            return;
        }
        let is_reported = self.ledger.keys[key].is_parking_reported;
        self.require(is_reported, format_args!("key {key} is parked, and no incident has said so"));
        self.count(Event::ParkedByRecovery);
    }

    pub(super) fn says_parked(&self, key: Key) -> bool {
        self.table.get(key).is_some_and(|slot| format::says_parked(&slot.row))
    }
}
