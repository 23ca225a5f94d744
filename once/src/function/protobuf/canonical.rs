//! A message's encoding with the entries of every map sorted. It is part of the stored format.
//!
//! prost writes a `HashMap` in random order. On the wire a map looks like a repeated field, whose order
//! counts, and a nested message looks like `bytes`. prost has no descriptors, so the message's type is
//! asked instead: given the same entry twice, only a map keeps just one. Each question is a message of
//! a few bytes, so its cost does not depend on the size of the real one.

use std::collections::HashMap;
use std::ops::Range;

use prost::Message;

/// prost decodes nothing that is nested deeper. A map and its value are a level each.
const MAX_DEPTH: usize = 100;
/// The total depth of the fields that are asked about. A crafted message can have a new path every few bytes.
/// Past this, maps stay unsorted: a retry may be refused, but unequal messages still differ.
const QUESTION_BUDGET: usize = 1 << 20;

// A field's key is its number, followed by three bits for one of these.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const START_GROUP: u64 = 3;
const END_GROUP: u64 = 4;
const FIXED_32: u64 = 5;

pub(super) fn encode<M: Message + Default>(message: &M) -> Vec<u8> {
    let mut bytes = message.encode_to_vec();
    let decoded_len = |bytes: &[u8]| M::decode(bytes).ok().map(|message| message.encoded_len());
    Sorter { decoded_len, path: Vec::new(), known: HashMap::new(), budget: QUESTION_BUDGET }.sort_maps(&mut bytes);
    bytes
}

struct Sorter {
    /// The length of these bytes after a round trip through the message's type.
    decoded_len: fn(&[u8]) -> Option<usize>,
    /// The keys of the fields that lead to the one at hand.
    path: Vec<u64>,
    /// Whether the field at each path is a map.
    known: HashMap<Vec<u64>, bool>,
    budget: usize,
}

impl Sorter {
    /// Sorting changes no length, so it is done in place. `bytes` may be no message at all, and then has no maps.
    fn sort_maps(&mut self, bytes: &mut [u8]) {
        let depth = self.path.len();
        let mut at = 0;
        while at < bytes.len() && self.path.len() < MAX_DEPTH && self.visit_field(bytes, &mut at, depth).is_some() {}
        self.path.truncate(depth);
    }

    /// Moves `at` past one field. `None` if there is none.
    fn visit_field(&mut self, bytes: &mut [u8], at: &mut usize, depth: usize) -> Option<()> {
        let start = *at;
        let key = take_varint(bytes, at)?;
        match key & 7 {
            VARINT => drop(take_varint(bytes, at)?),
            FIXED_64 => *at += 8,
            FIXED_32 => *at += 4,
            START_GROUP => self.path.push(key),
            END_GROUP if self.path.len() > depth => drop(self.path.pop()),
            DELIMITED => {
                self.path.push(key);
                *at = self.visit_entries(bytes, start, key)?;
                self.path.pop();
            }
            _ => return None,
        }
        Some(())
    }

    /// Visits the entries with this key from `start` on, which prost writes together. Returns their end.
    fn visit_entries(&mut self, bytes: &mut [u8], start: usize, key: u64) -> Option<usize> {
        let (mut previous, mut is_sorted) = (start..start, true);
        while let Some(content) = content_of_entry(bytes, previous.end, key) {
            let entry = previous.end..content.end;
            self.sort_maps(&mut bytes[content]);
            is_sorted = is_sorted && bytes[previous] <= bytes[entry.clone()];
            previous = entry;
        }
        let end = previous.end;
        if !is_sorted && self.is_map() {
            sort_entries(&mut bytes[start..end], key);
        }
        (end > start).then_some(end)
    }

    fn is_map(&mut self) -> bool {
        if let Some(known) = self.known.get(&self.path) {
            return *known;
        }
        let Some(budget) = self.budget.checked_sub(self.path.len()) else { return false };
        self.budget = budget;
        let len_with = |entries| (self.decoded_len)(&with_empty_entries(&self.path, entries));
        // The last test rules out a field that the type writes and does not read.
        let is_map = len_with(1).is_some_and(|one| len_with(2) == Some(one) && len_with(0) != Some(one));
        self.known.insert(self.path.clone(), is_map);
        is_map
    }
}

fn sort_entries(bytes: &mut [u8], key: u64) {
    let (mut entries, mut at) = (Vec::new(), 0);
    while let Some(content) = content_of_entry(bytes, at, key) {
        entries.push(&bytes[at..content.end]);
        at = content.end;
    }
    entries.sort_unstable();
    let sorted = entries.concat();
    bytes[..at].copy_from_slice(&sorted);
}

/// Where the content is of the entry at `at`, if a whole one with this key is there.
fn content_of_entry(bytes: &[u8], mut at: usize, key: u64) -> Option<Range<usize>> {
    take_varint(bytes, &mut at).filter(|found| *found == key)?;
    let len = usize::try_from(take_varint(bytes, &mut at)?).ok()?;
    Some(at..at.checked_add(len).filter(|end| *end <= bytes.len())?)
}

/// A message that has nothing but `count` empty entries in the field at `path`.
fn with_empty_entries(path: &[u64], count: usize) -> Vec<u8> {
    let Some((last, outer)) = path.split_last() else { return Vec::new() };
    outer.iter().rev().fold(field(*last, &[]).repeat(count), |content, key| field(*key, &content))
}

fn field(key: u64, content: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(content.len() + 8);
    put_varint(&mut out, key);
    if key & 7 == START_GROUP {
        out.extend_from_slice(content);
        put_varint(&mut out, key & !7 | END_GROUP);
    } else {
        put_varint(&mut out, content.len() as u64);
        out.extend_from_slice(content);
    }
    out
}

// prost's own varint functions are hidden, and no part of its stable API.
fn take_varint(bytes: &[u8], at: &mut usize) -> Option<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *bytes.get(*at)?;
        *at += 1;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
