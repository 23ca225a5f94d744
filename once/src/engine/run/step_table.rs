//! All that an attempt knows of each step, in one row.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::format::journal::{Journal, Progress, StepEnd};

/// A step's row, in the order in which the attempt met the steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StepId(usize);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum StepKind {
    Plain,
    AtMostOnce,
    Transactional,
}

#[derive(Default)]
pub(super) struct StepRow {
    pub(super) name: Arc<str>,
    /// `None` until the step has begun, in this attempt or an earlier one.
    pub(super) progress: Option<Progress>,
    /// Raised whenever the progress needs writing, so that a late reply cannot confirm newer progress.
    pub(super) revision: u32,
    /// The call that is under way. A name has only one at a time.
    pub(super) call: Option<OpenStep>,
    /// Whether the work has got its value in this attempt.
    pub(super) has_succeeded: bool,
    /// The journal number of a commit that was sent, and that may or may not have happened.
    pub(super) commit_number: Option<u32>,
    pub(super) on_path: PathFacts,
}

/// A step's part in the [path](super::path).
#[derive(Default)]
pub(super) struct PathFacts {
    /// The saved failures that this attempt has yet to be given, each with its place in the order of replays.
    pub(super) failures: VecDeque<(u64, StepEnd)>,
    /// The place of the value that an earlier attempt saved.
    pub(super) value_order: Option<u64>,
    /// The number of its value's entry, unless the value is on the path.
    pub(super) value_number: Option<u32>,
    pub(super) has_value_on_path: bool,
    /// When its first call in this attempt began and ended, counted in calls.
    pub(super) first_call: Option<Range<u64>>,
}

/// One call of a step.
#[derive(Debug, Clone, Copy)]
pub(super) struct OpenStep {
    pub(super) kind: StepKind,
    pub(super) plan: Plan,
    pub(super) order: u64,
    pub(super) called_at: Instant,
    /// Why it must not run, if it comes after something that may still succeed. It could be undoing that.
    pub(super) blocked_by: Option<Blocker>,
    /// Whether the step had begun before this call.
    pub(super) was_known: bool,
    pub(super) phase: StepPhase,
}

/// Why the work has not learnt a step's result. Each also blocks the steps that follow it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Blocker {
    /// The database refused the step's commit, or the connection broke. The step's own writes may be the cause.
    FailedCommit,
    /// The store failed, or gave another error to retry.
    Store,
    /// A guarded call in the step is unfinished.
    UnfinishedCall,
    /// An unfinished call kept the step from running, or from saving its value. The work cannot complete without it.
    Skipped,
}

/// What a call of a step gets.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Plan {
    Execute,
    /// What the journal has for it: its value, or why there is none.
    Replay,
    Fail,
    /// It stays pending, so that what cancelled it after this long does so again.
    Stall(Duration),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum StepPhase {
    Starting,
    /// An at-most-once step is writing that it begins.
    Beginning,
    Running,
    Saving,
}

#[derive(Default)]
pub(super) struct StepTable {
    rows: Vec<StepRow>,
    by_name: HashMap<Arc<str>, StepId>,
    /// The steps whose progress the store may lack.
    unconfirmed: BTreeSet<StepId>,
    begun: usize,
    saved_bytes: usize,
    next_number: u32,
}

impl StepTable {
    /// What earlier attempts left.
    pub(super) fn of(journal: &Journal) -> Self {
        let mut table = Self { next_number: journal.next_number(), ..Self::default() };
        for (name, progress, number) in journal.steps() {
            let step = table.find_or_add(name);
            table.set_progress(step, progress.clone());
            table[step].on_path.value_number = matches!(progress, Progress::Saved(_)).then_some(number);
        }
        table
    }

    pub(super) fn find_or_add(&mut self, name: &str) -> StepId {
        if let Some(step) = self.by_name.get(name) {
            return *step;
        }
        let step = StepId(self.rows.len());
        let name = Arc::<str>::from(name);
        self.by_name.insert(name.clone(), step);
        self.rows.push(StepRow { name, ..StepRow::default() });
        step
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = StepId> + use<> {
        (0..self.rows.len()).map(StepId)
    }

    /// How many steps have begun, in any attempt.
    pub(super) fn begun(&self) -> usize {
        self.begun
    }

    pub(super) fn saved_bytes(&self) -> usize {
        self.saved_bytes
    }

    pub(super) fn take_number(&mut self) -> u32 {
        let number = self.next_number;
        self.next_number = number.saturating_add(1);
        number
    }

    /// Notes progress that the store has already, or does not need.
    pub(super) fn set_progress(&mut self, step: StepId, progress: Progress) {
        let size = |progress: &Progress| if let Progress::Saved(value) = progress { value.len() } else { 0 };
        self.saved_bytes += size(&progress);
        match self[step].progress.replace(progress) {
            Some(earlier) => self.saved_bytes -= size(&earlier),
            None => self.begun += 1,
        }
    }

    /// Notes progress that the store must get.
    pub(super) fn set_unconfirmed_progress(&mut self, step: StepId, progress: Progress) {
        self.set_progress(step, progress);
        self.mark_unconfirmed(step);
    }

    /// The store has lost the journal.
    pub(super) fn mark_all_unconfirmed(&mut self) {
        for step in self.ids() {
            if self[step].progress.is_some() {
                self.mark_unconfirmed(step);
            }
        }
    }

    fn mark_unconfirmed(&mut self, step: StepId) {
        self[step].revision = self[step].revision.wrapping_add(1);
        self.unconfirmed.insert(step);
    }

    pub(super) fn confirm(&mut self, step: StepId, revision: u32) {
        if self[step].revision == revision {
            self.unconfirmed.remove(&step);
        }
    }

    pub(super) fn is_unconfirmed(&self, step: StepId) -> bool {
        self.unconfirmed.contains(&step)
    }

    /// A step whose progress the store may lack, and whose own call is not writing it.
    pub(super) fn next_to_write_again(&self) -> Option<StepId> {
        let is_writing = |call: OpenStep| matches!(call.phase, StepPhase::Beginning | StepPhase::Saving);
        self.unconfirmed.iter().copied().find(|step| !self[*step].call.is_some_and(is_writing))
    }

    pub(super) fn take_unconfirmed(&mut self) -> BTreeSet<StepId> {
        std::mem::take(&mut self.unconfirmed)
    }
}

/// Rows are never removed, so an id from this table is always in range.
impl Index<StepId> for StepTable {
    type Output = StepRow;

    fn index(&self, step: StepId) -> &StepRow {
        &self.rows[step.0]
    }
}

impl IndexMut<StepId> for StepTable {
    fn index_mut(&mut self, step: StepId) -> &mut StepRow {
        &mut self.rows[step.0]
    }
}
