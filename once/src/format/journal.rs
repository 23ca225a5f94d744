//! The journal of an unfinished key: its entries as bytes, and what they add up to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut, Bytes};

use super::arguments;
use super::record::{self, Kind};
use crate::error::Error;

/// What is known of the key's work. Every entry repeats it, so that no entry depends on another.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Header {
    pub(crate) is_http: bool,
    /// A method and a route's pattern, or a function's name.
    pub(crate) operation: String,
    /// Milliseconds since 1970.
    pub(crate) first_started: u64,
    /// From 1.
    pub(crate) attempt: u32,
}

impl Header {
    pub(crate) fn first(is_http: bool, operation: String) -> Self {
        let first_started = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as u64);
        Self { is_http, operation, first_started, attempt: 1 }
    }

    pub(crate) fn first_started(&self) -> Option<SystemTime> {
        UNIX_EPOCH.checked_add(Duration::from_millis(self.first_started))
    }
}

/// How far a step has come. Its last entry decides, except that a failure does not undo a success.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Progress {
    /// An at-most-once step has begun, and must not run again.
    Begun,
    Saved(Bytes),
    /// It has run, but its value could not be saved.
    NotReplayable,
    /// It may run again.
    Failed,
    /// An operator lets it run again, whatever came before. Once read, it is `Failed`.
    Forgotten,
}

/// How one call of a step ended for the work. A list of these is the work's path.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum StepEnd {
    Value,
    Failure,
    /// The work stopped waiting for it after this long, as a timeout or a race does.
    Cancelled(Duration),
}

pub(crate) type PathItem = (Arc<str>, StepEnd);

#[derive(Debug, Clone, Copy)]
pub(crate) enum NewEntry<'a> {
    /// Only notes an attempt.
    Attempt,
    /// The arguments of work with `recover`.
    Input(&'a [u8]),
    Step(&'a str, &'a Progress),
    /// Replaces the path from `start` on, so that writing a part twice does no harm.
    Path {
        start: usize,
        items: &'a [PathItem],
    },
}

pub(crate) fn encode(header: &Header, entry: NewEntry) -> Vec<u8> {
    let (tag, name, value): (u8, _, &[u8]) = match entry {
        NewEntry::Attempt => (0, "", &[]),
        NewEntry::Step(name, Progress::Begun) => (1, name, &[]),
        NewEntry::Step(name, Progress::Saved(value)) => (2, name, value),
        NewEntry::Step(name, Progress::NotReplayable) => (3, name, &[]),
        NewEntry::Step(name, Progress::Failed) => (4, name, &[]),
        NewEntry::Step(name, Progress::Forgotten) => (5, name, &[]),
        NewEntry::Path { start, items } => (6, "", &encode_path(start, items)),
        NewEntry::Input(arguments) => (8, "", arguments),
    };
    record::encode(Kind::JournalEntry, 22 + header.operation.len() + name.len() + value.len(), |out| {
        out.put_slice(&[tag, header.is_http.into()]);
        out.put_u32(header.attempt);
        out.put_u64(header.first_started);
        put_bytes(out, &header.operation);
        put_bytes(out, name);
        out.put_slice(value);
    })
}

fn encode_path(start: usize, items: &[PathItem]) -> Vec<u8> {
    let mut out = (start as u32).to_be_bytes().to_vec();
    for (name, end) in items {
        put_bytes(&mut out, &**name);
        match end {
            StepEnd::Value => out.put_u8(0),
            StepEnd::Failure => out.put_u8(1),
            StepEnd::Cancelled(after) => {
                out.put_u8(2);
                out.put_u32(after.as_millis().try_into().unwrap_or(u32::MAX));
            }
        }
    }
    out
}

pub(super) fn put_bytes(out: &mut Vec<u8>, bytes: impl AsRef<[u8]>) {
    out.put_u32(bytes.as_ref().len() as u32);
    out.put_slice(bytes.as_ref());
}

pub(super) fn take_bytes(payload: &mut Bytes) -> Option<Bytes> {
    let len = payload.try_get_u32().ok().map(|len| len as usize).filter(|len| *len <= payload.len())?;
    Some(payload.split_to(len))
}

pub(super) fn take_text(payload: &mut Bytes) -> Option<String> {
    String::from_utf8(take_bytes(payload)?.into()).ok()
}

/// The sum of a key's entries.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    /// The last entry's.
    pub(crate) header: Option<Header>,
    /// Values that are not on it come after it, in order of their entries' numbers.
    pub(crate) path: Vec<PathItem>,
    /// The arguments of work with `recover`.
    pub(crate) input: Option<Bytes>,
    steps: HashMap<String, JournaledStep>,
    next_number: u32,
}

#[derive(Debug)]
struct JournaledStep {
    /// In order of first mention.
    place: usize,
    /// Of the entry that its progress was read from.
    number: u32,
    progress: Progress,
}

impl Journal {
    /// Adds an entry. They must come in order of number.
    pub(crate) fn read(&mut self, number: u32, entry: Bytes) -> Result<(), Error> {
        let (Kind::JournalEntry, payload) = record::decode(entry)? else { return Err(Error::RecordUnreadable) };
        self.read_payload(number, payload).ok_or(Error::RecordUnreadable)
    }

