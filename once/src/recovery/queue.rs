//! Which due key gets a free slot. It does no I/O.
//!
//! The store is the queue. This holds only the ids at the front of each name's part of it, so its size does not grow
//! with a backlog.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::scan::DueTime;
use crate::format::RecordId;
use crate::format::status::NameTag;
use crate::store::Owner;

/// A name takes another page of keys only while it has fewer than this waiting.
const MAX_WAITING: usize = 512;
/// Nor while it has this many postponed, as when the store takes no writes.
const MAX_POSTPONED: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct DueKey {
    pub(super) id: RecordId,
    /// When it was listed.
    pub(super) owner: Owner,
}

/// All that is known of one name's work.
#[derive(Default)]
struct Line {
    /// The name's own `concurrency`.
    limit: Option<usize>,
    running: usize,
    /// When it last got a slot, counted in slots given. It decides between names with as many running.
    served_at: u64,
    waiting: VecDeque<DueKey>,
    postponed: Vec<DueKey>,
    /// The due time of the first key that there was no room for.
    backlog_from: Option<DueTime>,
    is_refilling: bool,
}

impl Line {
    fn has_room(&self) -> bool {
        self.waiting.len() < MAX_WAITING && self.postponed.len() < MAX_POSTPONED
    }
}

#[derive(Default)]
pub(super) struct Queue {
    slots: usize,
    running: usize,
    /// How many names this instance runs.
    names: usize,
    slots_given: u64,
    lines: BTreeMap<NameTag, Line>,
    /// The keys that wait, are postponed or have a slot.
    held: HashSet<RecordId>,
}

impl Queue {
    pub(super) fn new(slots: usize) -> Self {
        Self { slots, ..Self::default() }
    }

    pub(super) fn add_name(&mut self, name: NameTag, limit: Option<usize>) {
        self.names += 1;
        let line = self.lines.entry(name).or_default();
        line.limit = line.limit.into_iter().chain(limit).min();
    }

    /// A quarter of the slots stays free of any one name, so that its backlog cannot make the others wait.
    fn has_slot_for(&self, line: &Line) -> bool {
        let share = if self.names > 1 { self.slots - self.slots / 4 } else { self.slots };
        self.running < self.slots && line.running < line.limit.map_or(share, |limit| limit.min(share))
    }

    fn next_name(&self) -> Option<NameTag> {
        let ready = self.lines.iter().filter(|(_, line)| !line.waiting.is_empty() && self.has_slot_for(line));
        ready.min_by_key(|(_, line)| (line.running, line.served_at)).map(|(name, _)| *name)
    }

    fn give_slot(&mut self, name: NameTag) -> &mut Line {
        self.running += 1;
        self.slots_given += 1;
        let line = self.lines.entry(name).or_default();
        line.running += 1;
        line.served_at = self.slots_given;
        line
    }

    /// Gives a free slot to the first key of the name with the fewest running.
    pub(super) fn start_next(&mut self) -> Option<(NameTag, DueKey)> {
        let name = self.next_name()?;
        Some((name, self.give_slot(name).waiting.pop_front()?))
    }

    /// Gives a slot to new work, unless that would pass a key that waits. Returns whether it did.
    pub(super) fn start_new(&mut self, name: NameTag) -> bool {
        let is_next = |line: &Line| self.has_slot_for(line) && line.backlog_from.is_none() && !line.is_refilling;
        let may_start = self.lines.get(&name).is_some_and(is_next) && self.next_name().is_none();
        if may_start {
            self.give_slot(name);
        }
        may_start
    }

    /// Frees a slot. `key` is the one that [`start_next`](Self::start_next) gave with it.
    pub(super) fn end(&mut self, name: NameTag, key: Option<DueKey>) {
        self.running -= 1;
        self.lines.entry(name).or_default().running -= 1;
        key.inspect(|key| _ = self.held.remove(&key.id));
    }

    /// Frees the slot of a key that could not be taken now, and keeps the key for [`resume_postponed`](Self::resume_postponed).
    pub(super) fn postpone(&mut self, name: NameTag, key: DueKey) {
        self.end(name, None);
        self.lines.entry(name).or_default().postponed.push(key);
    }

    pub(super) fn resume_postponed(&mut self) {
        self.lines.values_mut().for_each(|line| line.waiting.extend(line.postponed.drain(..)));
    }

    /// Takes keys that have become due, the first of them at `from`. If there is no room, or they would pass the name's
    /// backlog, it only notes that time for a refill.
    pub(super) fn offer(&mut self, name: NameTag, keys: &[DueKey], from: DueTime) {
        let line = self.lines.entry(name).or_default();
        if line.has_room() && line.backlog_from.is_none() {
            self.add(name, keys);
        } else if keys.iter().any(|key| !self.held.contains(&key.id)) {
            self.note_backlog(name, from);
        }
    }

    pub(super) fn add(&mut self, name: NameTag, keys: &[DueKey]) {
        self.lines.entry(name).or_default().waiting.extend(keys.iter().filter(|key| self.held.insert(key.id)));
    }

    pub(super) fn note_backlog(&mut self, name: NameTag, from: DueTime) {
        let backlog_from = &mut self.lines.entry(name).or_default().backlog_from;
        *backlog_from = Some(backlog_from.map_or(from, |known| known.earlier(from)));
    }

    /// The names that have room and a backlog. Each has the time to list from, unless its refill is under way already.
    pub(super) fn refills(&mut self) -> Vec<(NameTag, Option<DueTime>)> {
        let refill = |(name, line): (&NameTag, &mut Line)| {
            let from = line.backlog_from.take_if(|_| !line.is_refilling);
            line.is_refilling |= from.is_some();
            line.is_refilling.then_some((*name, from))
        };
        self.lines.iter_mut().filter(|(_, line)| line.has_room()).filter_map(refill).collect()
    }

