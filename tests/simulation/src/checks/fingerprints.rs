//! A call with a key's own input is refused only if the key was claimed under a newer rule than the call's.

use once::Compare;
use once::store::Row;

use super::ledger::{Call, Holder};
use crate::format;
use crate::settings::Front;
use crate::tally::Event;
use crate::world::{CallId, Key, World};

impl World {
    /// Called for an insert. An owner who takes a key back gives it the fingerprint that it had.
    pub(super) fn note_fingerprint(&mut self, key: Key, call: CallId, row: &Row) {
        if self.ledger.keys[key].holders.contains(&Holder::TookOver(row.owner)) {
            return;
        }
        let source = match self.works[key].front {
            Front::Executor => (self.ledger.calls[call].request.input, self.rule_of(call)),
            _ => self.request_behind(key, row),
        };
        self.ledger.keys[key].fingerprints.push(source);
    }

    /// The input and the rule that give a row's fingerprint.
    pub(super) fn request_behind(&mut self, key: Key, row: &Row) -> (u8, Compare) {
        let mut sources = [Compare::Bytes, Compare::Content].into_iter().flat_map(|rule| [(0, rule), (1, rule)]);
        let source = sources.find(|(input, rule)| format::request_fingerprint(key, *input, *rule) == row.fingerprint);
        self.require(source.is_some(), format_args!("key {key} has the fingerprint of no request"));
        source.unwrap_or_default()
    }

    pub(super) fn check_mismatch(&mut self, call: CallId) {
        let request = self.ledger.calls[call].request;
        let fingerprints = &self.ledger.keys[request.key].fingerprints;
        if fingerprints.iter().any(|(input, _)| *input != request.input) {
            return self.count(Event::Mismatch);
        }
        let has_newer = fingerprints.iter().any(|(_, rule)| *rule == Compare::Content);
        let holds = has_newer && self.rule_of(call) == Compare::Bytes;
        self.require(holds, format_args!("call {call} was refused for other input, though it has the key's own"));
        self.count(Event::NewerFingerprint);
    }

    pub(super) fn note_fingerprint_use(&mut self, call: CallId) {
        let latest = self.ledger.keys[self.ledger.calls[call].request.key].fingerprints.last();
        if latest.is_some_and(|(_, rule)| *rule == Compare::Bytes) && self.rule_of(call) == Compare::Content {
            self.count(Event::OlderFingerprint);
        }
    }

    /// A body without a `Content-Type` is compared by its bytes.
    fn rule_of(&self, call: CallId) -> Compare {
        let Call { request, process, .. } = self.ledger.calls[call];
        if request.is_malformed || self.works[request.key].is_callee {
            Compare::Bytes
        } else {
            self.compare_of(process)
        }
    }
}
