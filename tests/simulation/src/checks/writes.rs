//! What a write may do to a key: no journal or record is lost, and no live lease is taken.

use once::store::{Change, Condition, Owner, Row};

use super::ledger::Holder;
use crate::format::{self, Phase, Progress};
use crate::settings::{Millis, RESUME_WITHIN};
use crate::store::Slot;
use crate::tally::Event;
use crate::work::{CHARGE, UNDO};
use crate::world::{Key, World};

impl World {
    /// Called for a write whose condition holds, before the store changes.
    pub(crate) fn check_write(&mut self, key: Key, change: &Change) {
        if let Change::Insert { row, .. } | Change::Replace { row, .. } = change {
            self.note_limits(key, row);
            self.check_attempt_count(key, row);
            self.note_callee_write(key, row);
        }
        match (change, self.table.get(key).cloned()) {
            (Change::Insert { row, .. }, _) => self.note_insert(key, row),
            (Change::Replace { row, record: None, when: Condition::Due, .. }, Some(slot))
                if row.owner == slot.row.owner =>
            {
                self.check_parking(key, &slot, row);
            }
            (Change::Replace { row, record, when, .. }, Some(slot)) => {
                let is_same_input = row.fingerprint == slot.row.fingerprint;
                self.require(is_same_input, format_args!("key {key} was given other input"));
                if row.owner != slot.row.owner {
                    // An operator ends its own claim under a new owner, and need not wait for that lease.
                    let are_operators = [slot.row.owner, row.owner].iter().all(|it| self.ledger.call_of(*it).is_none());
                    if !(are_operators && *when == Condition::Unfinished) {
                        self.check_takeover(key, &slot, row.owner);
                    }
                    let facts = &mut self.ledger.keys[key];
                    if std::mem::take(&mut facts.was_suspended_late) && record.is_none() {
                        facts.was_suspended &= format::was_suspended(row);
                        facts.parks_at = facts.parks_at.min(slot.inserted_at + format::parks_at(row));
                    }
                }
                match record {
                    Some(record) => self.check_completion(key, row, record),
                    None if format::phase(row) != Phase::Running => self.check_leaving(key, &slot, row),
                    None => {}
                }
            }
            (Change::Append { owner, number, entry }, Some(slot)) => {
                if slot.journal.iter().all(|(taken, _)| taken != number) {
                    self.check_entry(key, &slot, *owner, format::entry(entry));
                }
            }
            (Change::Delete { .. } | Change::Remove, Some(slot)) => self.check_deletion(key, &slot),
            (Change::Renew { .. }, _) | (_, None) => {}
        }
    }

    pub(crate) fn check_expiry(&mut self, key: Key, slot: &Slot, written_at: Millis) {
        self.require(slot.record.is_some(), format_args!("a journal was lost: key {key} expired unfinished"));
        self.require(self.now >= written_at + self.settings.ttl, format_args!("key {key} expired before its TTL"));
        self.ledger.keys[key].has_expired = true;
        self.count(Event::Expiry);
    }

    fn note_insert(&mut self, key: Key, row: &Row) {
        let owner = row.owner;
        let call = self.ledger.call_of(owner).expect("only callers insert keys");
        self.note_fingerprint(key, call, row);
        let facts = &mut self.ledger.keys[key];
        let is_again = facts.holders.contains(&Holder::Inserted(owner));
        facts.holders.push(Holder::Inserted(owner));
        facts.input = self.ledger.calls[call].request.input;
        (facts.parks_at, facts.was_suspended) = (self.now + RESUME_WITHIN, false);
        facts.journal_began_at = None;
        if is_again {
            self.count(Event::Reclaim);
        }
    }

    fn check_takeover(&mut self, key: Key, slot: &Slot, owner: Owner) {
        self.note_lost_key(slot.row.owner);
        let phase = format::phase(&slot.row);
        if phase == Phase::Running {
            self.require(slot.due_at() <= self.now, format_args!("key {key} was taken while its lease was live"));
            self.require(
                self.has_had_faults,
                format_args!("the lease of key {key} lapsed, though nothing was at fault"),
            );
        }
        if let Some(call) = self.ledger.call_of(owner) {
            self.check_next_attempt(key, slot, call);
            self.ledger.keys[key].holders.push(Holder::TookOver(owner));
            self.count(if phase == Phase::Suspended { Event::Resumption } else { Event::Takeover });
        }
    }

    /// Whoever finds a due key parked writes that down, and leaves it its owner.
    fn check_parking(&mut self, key: Key, slot: &Slot, row: &Row) {
        // As with a takeover, what an owner writes after its lease has lapsed may be overruled.
        let was_parked = self.is_at_a_limit(slot) || self.ledger.keys[key].unparked_by == Some(row.owner);
        let holds = format::may_park(row) && was_parked;
        self.require(holds, format_args!("key {key} was parked, though it had attempts and time left"));
        self.require(!self.is_plain(key, slot), format_args!("key {key} was parked, though its work is plain"));
    }

    fn is_at_a_limit(&self, slot: &Slot) -> bool {
        format::may_park(&slot.row) || self.now >= slot.inserted_at + format::parks_at(&slot.row)
    }

