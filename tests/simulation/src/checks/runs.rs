//! When work and its steps may begin.

use once::{Error, OnInterrupt};

use super::ledger::{Call, Ending, Holder, Run};
use crate::callers::Request;
use crate::format::{self, Progress};
use crate::settings::Front;
use crate::tally::Event;
use crate::work::{CHARGE, Failure, StepSpec, UNDO};
use crate::world::{CallId, Key, Process, World, note};

impl World {
    pub(crate) fn begin_call(&mut self, process: Process, request: Request) -> CallId {
        let call = self.ledger.calls.len();
        note!(self, "call {call} on process {process}: {request:?}");
        self.count(match self.works[request.key].front {
            Front::Executor => Event::Call,
            Front::Handler | Front::Background => Event::Request,
            Front::Layer => Event::LayerRequest,
        });
        let parked_after = self.is_past_resuming(request.key).then(|| self.ledger.keys[request.key].holders.len());
        let began_in_shutdown = self.processes[process].is_stopping;
        self.ledger.calls.push(Call { parked_after, began_in_shutdown, ..Call::new(process, request, self.now) });
        call
    }

    /// Whether the key is parked, or will be as soon as its owner leaves it.
    pub(super) fn is_past_resuming(&self, key: Key) -> bool {
        let (facts, is_held) = (&self.ledger.keys[key], self.settings.on_interrupt == OnInterrupt::Hold);
        let slot = self.table.get(key).filter(|slot| slot.record.is_none() && self.now >= facts.parks_at);
        slot.is_some_and(|slot| !slot.journal.is_empty() || facts.was_suspended || is_held)
    }

    pub(crate) fn begin_run(&mut self, call: CallId) {
        note!(self, "call {call}: attempt {} begins", once::attempt().number());
        let Call { request: Request { key, .. }, parked_after, .. } = self.ledger.calls[call];
        self.ledger.calls[call].run = Some(Run::default());
        self.ledger.calls[call].confirmed_at = self.now;
        self.ledger.calls[call].resumes = self.table.get(key).is_some_and(|slot| !slot.journal.is_empty());
        let holders = &self.ledger.keys[key].holders;
        let only_takeovers = |since: usize| holders[since..].iter().all(|holder| matches!(holder, Holder::TookOver(_)));
        let is_parked = parked_after.is_some_and(only_takeovers);
        self.require(!is_parked, format_args!("call {call} began an attempt at key {key}, which is parked"));
        self.require(self.has_key(call), format_args!("call {call} began its work without its key"));
        self.check_inner_run(call);
    }

    pub(crate) fn end_run(&mut self, call: CallId, ending: Ending) {
        // A death drops tasks in no fixed order.
        if self.processes[self.ledger.calls[call].process].is_alive {
            note!(self, "call {call}: its work ends: {ending:?}");
        }
        self.run(call).ending = Some(ending);
    }

    pub(crate) fn begin_step(&mut self, call: CallId, step: StepSpec) {
        note!(self, "call {call}: step {step:?} begins");
        self.count(if step == UNDO { Event::Undo } else { Event::Step });
        self.check_step_may_follow_calls(call, step);
        self.run(call).has_steps = true;
        let (key, name, has_key) = (self.ledger.calls[call].request.key, step.name, self.has_key(call));
        let [is_saved, is_charge_saved] =
            [name, CHARGE.name].map(|name| matches!(self.progress(key, name), Some(Progress::Saved(_))));
        let facts = &mut self.ledger.keys[key];
        if facts.has_expired {
            return;
        }
        let is_undone = facts.step(UNDO.name).begun > 0;
        let facts = facts.step(name);
        facts.begun += 1;
        if step.is_at_most_once && facts.begun > 1 {
            let is_allowed = facts.begun <= 1 + facts.allowed_again;
            self.require(is_allowed, format_args!("the at-most-once step {name} of key {key} began twice"));
            self.count(Event::AtMostOnceAgain);
        }
        self.require(
            step != UNDO || !is_charge_saved,
            format_args!("the charge of key {key} was saved, and is undone"),
        );
        self.require(!is_saved, format_args!("the saved step {name} of key {key} ran again"));
        self.require(step != CHARGE || !is_undone, format_args!("the charge of key {key} ran again after its undo"));
        self.require(has_key, format_args!("call {call} began step {name} without its key"));
        // A real store can lose a key within its lease, so the lease alone is not enough.
        let is_confirmed = self.ledger.calls[call].confirmed_at == self.now;
        self.require(is_confirmed, format_args!("call {call} waited, and began step {name} without asking the store"));
        if self.is_past_resuming(key) {
            let resumes = self.ledger.calls[call].resumes;
            self.require(!resumes, format_args!("call {call} resumed key {key}, and began step {name} too late"));
            self.count(Event::StepPastResuming);
        }
    }