    pub(super) fn needs_refill(&self) -> bool {
        self.lines.values().any(|line| line.has_room() && (line.is_refilling || line.backlog_from.is_some()))
    }

    pub(super) fn end_refill(&mut self, name: NameTag) {
        self.lines.entry(name).or_default().is_refilling = false;
    }

    /// Forgets every key that has no slot.
    pub(super) fn clear(&mut self) {
        for line in self.lines.values_mut() {
            line.waiting.drain(..).chain(line.postponed.drain(..)).for_each(|key| _ = self.held.remove(&key.id));
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running == 0 && self.next_name().is_none()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn name(number: u8) -> NameTag {
        NameTag::of(&number.to_string())
    }

    fn keys(name: u8, numbers: std::ops::Range<u16>) -> Vec<DueKey> {
        let id = |number: u16| std::array::from_fn(|at| [name, number as u8, (number >> 8) as u8][at % 3]);
        numbers.map(|number| DueKey { id: RecordId::from_bytes(id(number)), owner: Owner::OF_FAILURES }).collect()
    }

    fn queue(slots: usize, limits: &[Option<usize>]) -> Queue {
        let mut queue = Queue::new(slots);
        (0..).zip(limits).for_each(|(number, limit)| queue.add_name(name(number), *limit));
        queue
    }

    #[test]
    fn one_of_several_names_takes_three_quarters_rounded_up_or_its_own_limit() {
        for (slots, limits, started) in [
            (64, &[None][..], 64),
            (64, &[None, None], 48),
            (5, &[None, None], 4),
            (1, &[None, None], 1),
            (64, &[Some(3)], 3),
            (64, &[Some(60), None], 48),
            (0, &[None], 0),
        ] {
            let mut queue = queue(slots, limits);
            queue.offer(name(0), &keys(0, 0..100), DueTime::now());
            assert_eq!(std::iter::from_fn(|| queue.start_next()).count(), started, "{slots} {limits:?}");
            assert!(!queue.start_new(name(0)));
        }
    }

    #[test]
    fn names_take_turns_at_one_slot_and_new_work_does_not_pass_a_key_that_waits() {
        let mut queue = queue(1, &[None, None]);
        (0..2).for_each(|number| queue.offer(name(number), &keys(number, 0..2), DueTime::now()));
        let mut order = Vec::new();
        while !queue.start_new(name(0)) {
            let (name, key) = queue.start_next().unwrap();
            order.push(name);
            queue.end(name, Some(key));
        }
        assert!(order.len() == 4 && order.windows(2).all(|pair| pair[0] != pair[1]));
    }

    #[test]
    fn a_backlog_stays_in_the_store_until_there_is_room() {
        let (mut queue, first) = (queue(1, &[None]), DueTime::now());
        queue.offer(name(0), &keys(0, 0..512), first);
        queue.offer(name(0), &keys(0, 0..512), first);
        let (_, key) = queue.start_next().unwrap();
        assert!(!queue.needs_refill(), "those keys are held already");
        for page in 1..100 {
            queue.offer(name(0), &keys(0, page * 512..page * 512 + 512), DueTime::now());
        }
        assert!(queue.held.len() == 1024 && !queue.needs_refill() && queue.refills().is_empty());
        queue.postpone(name(0), key);
        while !queue.needs_refill() {
            let (name, key) = queue.start_next().unwrap();
            queue.end(name, Some(key));
        }
        assert!(matches!(queue.refills()[..], [(_, Some(_))]) && matches!(queue.refills()[..], [(_, None)]));
        queue.end_refill(name(0));
        queue.resume_postponed();
        assert_eq!((queue.needs_refill(), queue.lines[&name(0)].waiting.back()), (false, Some(&key)));
    }

    proptest! {
        #![proptest_config(crate::property_tests::seeded())]

        /// An event offers a key of a name, or ends the attempt at an index.
        #[test]
        fn each_free_slot_goes_to_a_name_with_the_fewest_running(
            slots in 1usize..9,
            events in prop::collection::vec((0u8..3, prop::option::weighted(0.4, any::<prop::sample::Index>())), 0..200),
        ) {
            let limits = [slots - slots / 4, slots - slots / 4, 2.min(slots - slots / 4)];
            let (mut queue, mut running, mut waiting) = (queue(slots, &[None, None, Some(2)]), Vec::new(), [0; 3]);
            for (at, (number, ending)) in (0..).zip(events) {
                if let Some(index) = ending.filter(|_| !running.is_empty()) {
                    let (name, key) = running.swap_remove(index.index(running.len()));
                    queue.end(name, Some(key));
                } else {
                    queue.offer(name(number), &keys(number, at..at + 1), DueTime::now());
                    waiting[usize::from(number)] += 1;
                }
                loop {
                    let count = |number: usize| running.iter().filter(|(it, _)| *it == name(number as u8)).count();
                    let is_ready = |number: &usize| waiting[*number] > 0 && count(*number) < limits[*number];
                    let fewest = (0..3).filter(is_ready).map(count).min().filter(|_| running.len() < slots);
                    let started = queue.start_next();
                    let number = started.map(|(_, key)| usize::from(key.id.as_bytes()[0]));
                    prop_assert_eq!(number.filter(is_ready).map(count), fewest);
                    let Some(number) = number else { break };
                    waiting[number] -= 1;
                    running.extend(started);
                }
            }
        }
    }
}
