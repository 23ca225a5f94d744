//! What each key's work consists of.

use fastrand::Rng;

use crate::settings::{Front, Millis, Settings, draw_max_attempts, pick};
use crate::world::Key;

/// The step around the call of each key. A history has no more keys than this.
const CALL_STEPS: [&str; 6] = ["call 0", "call 1", "call 2", "call 3", "call 4", "call 5"];
/// A callee's callee makes no calls.
const MAX_DEPTH: u8 = 2;

pub(crate) const CHARGE: StepSpec = StepSpec::plain("charge");
pub(crate) const UNDO: StepSpec = StepSpec::plain("undo");
pub(super) const UNDO_CALL: StepSpec = StepSpec::plain("undo call");

/// Every attempt goes through the same stages. Their failures and durations differ.
#[derive(Debug)]
pub(crate) struct Work {
    /// Whether only other work calls it.
    pub(crate) is_callee: bool,
    pub(crate) front: Front,
    pub(crate) recovers: bool,
    pub(crate) max_attempts: u32,
    pub(super) stages: Vec<Stage>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Stage {
    /// Code that is no step. It takes time, and may fail.
    Code,
    /// Its error is passed up.
    Step(StepSpec),
    /// The work goes on after any error of it.
    Optional(StepSpec),
    /// The second starts after a delay, so it may follow the first one's failure.
    SideBySide(StepSpec, StepSpec, Millis),
    /// After any error of [`CHARGE`], the work calls [`UNDO`] and gives its final answer.
    Charge,
    Call(CallSpec, OnFailure),
    /// Both calls are made, and then the first error is passed up.
    FanOut {
        calls: [CallSpec; 2],
        is_concurrent: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StepSpec {
    pub(crate) name: &'static str,
    pub(crate) is_at_most_once: bool,
}

/// A guarded call that work makes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CallSpec {
    pub(crate) callee: Key,
    pub(crate) place: Place,
    /// Whether a call that fails is made once more.
    pub(super) is_repeated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Place {
    BetweenSteps,
    Step,
    AlwaysRetriedStep,
    /// The step's closure returns the call's failure as its `Ok` value.
    SwallowingStep,
    StepUnderTimeout,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum OnFailure {
    PassUp,
    GoOn,
    /// The work calls [`UNDO_CALL`] and gives its final answer.
    Undo,
    /// The same in the last attempt, or after a saved or final failure. Any other is passed up.
    UndoAtLast,
}

impl StepSpec {
    const fn plain(name: &'static str) -> Self {
        Self { name, is_at_most_once: false }
    }
}

impl std::fmt::Debug for StepSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.name, if self.is_at_most_once { " (at most once)" } else { "" })
    }
}

impl CallSpec {
    pub(super) fn step(&self) -> StepSpec {
        StepSpec::plain(CALL_STEPS[self.callee])
    }
}

impl Work {
    /// The work of every key in a history. A callee comes after its caller.
    pub(crate) fn draw_all(rng: &mut Rng, settings: &Settings) -> Vec<Self> {
        let mut planner = Planner { rng, settings, works: Vec::new() };
        planner.add_work(0);
        if !settings.is_nested && planner.rng.u8(..4) == 0 {
            planner.add_work(0);
        }
        planner.works
    }

    /// Whether the work undoes something after a failure of this step.
    pub(crate) fn undoes(&self, step: &str) -> bool {
        self.stages.iter().any(|stage| match stage {
            Stage::Charge => step == CHARGE.name,
            Stage::Call(call, OnFailure::Undo | OnFailure::UndoAtLast) => step == call.step().name,
            _ => false,
        })
    }
}

struct Planner<'a> {
    rng: &'a mut Rng,
    settings: &'a Settings,
    works: Vec<Work>,
}