    pub(crate) fn end_step(
        &mut self,
        call: CallId,
        step: StepSpec,
        effect: Option<u32>,
        is_ok: bool,
        allows_retry: bool,
    ) {
        note!(self, "call {call}: step {step:?} returns: ok {is_ok}, effect {effect:?}, allows a retry {allows_retry}");
        let facts = self.ledger.keys[self.ledger.calls[call].request.key].step(step.name);
        facts.effect = effect.or(facts.effect);
        facts.allowed_again += u32::from(allows_retry);
        self.run(call).succeeded.extend(is_ok.then_some(step.name));
    }

    /// The work goes on only from a value that the store has.
    pub(crate) fn check_step_result(&mut self, call: CallId, step: StepSpec, result: &Result<u32, Failure>) {
        note!(self, "call {call}: step {step:?} gives {result:?}");
        let (key, name) = (self.ledger.calls[call].request.key, step.name);
        match result {
            Ok(value) => {
                let is_saved = self.ledger.keys[key].step(name).saved_values.contains(value);
                self.require(is_saved, format_args!("step {name} of key {key} gave a value that was never saved"));
                self.run(call).has_steps = true;
                if !self.run(call).succeeded.contains(&name) {
                    self.count(Event::StepReplay);
                }
            }
            Err(Failure::Once(Error::OutcomeUnknown)) => {
                self.require(step.is_at_most_once, format_args!("the plain step {name} has an unknown outcome"));
                self.count(Event::StepUnknown);
            }
            Err(Failure::Once(Error::StepFailed(_))) => self.count(Event::SavedFailure),
            Err(Failure::Once(error)) => {
                self.require(error.is_retryable(), format_args!("step {name} gave: {error}"));
                self.note_refused_step(call, error);
            }
            Err(Failure::Own | Failure::Declined(_)) => {}
        }
    }

    /// Under `"hold"`, only a failure or an operator lets one run follow another.
    pub(crate) fn check_held_work(&mut self) {
        for key in 0..self.ids.len() {
            let facts = &self.ledger.keys[key];
            if self.settings.on_interrupt != OnInterrupt::Hold || facts.has_expired {
                continue;
            }
            let (mut held_by, mut seen, mut ran_again) = (None, Vec::new(), None);
            for holder in &facts.holders {
                let (Holder::Inserted(owner) | Holder::TookOver(owner)) = *holder else {
                    held_by = None;
                    continue;
                };
                let Some(run) = self.ledger.run_of(owner) else { continue };
                if held_by.is_some() && !seen.contains(&owner) {
                    ran_again = self.ledger.call_of(owner);
                }
                seen.push(owner);
                // An answer that ignores a refused step may count as a failure.
                let has_refused_step = run.has_refused_step || (run.has_cancelled_step && run.has_callee);
                let is_premature = matches!(run.ending, Some(Ending::Answered(_))) && has_refused_step;
                held_by = (run.ending != Some(Ending::Failed) && !is_premature).then_some(owner);
            }
            self.require(
                ran_again.is_none(),
                format_args!("the held work of key {key} ran again in call {ran_again:?}"),
            );
        }
    }

    /// The value of the step's last effect, if it has had one.
    pub(crate) fn effect_of(&mut self, key: Key, step: &str) -> Option<u32> {
        self.ledger.keys[key].step(step).effect
    }

    pub(crate) fn has_live_run(&self, key: Key) -> bool {
        let mut runs =
            self.ledger.calls.iter().filter(|call| call.request.key == key).filter_map(|call| call.run.as_ref());
        runs.any(|run| run.ending.is_none())
    }

    pub(super) fn has_key(&self, call: CallId) -> bool {
        let Call { request, owner, .. } = self.ledger.calls[call];
        self.table.get(request.key).is_some_and(|slot| Some(slot.row.owner) == owner && slot.record.is_none())
    }

    fn progress(&self, key: Key, step: &str) -> Option<Progress> {
        format::progress(&self.table.get(key)?.journal, step)
    }

    pub(super) fn run(&mut self, call: CallId) -> &mut Run {
        self.ledger.calls[call].run.as_mut().expect("its work has begun")
    }
}
