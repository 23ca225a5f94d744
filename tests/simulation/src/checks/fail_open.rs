//! Work runs unguarded only with `fail_open`, after the store has failed, and never for a key known to be in use.

use super::ledger::Call;
use crate::tally::Event;
use crate::world::{CallId, World, note};

impl World {
    pub(crate) fn note_store_call(&mut self, call: CallId, has_failed: bool) {
        self.ledger.calls[call].has_store_failed = has_failed;
    }

    /// Whether the work that is beginning has no claim, since the store failed. Any other is checked as guarded work.
    pub(crate) fn begins_unguarded(&mut self, call: CallId) -> bool {
        let Call { request, has_store_failed, has_met_key, .. } = self.ledger.calls[call];
        if !self.settings.fail_open || !has_store_failed || self.works[request.key].recovers {
            return false;
        }
        note!(self, "call {call}: its work runs unguarded");
        self.require(!has_met_key, format_args!("call {call} ran unguarded, though it had found its key in use"));
        self.ledger.calls[call].is_unguarded = true;
        self.count(Event::Unguarded);
        true
    }
}
