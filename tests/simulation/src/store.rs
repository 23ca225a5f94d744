//! The store's keys. It applies each write faultlessly, at the moment when the network delivers it.

use std::collections::BTreeMap;

use once::RecordId;
use once::store::{Bytes, Change, Found, Listed, Listing, Page, Row, Stored, Write, Written};

use crate::format;
use crate::settings::{Millis, duration, millis};
use crate::world::{Key, Process, World, note};

pub(crate) struct Table {
    keys: Vec<Option<Slot>>,
    /// Jobs, and the rows that hold failures. No check reads a failure, since nothing may depend on one.
    others: BTreeMap<RecordId, Option<Slot>>,
}

#[derive(Clone)]
pub(crate) struct Slot {
    pub(crate) row: Row,
    written_at: Millis,
    pub(crate) inserted_at: Millis,
    /// The earliest due time since its status changed. A late renewal, or a write that is repeated, can move it on.
    pub(crate) first_due_at: Millis,
    pub(crate) record: Option<Bytes>,
    input: Bytes,
    /// In order of number.
    pub(crate) journal: Vec<(u32, Bytes)>,
}

impl Slot {
    pub(crate) fn due_at(&self) -> Millis {
        self.written_at + millis(self.row.due_in)
    }

    fn found(&self, now: Millis) -> Found {
        let (elapsed, age) = (duration(now - self.written_at), duration(now - self.inserted_at));
        Found { row: self.row.clone(), elapsed, age, record: self.record.clone() }
    }
}

impl Table {
    pub(crate) fn new(keys: usize) -> Self {
        Self { keys: vec![None; keys], others: BTreeMap::new() }
    }

    pub(crate) fn get(&self, key: Key) -> Option<&Slot> {
        self.keys[key].as_ref()
    }

    pub(crate) fn other(&self, id: &RecordId) -> Option<&Slot> {
        self.others.get(id)?.as_ref()
    }

    /// Makes a change whose condition holds.
    fn change(slot: &mut Option<Slot>, change: Change, now: Millis) {
        match (change, slot) {
            (Change::Insert { row, input }, absent) => {
                let (journal, first_due_at) = (Vec::new(), now + millis(row.due_in));
                *absent =
                    Some(Slot { row, written_at: now, inserted_at: now, first_due_at, record: None, input, journal });
            }
            (Change::Replace { row, record, .. }, Some(slot)) => {
                if record.is_some() {
                    (slot.input, slot.journal) = Default::default();
                }
                let earlier = if slot.row.status == row.status { slot.first_due_at } else { Millis::MAX };
                (slot.row, slot.record, slot.written_at) = (row, record, now);
                slot.first_due_at = earlier.min(slot.due_at());
            }
            (Change::Renew { due_in, expires_in, .. }, Some(slot)) => {
                (slot.row.due_in, slot.row.expires_in, slot.written_at) = (due_in, expires_in, now);
                slot.first_due_at = slot.first_due_at.min(slot.due_at());
            }
            (Change::Append { number, entry, .. }, Some(slot)) => {
                if let Err(at) = slot.journal.binary_search_by_key(&number, |(number, _)| *number) {
                    slot.journal.insert(at, (number, entry));
                }
            }
            (Change::Delete { .. } | Change::Remove, slot) => *slot = None,
            (_, None) => unreachable!("only an insert applies to an absent key"),
        }
    }
}

impl World {
    pub(crate) fn expire_keys(&mut self) {
        for key in 0..self.ids.len() {
            let now = self.now;
            if let Some(slot) =
                self.table.keys[key].take_if(|slot| slot.written_at + millis(slot.row.expires_in) <= now)
            {
                note!(self, "store: key {key} has expired");
                self.check_expiry(key, &slot, slot.written_at);
            }
        }
    }

    fn slot(&self, id: &RecordId) -> Option<&Slot> {
        self.find_key(id).map_or_else(|| self.table.other(id), |key| self.table.get(key))
    }

    pub(crate) fn apply(&mut self, write: &Write, sender: Process) -> Written {
        let now = self.now;
        let slot = self.slot(&write.id);
        let found = slot.map(|slot| slot.found(now));
        if !write.applies_to(found.as_ref(), slot.map_or(&[], |slot| &slot.journal)) {
            note!(self, "store: refuses {} from process {sender}", self.describe(write));
            return Written::Refused(found);
        }
        note!(self, "store: applies {} from process {sender}", self.describe(write));
        let key = self.find_key(&write.id);
        match (key, self.jobs.number_of(&write.id)) {
            (Some(key), _) => self.check_write(key, &write.change),
            (_, Some(number)) => self.check_job_write(number, write, sender),
            _ => assert_eq!(write.name(), "failure", "the engine uses only the callers' keys"),
        }
        let Table { keys, others } = &mut self.table;
        let slot = key.map_or_else(|| others.entry(write.id).or_default(), |key| &mut keys[key]);
        Table::change(slot, write.change.clone(), now);
        Written::Applied
    }

    pub(crate) fn read(&mut self, id: &RecordId, sender: Process) -> Option<Stored> {
        note!(self, "store: process {sender} reads key {:?}", self.find_key(id).or(self.jobs.number_of(id)));
        let slot = self.slot(id)?;
        let mut stored =
            Stored { found: slot.found(self.now), input: slot.input.clone(), journal: slot.journal.clone() };
        self.rng.shuffle(&mut stored.journal);
        Some(stored)
    }

    /// One key to a page. A cursor is a due time and a key, in bytes that sort as they do.
    pub(crate) fn list(&self, listing: &Listing) -> Page {
        let listed = |(key, id): (usize, RecordId)| {
            let slot = self.slot(&id).filter(|slot| slot.record.is_none())?;
            let (found, cursor) = (slot.found(self.now), [&slot.due_at().to_be_bytes()[..], &[key as u8]].concat());
            let overdue_by = duration(self.now.saturating_sub(slot.due_at()));
            // A store may ignore the bound.
            let is_recent = !self.settings.has_batches || listing.max_overdue.is_none_or(|max| overdue_by <= max);
            (cursor > listing.cursor && is_recent && (found.is_due() || !listing.only_due))
                .then(|| Listed::new(id, Some(found), cursor.into()))
        };
        let mut keys: Vec<_> = self.ids.iter().copied().chain(self.jobs.ids()).enumerate().filter_map(listed).collect();
        keys.sort_unstable_by_key(|key| key.cursor.clone());
        let next = (keys.len() > 1).then(|| keys[0].cursor.clone());
        keys.truncate(1);
        Page::new(keys, next)
    }

    pub(crate) fn describe(&self, write: &Write) -> String {
        let Some(key) = self.find_key(&write.id) else {
            return format!("[{} job {:?}]", write.name(), self.jobs.number_of(&write.id));
        };
        let detail = match &write.change {
            Change::Replace { record: Some(record), .. } => format!(" = {:?}", format::answer(record)),
            Change::Replace { row, .. } => format!(" -> {:?}", format::phase(row)),
            Change::Append { number, entry, .. } => format!(" #{number} {:?}", format::entry(entry)),
            _ => String::new(),
        };
        format!("[{} key {key}{detail}, {}]", write.name(), self.ledger.author(&write.change))
    }
}