impl Planner<'_> {
    fn add_work(&mut self, depth: u8) -> Key {
        let key = self.works.len();
        let is_callee = depth > 0;
        let front = if is_callee { Front::Executor } else { self.settings.front };
        let may_recover = self.settings.has_recovery && front != Front::Layer;
        let recovers = may_recover && (front == Front::Background || !self.settings.is_nested || self.rng.u8(..3) > 0);
        let max_attempts = if is_callee { draw_max_attempts(self.rng) } else { self.settings.max_attempts };
        self.works.push(Work { is_callee, front, recovers, max_attempts, stages: Vec::new() });
        let makes_calls = self.settings.is_nested && depth < MAX_DEPTH && (!is_callee || self.rng.u8(..3) == 0);
        self.works[key].stages = match makes_calls {
            true => self.draw_calls(depth),
            false => self.draw_steps(if is_callee { 1 } else { 3 }),
        };
        key
    }

    fn draw_steps(&mut self, most: usize) -> Vec<Stage> {
        let rng = &mut *self.rng;
        if rng.usize(..most + 2) == 0 {
            return vec![Stage::Code];
        }
        let mut stages = Vec::new();
        let mut has_charge = false;
        for names in [["a", "b"], ["c", "d"], ["e", "f"]].into_iter().take(rng.usize(1..=most)) {
            let [one, other] = names.map(|name| StepSpec { name, is_at_most_once: rng.u8(..3) == 0 });
            stages.extend(rng.bool().then_some(Stage::Code));
            stages.push(match rng.u8(..8) {
                0 => Stage::Optional(one),
                1 | 2 => Stage::SideBySide(one, other, pick(rng, &[0, 0, 20])),
                3 | 4 if !std::mem::replace(&mut has_charge, true) => Stage::Charge,
                _ => Stage::Step(one),
            });
        }
        stages.extend(rng.bool().then_some(Stage::Code));
        stages
    }

    fn draw_calls(&mut self, depth: u8) -> Vec<Stage> {
        let mut stages = Vec::new();
        stages.extend(pick(self.rng, &[None, None, Some(Stage::Code), Some(Stage::Step(StepSpec::plain("before")))]));
        for _ in 0..pick(self.rng, &[1, 1, 2]) {
            match CALL_STEPS.len() - self.works.len() {
                0 => break,
                2.. if self.rng.u8(..6) == 0 => stages.push(self.draw_fan_out()),
                _ => stages.push(self.draw_call(depth)),
            }
        }
        let after = StepSpec { name: "after", is_at_most_once: self.rng.u8(..4) == 0 };
        stages.extend(pick(self.rng, &[None, Some(Stage::Step(after)), Some(Stage::Optional(after))]));
        stages.extend((self.rng.u8(..3) == 0).then_some(Stage::Code));
        stages
    }

    /// An undo follows only a call inside a plain step, since nothing else keeps a later attempt from making the call.
    fn draw_call(&mut self, depth: u8) -> Stage {
        use OnFailure::{GoOn, PassUp, Undo, UndoAtLast};
        let (place, choices): (_, &[_]) = match self.rng.u8(..8) {
            0 | 1 => (Place::BetweenSteps, &[PassUp, GoOn]),
            2 => (Place::AlwaysRetriedStep, &[PassUp, GoOn]),
            3 => (Place::SwallowingStep, &[GoOn, Undo, Undo]),
            4 => (Place::StepUnderTimeout, &[PassUp, GoOn, Undo, UndoAtLast]),
            _ => (Place::Step, &[PassUp, GoOn, Undo, Undo, UndoAtLast]),
        };
        let callee = self.add_work(depth + 1);
        Stage::Call(CallSpec { callee, place, is_repeated: self.rng.u8(..6) == 0 }, pick(self.rng, choices))
    }

    fn draw_fan_out(&mut self) -> Stage {
        let place = pick(self.rng, &[Place::BetweenSteps, Place::AlwaysRetriedStep]);
        let calls = [(); 2].map(|()| CallSpec { callee: self.add_work(MAX_DEPTH), place, is_repeated: false });
        Stage::FanOut { calls, is_concurrent: self.rng.bool() }
    }
}