    fn read_payload(&mut self, number: u32, mut payload: Bytes) -> Option<()> {
        let (tag, is_http) = (payload.try_get_u8().ok()?, payload.try_get_u8().ok()? == 1);
        let (attempt, first_started) = (payload.try_get_u32().ok()?, payload.try_get_u64().ok()?);
        let (operation, name) = (take_text(&mut payload)?, take_text(&mut payload)?);
        // An input comes first, and has the name that recovery knows the work by. A handler's steps have its route.
        if self.input.is_none() {
            self.header = Some(Header { is_http, operation, first_started, attempt });
        }
        self.next_number = number.saturating_add(1);
        let progress = match tag {
            0 => return Some(()),
            1 => Progress::Begun,
            2 => Progress::Saved(payload),
            3 => Progress::NotReplayable,
            // A transactional step keeps its number across tries, so its success can come before a failure.
            4 if matches!(self.get(&name), Some(Progress::Saved(_) | Progress::NotReplayable)) => return Some(()),
            4 | 5 => Progress::Failed,
            6 => return self.read_path(payload),
            7 | 8 => {
                self.input = Some(if tag == 7 { arguments::from_version_3(payload)? } else { payload });
                return Some(());
            }
            _ => return None,
        };
        let step = self.step(&name);
        step.progress = progress;
        step.number = number;
        Some(())
    }

    fn read_path(&mut self, mut payload: Bytes) -> Option<()> {
        self.path.truncate(payload.try_get_u32().ok()? as usize);
        while !payload.is_empty() {
            let name = take_text(&mut payload)?;
            let end = match payload.try_get_u8().ok()? {
                0 => StepEnd::Value,
                1 => StepEnd::Failure,
                2 => StepEnd::Cancelled(Duration::from_millis(payload.try_get_u32().ok()?.into())),
                _ => return None,
            };
            // A cancelled step may have no entry of its own.
            self.step(&name);
            self.path.push((name.into(), end));
        }
        Some(())
    }

    fn step(&mut self, name: &str) -> &mut JournaledStep {
        let first_mention = JournaledStep { place: self.steps.len(), number: 0, progress: Progress::Failed };
        self.steps.entry(name.to_owned()).or_insert(first_mention)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Progress> {
        self.steps.get(name).map(|step| &step.progress)
    }

    /// In order of first mention, each with the number of the entry that it was read from.
    pub(crate) fn steps(&self) -> impl Iterator<Item = (&str, &Progress, u32)> {
        let mut steps: Vec<_> = self.steps.iter().collect();
        steps.sort_unstable_by_key(|(_, step)| step.place);
        steps.into_iter().map(|(name, step)| (name.as_str(), &step.progress, step.number))
    }

    pub(crate) fn saved_steps(&self) -> u16 {
        let saved = self.steps.values().filter(|step| matches!(step.progress, Progress::Saved(_)));
        saved.count().try_into().unwrap_or(u16::MAX)
    }

    pub(crate) fn next_number(&self) -> u32 {
        self.next_number
    }

    pub(crate) fn take_number(&mut self) -> u32 {
        let number = self.next_number;
        self.next_number = number.saturating_add(1);
        number
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_an_operator_undoes_a_success() {
        let (header, mut journal) = (Header::first(false, "pay".into()), Journal::default());
        let mut after = |progress| {
            journal.read(0, encode(&header, NewEntry::Step("a", &progress)).into()).unwrap();
            journal.get("a").cloned()
        };
        let saved = Progress::Saved("value".into());
        assert_eq!(after(saved.clone()), after(Progress::Failed));
        assert_eq!(after(Progress::Forgotten), Some(Progress::Failed));
    }

    #[test]
    fn a_part_of_the_path_that_is_written_again_counts_once() {
        let (header, mut journal) = (Header::first(false, "pay".into()), Journal::default());
        let path = [StepEnd::Value, StepEnd::Failure, StepEnd::Cancelled(Duration::from_millis(7))]
            .map(|end| ("a".into(), end));
        for (start, end) in [(0, 1), (1, 2), (1, 3)] {
            journal.read(0, encode(&header, NewEntry::Path { start, items: &path[start..end] }).into()).unwrap();
        }
        assert_eq!(journal.path, path);
    }

    proptest! {
        #![proptest_config(crate::property_tests::seeded())]

        #[test]
        fn an_entry_comes_back_whole(is_http: bool, operation: String, name: String, value: Vec<u8>) {
            let (header, mut journal) = (Header::first(is_http, operation), Journal::default());
            for progress in [Progress::Begun, Progress::Failed, Progress::Saved(value.into()), Progress::NotReplayable] {
                journal.read(0, encode(&header, NewEntry::Step(&name, &progress)).into()).unwrap();
                prop_assert_eq!((journal.header.as_ref(), journal.get(&name)), (Some(&header), Some(&progress)));
            }
            prop_assert_eq!(journal.steps().count(), 1);
        }

        #[test]
        fn a_cut_payload_is_unreadable(name: String, at: prop::sample::Index) {
            let entry = encode(&Header::first(true, "POST /".into()), NewEntry::Step(&name, &Progress::Begun));
            let (_, payload) = record::decode(entry.into()).unwrap();
            prop_assert!(Journal::default().read_payload(0, payload.slice(..at.index(payload.len()))).is_none());
        }
    }
}
