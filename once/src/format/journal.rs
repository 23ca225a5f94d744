//! The journal of an unfinished key: its entries as bytes, and what they add up to.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut, Bytes};

use super::record::{self, Kind};
use crate::Error;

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

/// An entry about a step, or with `None` one that only notes an attempt.
pub(crate) fn encode(header: &Header, step: Option<(&str, &Progress)>) -> Vec<u8> {
    let (tag, value): (u8, &[u8]) = match step {
        None => (0, &[]),
        Some((_, Progress::Begun)) => (1, &[]),
        Some((_, Progress::Saved(value))) => (2, value),
        Some((_, Progress::NotReplayable)) => (3, &[]),
        Some((_, Progress::Failed)) => (4, &[]),
        Some((_, Progress::Forgotten)) => (5, &[]),
    };
    let name = step.map_or("", |(name, _)| name);
    record::encode(Kind::JournalEntry, 22 + header.operation.len() + name.len() + value.len(), |out| {
        out.put_slice(&[tag, header.is_http.into()]);
        out.put_u32(header.attempt);
        out.put_u64(header.first_started);
        for text in [&header.operation, name] {
            out.put_u32(text.len() as u32);
            out.put_slice(text.as_bytes());
        }
        out.put_slice(value);
    })
}

fn decode(mut payload: Bytes) -> Option<(Header, String, Option<Progress>)> {
    let (tag, is_http) = (payload.try_get_u8().ok()?, payload.try_get_u8().ok()? == 1);
    let (attempt, first_started) = (payload.try_get_u32().ok()?, payload.try_get_u64().ok()?);
    let mut text = || {
        let len = payload.try_get_u32().ok().map(|len| len as usize).filter(|len| *len <= payload.len())?;
        String::from_utf8(payload.split_to(len).into()).ok()
    };
    let (operation, name) = (text()?, text()?);
    let progress = match tag {
        0 => None,
        1 => Some(Progress::Begun),
        2 => Some(Progress::Saved(payload)),
        3 => Some(Progress::NotReplayable),
        4 => Some(Progress::Failed),
        5 => Some(Progress::Forgotten),
        _ => return None,
    };
    Some((Header { is_http, operation, first_started, attempt }, name, progress))
}

/// The sum of a key's entries.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    /// The last entry's.
    pub(crate) header: Option<Header>,
    /// Each step's place in order of first mention, and its progress.
    steps: HashMap<String, (usize, Progress)>,
    saved_bytes: usize,
    next_number: u32,
}

impl Journal {
    /// Adds an entry. They must come in order of number.
    pub(crate) fn read(&mut self, number: u32, entry: Bytes) -> Result<(), Error> {
        let (Kind::JournalEntry, payload) = record::decode(entry)? else { return Err(Error::RecordUnreadable) };
        let (header, name, progress) = decode(payload).ok_or(Error::RecordUnreadable)?;
        (self.header, self.next_number) = (Some(header), number.saturating_add(1));
        match (progress, self.get(&name)) {
            // A transactional step keeps its number across tries, so its success can come before a failure.
            (None, _) | (Some(Progress::Failed), Some(Progress::Saved(_) | Progress::NotReplayable)) => {}
            (Some(Progress::Forgotten), _) => self.set(&name, Progress::Failed),
            (Some(progress), _) => self.set(&name, progress),
        }
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Progress> {
        self.steps.get(name).map(|(_, progress)| progress)
    }

    pub(crate) fn set(&mut self, name: &str, progress: Progress) {
        let size = |progress: &Progress| if let Progress::Saved(value) = progress { value.len() } else { 0 };
        let first_mention = (self.steps.len(), Progress::Failed);
        let (_, current) = self.steps.entry(name.to_owned()).or_insert(first_mention);
        self.saved_bytes = self.saved_bytes - size(current) + size(&progress);
        *current = progress;
    }

    /// In order of first mention.
    pub(crate) fn steps(&self) -> impl Iterator<Item = (&str, &Progress)> {
        let mut steps: Vec<_> = self.steps.iter().collect();
        steps.sort_unstable_by_key(|(_, (place, _))| *place);
        steps.into_iter().map(|(name, (_, progress))| (name.as_str(), progress))
    }

    pub(crate) fn step_count(&self) -> usize {
        self.steps.len()
    }

    pub(crate) fn saved_bytes(&self) -> usize {
        self.saved_bytes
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
            journal.read(0, encode(&header, Some(("a", &progress))).into()).unwrap();
            journal.get("a").cloned()
        };
        let saved = Progress::Saved("value".into());
        assert_eq!(after(saved.clone()), after(Progress::Failed));
        assert_eq!(after(Progress::Forgotten), Some(Progress::Failed));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_entry_comes_back_whole(is_http: bool, operation: String, name: String, value: Vec<u8>) {
            let (header, mut journal) = (Header::first(is_http, operation), Journal::default());
            for progress in [Progress::Begun, Progress::Failed, Progress::Saved(value.into()), Progress::NotReplayable] {
                journal.read(0, encode(&header, Some((&name, &progress))).into()).unwrap();
                prop_assert_eq!((journal.header.as_ref(), journal.get(&name)), (Some(&header), Some(&progress)));
            }
            prop_assert_eq!((journal.step_count(), journal.saved_bytes()), (1, 0));
        }

        #[test]
        fn a_cut_payload_is_unreadable(name: String, at: prop::sample::Index) {
            let entry = encode(&Header::first(true, "POST /".into()), Some((&name, &Progress::Begun)));
            let (_, payload) = record::decode(entry.into()).unwrap();
            prop_assert!(decode(payload.slice(..at.index(payload.len()))).is_none());
        }
    }
}
