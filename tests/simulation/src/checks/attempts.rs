//! An attempt that `once` stopped does not use up `max_attempts`, and plain work has no such limit.

use once::OnInterrupt;
use once::store::{Owner, Row};

use super::ledger::Ending;
use crate::format::{self, Phase};
use crate::store::Slot;
use crate::tally::Event;
use crate::world::{Key, World};

/// How many attempts may count, at most, while one owner has the key.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    earlier: u32,
    has_own: bool,
}

impl Count {
    fn total(self) -> u32 {
        self.earlier + u32::from(self.has_own)
    }
}

impl World {
    /// Called for each row that the store is about to take.
    pub(super) fn check_attempt_count(&mut self, key: Key, row: &Row) {
        let count = self.count_after(key, row);
        let max = self.works[key].max_attempts;
        let total = count.total();
        self.ledger.keys[key].counts.insert(row.owner, count);
        self.require(
            total >= max || !format::is_last_attempt(row),
            format_args!("key {key} has used up its {max} attempts, though only {total} count"),
        );
    }

    fn count_after(&mut self, key: Key, row: &Row) -> Count {
        let count_of = |owner| self.ledger.keys[key].counts.get(&owner).copied().unwrap_or_default();
        let own = count_of(row.owner);
        let is_operator = self.ledger.call_of(row.owner).is_none();
        let phase = format::phase(row);
        let Some(slot) = self.table.get(key).cloned() else {
            if phase == Phase::Suspended {
                self.count(Event::Queued);
            }
            return Count { has_own: phase == Phase::Running, ..own };
        };
        if slot.row.owner != row.owner {
            let is_reset = is_operator && phase == Phase::Suspended;
            return Count {
                earlier: if is_reset { 0 } else { count_of(slot.row.owner).total() },
                has_own: !is_operator,
            };
        }
        // Once a lease has lapsed, another instance may have read the key and taken its owner for dead.
        let is_in_time = format::phase(&slot.row) == Phase::Running && self.now < slot.first_due_at;
        match phase {
            Phase::Suspended if is_in_time && is_operator => Count::default(),
            Phase::Suspended | Phase::Interrupted if is_in_time && self.was_stopped(row.owner) => {
                let has_run = self.ledger.run_of(row.owner).is_some();
                self.count(if has_run { Event::Uncounted } else { Event::EndedBeforeWork });
                if has_run && format::is_last_attempt(&slot.row) {
                    self.count(Event::UncountedLast);
                }
                Count { has_own: false, ..own }
            }
            _ => own,
        }
    }

    /// Work that never began was rejected by an extractor, or its claim was undone.
    fn was_stopped(&self, owner: Owner) -> bool {
        self.ledger.run_of(owner).is_none_or(|run| run.is_stopped() && run.ending != Some(Ending::Interrupted))
    }

    /// Whether nothing shows that the key's work has steps, `recover` or `"hold"`.
    pub(super) fn is_plain(&self, key: Key, slot: &Slot) -> bool {
        slot.journal.is_empty() && self.may_seem_plain(key, slot)
    }

    /// The same for an instance that read the key when its lease had lapsed, perhaps before its first entry arrived.
    pub(super) fn may_seem_plain(&self, key: Key, slot: &Slot) -> bool {
        let is_held = self.settings.on_interrupt == OnInterrupt::Hold;
        let had_journal = self.ledger.keys[key].journal_began_at.is_some_and(|at| at < slot.first_due_at);
        !self.works[key].recovers && !is_held && !had_journal && !format::was_suspended(&slot.row)
    }
}
