//! The path that work takes through its steps, and what a retry must be given to take it again.
//!
//! Most work needs no record of it: it passes failures up, and gets values in the order of their entries.
//! The path is saved only when a step is about to run after the work went on from a failure, or got values
//! in another order. Nothing here does I/O.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::format::journal::{Journal, PathItem, Progress, StepEnd};

/// Where a saved result comes in the order of replays.
pub(super) type Place = u64;

/// A step that has to run comes after every replay.
pub(super) const LAST: Place = Place::MAX;

/// What a call of a step gets.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Plan {
    Run,
    /// What the journal has for it: its value, or why there is none.
    Replay,
    Fail,
    /// It stays pending, so that what cancelled it after this long does so again.
    Stall(Duration),
}

/// How a call of a step ended in this attempt.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Exit {
    With(StepEnd),
    /// It was told to retry, so the work has not learnt its result.
    Refused,
    /// Its failure is on the path already, or must not be saved.
    Unrecorded,
}

#[derive(Default)]
struct Step {
    /// The saved failures that this attempt has yet to be given.
    failures: VecDeque<(Place, StepEnd)>,
    /// Of the value that an earlier attempt saved.
    place: Option<Place>,
    /// Of its value's entry, unless the value is on the path.
    number: Option<u32>,
    is_on_path: bool,
    /// When its first call in this attempt began and ended, counted in calls.
    first_call: Option<Range<u64>>,
}

#[derive(Default)]
pub(super) struct Path {
    /// The saved path, and then what the work has been given since.
    items: Vec<PathItem>,
    /// How many items the store must have before a step runs, and how many it is known to have.
    required: usize,
    confirmed: usize,
    steps: HashMap<Arc<str>, Step>,
    /// Of the saved results that the work has not been given yet.
    places: BTreeSet<Place>,
    /// The steps that have failed after the required items, and those whose last call was refused.
    failed: HashSet<Arc<str>>,
    refused: HashSet<Arc<str>>,
    /// The numbers of values that are saved, or being saved, for calls that have not ended.
    undelivered: BTreeSet<u32>,
    last_delivered: Option<u32>,
    is_out_of_order: bool,
    calls: u64,
}

impl Path {
    pub(super) fn of(journal: &Journal) -> Self {
        let saved = journal.path.len();
        let mut path = Self { items: journal.path.clone(), required: saved, confirmed: saved, ..Self::default() };
        for (name, progress, number) in journal.steps().filter(|(_, progress, _)| **progress != Progress::Failed) {
            let number = matches!(progress, Progress::Saved(_)).then_some(number);
            let place = number.map(|number| saved as Place + Place::from(number));
            path.steps.insert(name.into(), Step { place, number, ..Step::default() });
        }
        for (place, (name, end)) in (0..).zip(&journal.path) {
            let step = path.steps.entry(name.clone()).or_default();
            match end {
                StepEnd::Value => (step.place, step.number, step.is_on_path) = (Some(place), None, true),
                _ => step.failures.push_back((place, *end)),
            }
        }
        let places = |step: &Step| step.failures.iter().map(|(place, _)| *place).chain(step.place).collect::<Vec<_>>();
        path.places = path.steps.values().flat_map(places).collect();
        path
    }

    /// Notes a call. `may_run` is whether the journal has nothing that stands in for running the step.
    pub(super) fn call(&mut self, name: &Arc<str>, may_run: bool) -> (Plan, Place) {
        self.calls += 1;
        let step = self.steps.entry(name.clone()).or_default();
        step.first_call.get_or_insert(self.calls..u64::MAX);
        match step.failures.pop_front() {
            Some((place, StepEnd::Cancelled(after))) => return (Plan::Stall(after), place),
            Some((place, _)) => return (Plan::Fail, place),
            None if may_run => {}
            None => {
                self.undelivered.extend(step.number);
                return (Plan::Replay, step.place.unwrap_or(LAST));
            }
        }
        if self.is_out_of_order || self.goes_on_from(&self.failed, name) {
            self.require_all();
        }
        (Plan::Run, LAST)
    }