    fn check_completion(&mut self, key: Key, row: &Row, record: &[u8]) {
        let answer = format::answer(record);
        self.require(answer.is_some(), format_args!("key {key} was completed without its answer"));
        self.check_no_step_was_held_back(key, row.owner);
        if format::is_success(record) {
            self.note_success(key, row);
        }
        let facts = &mut self.ledger.keys[key];
        facts.records.extend(answer.map(|answer| (answer, facts.input)));
        if format::phase(row) == Phase::Resolved {
            self.count(Event::Resolve);
        }
    }

    /// An attempt that gives up its key must have stored every value that its steps returned.
    fn check_leaving(&mut self, key: Key, slot: &Slot, row: &Row) {
        let is_saved = |step: &&str| matches!(format::progress(&slot.journal, step), Some(Progress::Saved(_)));
        let unsaved =
            self.ledger.run_of(row.owner).and_then(|run| run.succeeded.iter().copied().find(|step| !is_saved(step)));
        let holds = unsaved.is_none() || self.has_taken_back(key, row.owner);
        self.require(holds, format_args!("a journal was lost: key {key} was left without the value of {unsaved:?}"));
        let has_lapsed = slot.first_due_at <= self.now || format::phase(&slot.row) != Phase::Running;
        if self.is_at_a_limit(slot) && has_lapsed && !format::may_park(row) {
            self.ledger.keys[key].unparked_by = Some(row.owner);
        }
        if format::phase(row) != Phase::Suspended {
            return;
        }
        let is_operator = self.ledger.call_of(row.owner).is_none();
        let facts = &mut self.ledger.keys[key];
        facts.was_suspended_late |= format::phase(&slot.row) == Phase::Running && slot.first_due_at <= self.now;
        facts.was_suspended = true;
        facts.is_accepted |= self.works[key].recovers;
        if is_operator {
            facts.is_parking_reported = false;
            facts.holders.push(Holder::RetryAllowed);
            facts.parks_at = self.now + RESUME_WITHIN;
        }
        if self.ledger.run_of(row.owner).is_some_and(|run| run.has_callee && !run.has_steps) {
            self.count(Event::KeptForCallee);
        }
        self.count(if is_operator { Event::Retry } else { Event::Suspension });
    }

    fn check_entry(&mut self, key: Key, slot: &Slot, owner: Owner, (step, progress): (&str, Progress)) {
        let is_operator = self.ledger.call_of(owner).is_none();
        self.ledger.keys[key].journal_began_at.get_or_insert(self.now);
        if self.ledger.run_of(owner).is_some_and(|run| run.ending.is_some()) {
            self.count(Event::LateEntry);
        }
        match progress {
            Progress::Forgotten => {
                self.require(is_operator, format_args!("step {step} of key {key} was forgotten without an operator"));
                self.ledger.keys[key].step(step).allowed_again += 1;
                self.count(Event::ForgetStep);
            }
            Progress::Saved(value) if is_operator => {
                self.ledger.keys[key].step(step).saved_values.push(value);
                self.count(Event::ResolveStep);
            }
            Progress::Saved(value) => {
                self.check_value_is_not_premature(key, step, value);
                let facts = &mut self.ledger.keys[key];
                facts.step(step).saved_values.push(value);
                if !facts.has_expired {
                    let is_undone = step == CHARGE.name && facts.step(UNDO.name).begun > 0;
                    self.require(!is_undone, format_args!("the charge of key {key} was saved after its undo began"));
                    let earlier = format::progress(&slot.journal, step);
                    let is_changed = matches!(earlier, Some(Progress::Saved(earlier)) if earlier != value);
                    self.require(!is_changed, format_args!("the saved value of step {step} of key {key} was changed"));
                }
            }
            _ => {}
        }
    }

    fn check_deletion(&mut self, key: Key, slot: &Slot) {
        self.require(slot.record.is_none(), format_args!("the record of key {key} was deleted"));
        self.require(
            slot.journal.is_empty(),
            format_args!("a journal was lost: key {key} was deleted with its entries"),
        );
        // A step that was cut short leaves no entry, so its key expires like one without steps.
        let may_have_expired = self.now >= slot.inserted_at + self.settings.ttl;
        let has_steps = self.ledger.run_of(slot.row.owner).is_some_and(|run| run.has_steps);
        let holds = !has_steps || may_have_expired || self.has_taken_back(key, slot.row.owner);
        self.require(holds, format_args!("key {key} was freed by work that had begun a step"));
        self.check_input_may_go(key, slot.row.owner);
        self.check_caller_may_go(key, slot.row.owner);
        self.require(!self.ledger.keys[key].is_accepted, format_args!("key {key} was accepted, and then freed"));
        self.ledger.keys[key].undo.freed_at = Some(self.now);
        self.count(Event::Release);
    }

    /// Whether `owner` lost the key, and inserted it again once it was free. What it did before that does not count.
    pub(super) fn has_taken_back(&self, key: Key, owner: Owner) -> bool {
        let holders = self.ledger.keys[key].holders.iter();
        holders.filter(|holder| [Holder::Inserted(owner), Holder::TookOver(owner)].contains(holder)).count() > 1
    }
}
