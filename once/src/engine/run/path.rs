//! The path that work takes through its steps, and what a retry must be given to take it again.
//!
//! Most work needs no record of it: it passes failures up, and gets values in the order of their entries.
//! The path is saved only when a step is about to run after the work went on from a failure, or got values
//! in another order.

use std::collections::BTreeSet;
use std::ops::Range;

use super::step_table::{Plan, StepId, StepTable};
use crate::format::journal::{PathItem, Progress, StepEnd};

/// Where a saved result comes in the order of replays.
pub(crate) type ReplayOrder = u64;

/// A step that has to run comes after every replay.
const LAST: ReplayOrder = ReplayOrder::MAX;

#[derive(Default)]
pub(super) struct Path {
    /// The saved path, and then what the work has been given since.
    items: Vec<(StepId, StepEnd)>,
    /// How many items the store must have before a step runs.
    required: usize,
    /// How many items the store is known to have.
    confirmed: usize,
    /// The saved results that the work has not been given yet.
    to_replay: BTreeSet<ReplayOrder>,
    /// The steps that have failed after the required items.
    failed: BTreeSet<StepId>,
    /// The entry numbers of values that are saved, or being saved, for calls that have not ended.
    undelivered: BTreeSet<u32>,
    last_delivered: Option<u32>,
    is_out_of_order: bool,
    calls: u64,
}

impl Path {
    /// Replays follow the saved path, and then the other values in the order of their entries.
    pub(super) fn of(saved: &[PathItem], table: &mut StepTable) -> Self {
        let mut path = Self { required: saved.len(), confirmed: saved.len(), ..Self::default() };
        for step in table.ids() {
            let facts = &mut table[step].on_path;
            facts.value_order = facts.value_number.map(|number| saved.len() as ReplayOrder + ReplayOrder::from(number));
        }
        for (order, (name, end)) in (0..).zip(saved) {
            let step = table.find_or_add(name);
            path.items.push((step, *end));
            let facts = &mut table[step].on_path;
            if *end == StepEnd::Value {
                facts.value_order = Some(order);
                facts.value_number = None;
                facts.has_value_on_path = true;
            } else {
                facts.failures.push_back((order, *end));
                path.to_replay.insert(order);
            }
        }
        path.to_replay.extend(table.ids().filter_map(|step| table[step].on_path.value_order));
        path
    }

    /// Notes a call of `step`, and plans it.
    pub(super) fn call(&mut self, table: &mut StepTable, step: StepId) -> (Plan, ReplayOrder) {
        self.calls += 1;
        let may_run = matches!(table[step].progress, None | Some(Progress::Failed));
        let facts = &mut table[step].on_path;
        facts.first_call.get_or_insert(self.calls..u64::MAX);
        match facts.failures.pop_front() {
            Some((order, StepEnd::Cancelled(after))) => (Plan::Stall(after), order),
            Some((order, _)) => (Plan::Fail, order),
            None if may_run => (Plan::Execute, LAST),
            None => {
                self.undelivered.extend(facts.value_number);
                (Plan::Replay, facts.value_order.unwrap_or(LAST))
            }
        }
    }

    /// Notes that `step` is to run. If a retry would not come to it in the same way, the store must have the path first.
    pub(super) fn lead_to(&mut self, table: &StepTable, step: StepId) {
        if self.is_out_of_order || self.failed.iter().any(|failed| goes_on_from(table, *failed, step)) {
            self.required = self.items.len();
            self.is_out_of_order = false;
            self.failed.clear();
        }
    }

    /// Notes that a step's value is being written under this number.
    pub(super) fn saving(&mut self, table: &mut StepTable, step: StepId, number: u32) {
        let facts = &mut table[step].on_path;
        if !facts.has_value_on_path {
            facts.value_number.replace(number).inspect(|earlier| _ = self.undelivered.remove(earlier));
            self.undelivered.insert(number);
        }
    }

    /// Notes the end of the call that has this place in the order. With `None`, nothing is added to the path.
    pub(super) fn end_step(&mut self, table: &mut StepTable, step: StepId, order: ReplayOrder, end: Option<StepEnd>) {
        self.to_replay.remove(&order);
        let facts = &mut table[step].on_path;
        facts.first_call.iter_mut().for_each(|call| call.end = call.end.min(self.calls + 1));
        let was_undelivered = facts.value_number.is_some_and(|number| self.undelivered.remove(&number));
        match end {
            Some(StepEnd::Value) => {
                if self.failed.remove(&step) {
                    // It was tried again until it succeeded, so a retry can skip its failures.
                    let mut unsaved = self.items.split_off(self.required);
                    unsaved.retain(|(other, _)| *other != step);
                    self.items.append(&mut unsaved);
                }
                if !std::mem::replace(&mut facts.has_value_on_path, true) {
                    self.items.push((step, StepEnd::Value));
                    // A retry would get this value after every one with a lower number, and before every higher one.
                    let latest = self.last_delivered.max(facts.value_number);
                    let has_passed_one = self.undelivered.range(..facts.value_number.unwrap_or(0)).next().is_some();
                    self.is_out_of_order |= has_passed_one || latest != facts.value_number;
                    self.last_delivered = latest;
                }
            }
            Some(end) => {
                self.items.push((step, end));
                self.failed.insert(step);
            }
            None => self.is_out_of_order |= was_undelivered,
        }
    }

    /// The store lost the journal. Its values will be written again in another order, so the path must have them.
    pub(super) fn mark_unconfirmed(&mut self) {
        let last_value = self.items.iter().rposition(|(_, end)| *end == StepEnd::Value);
        self.confirmed = 0;
        self.required = self.required.max(last_value.map_or(0, |at| at + 1));
    }

    /// The items that the store must have and may lack.
    pub(super) fn unconfirmed(&self) -> Option<Range<usize>> {
        (self.confirmed < self.required).then_some(self.confirmed..self.required)
    }

    pub(super) fn items(&self, table: &StepTable, range: Range<usize>) -> Vec<PathItem> {
        self.items[range].iter().map(|(step, end)| (table[*step].name.clone(), *end)).collect()
    }

    /// A write that began before the journal was lost confirms nothing.
    pub(super) fn confirm(&mut self, written: Range<usize>) {
        if written.start <= self.confirmed {
            self.confirmed = self.confirmed.max(written.end);
        }
    }

    /// Whether this attempt has called any step.
    pub(super) fn has_called_a_step(&self) -> bool {
        self.calls > 0
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    /// Whether the call at `order` is the first of those still to be replayed. `None` if there are no others.
    pub(super) fn is_first(&self, order: ReplayOrder) -> Option<bool> {
        self.to_replay.iter().find(|other| **other != order).map(|other| order.cmp(other).is_lt())
    }
}

/// Whether calling `step` may be the work's reaction to how `other` ended. It is not if `step` is `other`, tried
/// again, or if the two first ran side by side.
pub(super) fn goes_on_from(table: &StepTable, other: StepId, step: StepId) -> bool {
    let [other, own] = [other, step].map(|step| table[step].on_path.first_call.clone().unwrap_or_default());
    other.end <= own.start || own.end <= other.start
}

/// The first step that an earlier attempt left a result or a saved failure for, and that this one has not called.
pub(super) fn missed_step(table: &StepTable) -> Option<&str> {
    let missed = table.ids().map(|step| &table[step]).filter(|row| {
        let has_result = row.progress != Some(Progress::Failed) || !row.on_path.failures.is_empty();
        has_result && row.on_path.first_call.is_none()
    });
    missed.min_by_key(|row| (row.on_path.value_order.unwrap_or(LAST), &row.name)).map(|row| &*row.name)
}