    /// Whether calling `name` now would go on from a step whose result the work has not learnt.
    pub(super) fn goes_on_from_a_refusal(&self, name: &str) -> bool {
        self.goes_on_from(&self.refused, name)
    }

    /// Trying a step again is not going on from its own failure, nor from that of a step which began beside it.
    fn goes_on_from(&self, failed: &HashSet<Arc<str>>, name: &str) -> bool {
        let first_call = |name: &str| self.steps.get(name).and_then(|step| step.first_call.clone()).unwrap_or_default();
        let own = first_call(name);
        failed.iter().any(|other| {
            let other = first_call(other);
            other.end <= own.start || own.end <= other.start
        })
    }

    /// Notes that a step's value is being written under this number.
    pub(super) fn saving(&mut self, name: &str, number: u32) {
        if let Some(step) = self.steps.get_mut(name).filter(|step| !step.is_on_path) {
            step.number.replace(number).inspect(|earlier| _ = self.undelivered.remove(earlier));
            self.undelivered.insert(number);
        }
    }

    pub(super) fn exit(&mut self, name: &Arc<str>, place: Place, exit: Exit) {
        self.places.remove(&place);
        let Some(step) = self.steps.get_mut(name) else { return };
        step.first_call.iter_mut().for_each(|call| call.end = call.end.min(self.calls + 1));
        let was_undelivered = step.number.is_some_and(|number| self.undelivered.remove(&number));
        self.refused.remove(name);
        match exit {
            Exit::With(StepEnd::Value) => {
                if self.failed.remove(name) {
                    // It was tried again until it succeeded, so a retry can skip its failures.
                    let mut unsaved = self.items.split_off(self.required);
                    unsaved.retain(|(other, _)| other != name);
                    self.items.append(&mut unsaved);
                }
                if !std::mem::replace(&mut step.is_on_path, true) {
                    self.items.push((name.clone(), StepEnd::Value));
                    let passed_one = self.undelivered.first().is_some_and(|other| Some(*other) < step.number);
                    self.is_out_of_order |= passed_one || step.number < self.last_delivered;
                    self.last_delivered = self.last_delivered.max(step.number);
                }
            }
            Exit::With(end) => {
                self.items.push((name.clone(), end));
                self.failed.insert(name.clone());
            }
            Exit::Refused => _ = self.refused.insert(name.clone()),
            Exit::Unrecorded => self.is_out_of_order |= was_undelivered,
        }
    }

    fn require_all(&mut self) {
        (self.required, self.is_out_of_order) = (self.items.len(), false);
        self.failed.clear();
    }

    /// The store lost the journal. Its values will be written again in no order, so the path must have them.
    pub(super) fn mark_unconfirmed(&mut self) {
        let last_value = self.items.iter().rposition(|(_, end)| *end == StepEnd::Value);
        (self.confirmed, self.required) = (0, self.required.max(last_value.map_or(0, |at| at + 1)));
    }

    /// The items that the store must have and may lack, and where they start.
    pub(super) fn unconfirmed(&self) -> Option<(usize, &[PathItem])> {
        (self.confirmed < self.required).then(|| (self.confirmed, &self.items[self.confirmed..self.required]))
    }

    pub(super) fn confirm(&mut self, written: Range<usize>) {
        if written.start <= self.confirmed {
            self.confirmed = self.confirmed.max(written.end);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    /// Whether the call at `place` is the first of those still to be replayed. `None` if there are no others.
    pub(super) fn is_first(&self, place: Place) -> Option<bool> {
        self.places.iter().find(|other| **other != place).map(|other| place < *other)
    }

    /// A step that an earlier attempt left a result or a failure for, and that this one has not called.
    pub(super) fn missed_step(&self) -> Option<&str> {
        let missed = self.steps.iter().filter(|(_, step)| step.first_call.is_none());
        missed.min_by_key(|(name, step)| (step.place.unwrap_or(LAST), *name)).map(|(name, _)| &**name)
    }
}
