//! Work that calls other work: an unfinished call holds back its caller's steps, and keeps its caller's key.
//!
//! The engine also takes a call for unfinished when it cannot know better, as after a lost reply. These checks use only
//! the calls that are unfinished beyond doubt. `undoing` checks the outcome of all of them.

use once::Error;
use once::store::Owner;

use super::ledger::{Call, Ending, Run};
use crate::callers::Request;
use crate::format::{self, Phase};
use crate::tally::Event;
use crate::work::{CallSpec, Failure, Place, StepSpec};
use crate::world::{CallId, Key, World, note};

impl Run {
    /// The callee that keeps steps from starting.
    fn blocked_by(&self) -> Option<Key> {
        self.unfinished.iter().find(|call| call.place != Place::AlwaysRetriedStep).map(|call| call.callee)
    }
}

impl World {
    pub(crate) fn begin_inner_call(&mut self, parent: CallId, request: Request) -> CallId {
        note!(self, "call {parent}: its work calls key {}", request.key);
        let is_innermost = self.works[self.ledger.calls[parent].request.key].is_callee;
        self.count(if is_innermost { Event::InnermostCall } else { Event::InnerCall });
        let call = self.begin_call(self.ledger.calls[parent].process, request);
        self.ledger.calls[call].parent = Some(parent);
        self.ledger.calls[call].is_stale = !self.has_key(parent);
        call
    }

    pub(super) fn check_inner_run(&mut self, call: CallId) {
        let Some(parent) = self.ledger.calls[call].parent else { return };
        self.run(parent).has_callee = true;
        self.require(
            !self.meets_shutdown(call),
            format_args!("call {parent} has `recover`, and ran call {call} in a shutdown"),
        );
    }

    pub(crate) fn end_inner_call(&mut self, call: CallId, spec: CallSpec, result: &Result<u32, Failure>) {
        let has_run = self.ledger.calls[call].run.is_some();
        let is_unfinished = match result {
            Ok(_) => false,
            Err(Failure::Declined(answer)) if self.is_record(spec.callee, *answer) => {
                self.count(Event::CalleeDeclined);
                false
            }
            Err(Failure::Once(Error::OutcomeUnknown)) if !has_run => {
                self.note_given_up(spec.callee);
                self.count(Event::CalleeParked);
                false
            }
            Err(Failure::Once(Error::Store(_))) if self.meets_shutdown(call) => {
                self.count(Event::CallHandedOver);
                true
            }
            Err(Failure::Once(error)) if error.is_retryable() => true,
            Err(_) => self.may_succeed_later(call),
        };
        if is_unfinished {
            note!(self, "call {call} is unfinished");
            self.count(match spec.place {
                Place::BetweenSteps => Event::UnfinishedBetweenSteps,
                Place::AlwaysRetriedStep => Event::UnfinishedInRetriedStep,
                _ => Event::UnfinishedInStep,
            });
        }
        self.close_inner_call(call, spec, is_unfinished);
    }

    /// Does nothing if the call has ended.
    pub(crate) fn drop_inner_call(&mut self, call: CallId, spec: CallSpec) {
        let Call { ended_at: None, parent: Some(parent), process, ref run, .. } = self.ledger.calls[call] else {
            return;
        };
        if !self.processes[process].is_alive {
            self.ledger.calls[call].ended_at = Some(self.now);
            return;
        }
        let was_in_work = run.as_ref().is_some_and(|run| run.ending == Some(Ending::Interrupted));
        let is_unfinished = self.works[spec.callee].recovers || !was_in_work;
        note!(self, "call {call} is dropped{}", if is_unfinished { ", and unfinished" } else { "" });
        if is_unfinished {
            self.count(Event::UnfinishedDropped);
        }
        self.run(parent).dropped_call_at = Some(self.now);
        self.close_inner_call(call, spec, is_unfinished);
    }

    fn close_inner_call(&mut self, call: CallId, spec: CallSpec, is_unfinished: bool) {
        self.ledger.calls[call].ended_at = Some(self.now);
        let run = self.run(self.ledger.calls[call].parent.expect("work made the call"));
        let was_unfinished = run.unfinished.iter().any(|other| other.callee == spec.callee);
        run.unfinished.retain(|other| other.callee != spec.callee);
        run.unfinished.extend(is_unfinished.then_some(spec));
        run.has_callee |= is_unfinished;
        if was_unfinished && !is_unfinished {
            self.count(Event::FinishedByRepeat);
        }
    }

    /// For a call whose work has failed.
    fn may_succeed_later(&self, call: CallId) -> bool {
        let Call { request: Request { key, .. }, owner: Some(owner), run: Some(ref run), .. } = self.ledger.calls[call]
        else {
            return false;
        };
        let Some(slot) = self.table.get(key).filter(|_| self.has_key(call) && !self.has_taken_back(key, owner)) else {
            return run.is_stopped() && !self.works[key].recovers;
        };
        let is_ending_unconfirmed = format::phase(&slot.row) == Phase::Running;
        !format::says_parked(&slot.row) && (self.works[key].recovers || run.is_stopped() || is_ending_unconfirmed)
    }

    /// Whether a shutdown must refuse this call, so that its caller is handed over.
    fn meets_shutdown(&self, call: CallId) -> bool {
        let calls = &self.ledger.calls;
        let mut callers = std::iter::successors(calls[call].parent, |call| calls[*call].parent);
        calls[call].began_in_shutdown && callers.all(|caller| self.works[calls[caller].request.key].recovers)
    }

    pub(super) fn check_step_may_follow_calls(&mut self, call: CallId, step: StepSpec) {
        if let Some(callee) = self.run(call).blocked_by() {
            let name = step.name;
            self.require(
                false,
                format_args!("call {call} began step {name} while its call of key {callee} was unfinished"),
            );
        }
    }

    pub(super) fn note_refused_step(&mut self, call: CallId, error: &Error) {
        let run = self.run(call);
        run.has_refused_step = true;
        if matches!(error, Error::InProgress) && run.blocked_by().is_some() {
            run.has_held_back_step = true;
            self.count(Event::StepHeldBack);
        }
    }

    pub(super) fn check_no_step_was_held_back(&mut self, key: Key, owner: Owner) {
        let is_premature = self.ledger.run_of(owner).is_some_and(|run| run.has_held_back_step);
        self.require(!is_premature, format_args!("key {key} was completed without a step that a call had held back"));
    }

    /// A step's closure is returning `value` in place of its call's error.
    pub(crate) fn note_swallowed(&mut self, call: CallId, callee: Key, value: u32) {
        if self.run(call).unfinished.iter().any(|call| call.callee == callee) {
            self.ledger.keys[self.ledger.calls[call].request.key].premature_values.push(value);
            self.count(Event::UnfinishedSwallowed);
        }
    }

    pub(super) fn check_value_is_not_premature(&mut self, key: Key, step: &str, value: u32) {
        let is_premature = self.ledger.keys[key].premature_values.contains(&value);
        self.require(!is_premature, format_args!("step {step} of key {key} was saved while its call was unfinished"));
    }

    /// Recovery must finish work whose callee ran or is unfinished, so its key is not freed.
    pub(super) fn check_caller_may_go(&mut self, key: Key, owner: Owner) {
        let has_callee = self.ledger.run_of(owner).is_some_and(|run| run.has_callee);
        self.require(
            !has_callee || !self.works[key].recovers,
            format_args!("key {key} has `recover`, and was freed after its callee ran or was unfinished"),
        );
    }
}
