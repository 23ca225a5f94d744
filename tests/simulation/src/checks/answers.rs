//! What callers may be told: one answer for a key, only for its input, and in the end always.

use once::store::{Change, Written};
use once::{Error, OnInterrupt};

use super::ledger::{Call, Ending, Heard, owner_of};
use crate::callers::Request;
use crate::format::{self, Phase};
use crate::settings::Millis;
use crate::tally::Event;
use crate::work::Failure;
use crate::world::{CallId, Key, World, note};

impl World {
    /// Notes what a reply tells the call that the write was for.
    pub(crate) fn note_reply(&mut self, change: &Change, written: &Written) {
        let Some(owner) = owner_of(change) else { return };
        let Some(call) = self.ledger.call_of(owner).map(|call| &mut self.ledger.calls[call]) else { return };
        // A batch goes on after its callers have timed out. Only a completion's caller would have answered by then.
        let is_heard = !self.settings.has_batches || matches!(change, Change::Replace { record: Some(_), .. });
        match written {
            Written::Applied => (call.heard, call.confirmed_at) = (Heard::Own, self.now),
            Written::Refused(Some(found)) if found.row.owner == owner => {
                (call.heard, call.confirmed_at) = (Heard::Own, self.now);
            }
            Written::Refused(Some(found)) if is_heard && call.run.is_some() => {
                call.heard = if format::phase(&found.row) == Phase::Resolved { Heard::Resolved } else { Heard::Taken };
            }
            Written::Refused(Some(_)) if is_heard && matches!(change, Change::Insert { .. }) => call.has_met_key = true,
            _ => {}
        }
    }

    pub(crate) fn check_answer(&mut self, call: CallId, result: &Result<u32, Failure>, is_replay: bool) {
        note!(self, "call {call} gets {result:?}{}", if is_replay { ", replayed" } else { "" });
        if self.ledger.calls[call].is_unguarded {
            return self.require(result.is_ok(), format_args!("the unguarded call {call} failed"));
        }
        let key = self.ledger.calls[call].request.key;
        self.note_result(key, result);
        match result {
            Ok(answer) => self.check_value(call, *answer, is_replay),
            Err(Failure::Declined(answer)) if is_replay || self.is_record(key, *answer) => {
                self.check_value(call, *answer, is_replay);
            }
            Err(Failure::Once(error)) => self.check_refusal(call, error),
            Err(Failure::Own | Failure::Declined(_)) => {}
        }
    }

    pub(crate) fn check_rejection(&mut self, call: CallId) {
        note!(self, "call {call} gets a 415");
        self.require(self.ledger.calls[call].request.is_malformed, format_args!("call {call} got another's 415"));
        self.count(Event::Rejection);
    }

    pub(super) fn is_record(&self, key: Key, answer: u32) -> bool {
        self.ledger.keys[key].records.iter().any(|(record, _)| *record == answer)
    }

    pub(crate) fn note_result(&mut self, key: Key, result: &Result<u32, Failure>) {
        let needs_operator = matches!(result, Err(Failure::Once(Error::OutcomeUnknown | Error::StepFailed(_))));
        self.ledger.keys[key].needs_operator = needs_operator;
    }

    fn check_value(&mut self, call: CallId, answer: u32, is_replay: bool) {
        let Call { request: Request { key, input, wait, .. }, began_at, heard, ref run, .. } = self.ledger.calls[call];
        let (ending, has_steps) = run.as_ref().map_or((None, false), |run| (run.ending, run.has_steps));
        let facts = &mut self.ledger.keys[key];
        if let Some(&(_, bound_input)) = facts.records.iter().find(|(record, _)| *record == answer) {
            facts.answered_at = Some(self.now);
            let is_only = facts.records.len() == 1 || facts.has_expired;
            self.require(is_only, format_args!("key {key} has had two records"));
            self.require(input == bound_input, format_args!("call {call} got the answer to other input"));
            self.note_fingerprint_use(call);
            if is_replay {
                let has_waited = wait > 0 && self.now - began_at > 10;
                self.count(if has_waited { Event::ReplayAfterWaiting } else { Event::Replay });
            }
            return;
        }
        let is_own = ending == Some(Ending::Answered(answer));
        let exception = match heard {
            Heard::Own if self.has_had_faults => Some(Event::UnconfirmedAnswer),
            Heard::Taken if !has_steps => Some(Event::SideBySideAnswer),
            _ => None,
        };
        self.require(
            is_own && exception.is_some(),
            format_args!("call {call} got an answer that is not that of key {key}"),
        );
        exception.into_iter().for_each(|exception| self.count(exception));
    }

    fn check_refusal(&mut self, call: CallId, error: &Error) {
        let Call { request: Request { key, .. }, parked_after, ref run, .. } = self.ledger.calls[call];
        let has_run = run.is_some();
        match error {
            Error::Mismatch => self.check_mismatch(call),
            Error::InProgress => self.count(Event::InProgress),
            Error::Store(_) => {
                self.require(self.has_had_faults, format_args!("call {call} found a sound store unavailable"))
            }
            Error::OutcomeUnknown | Error::StepFailed(_) if has_run => {}
            Error::OutcomeUnknown if parked_after.is_some() || self.ledger.keys[key].may_have_parked => {
                self.count(Event::Parked)
            }
            Error::OutcomeUnknown if self.settings.on_interrupt == OnInterrupt::Hold => self.count(Event::Held),
            // The key was parked while the call was under way, or while an operator's `retry` was.
            Error::OutcomeUnknown if self.is_past_resuming(key) || self.has_paused_for_days => {}
            _ => self.require(false, format_args!("call {call} was refused for no reason: {error}")),
        }
    }

    /// Whether a caller has had the key's stored answer since `since`. A callee need only be done with recovery.
    pub(crate) fn is_finished(&self, key: Key, since: Millis) -> bool {
        if self.works[key].is_callee {
            return self.recovery_due_at(key).is_none() || self.says_parked(key);
        }
        self.ledger.keys[key].answered_at.is_some_and(|at| at >= since)
    }

    /// A parked callee that its caller has undone is left as it is.
    pub(crate) fn needs_operator(&self, key: Key) -> bool {
        let facts = &self.ledger.keys[key];
        if self.says_parked(key) { !facts.undo.has_begun } else { facts.needs_operator }
    }

    /// The input that a retry must have.
    pub(crate) fn bound_input(&self, key: Key) -> u8 {
        self.ledger.keys[key].input
    }
}
