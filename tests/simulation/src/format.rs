//! Reads what the engine stores, as `docs/internals/format.md` describes it. The checks do not use the engine's own reading.

use once::codec::{Codec, MessagePack};
use once::store::{Bytes, Row};
use once::{Compare, Fingerprint};
use sha2::{Digest, Sha256};

use crate::work::Failure;
use crate::world::Key;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Running,
    Interrupted,
    Suspended,
    Resolved,
    Completed,
}

pub(crate) fn phase(row: &Row) -> Phase {
    let phases = [Phase::Running, Phase::Interrupted, Phase::Suspended, Phase::Resolved];
    row.status.get(17).map_or(Phase::Completed, |phase| phases[usize::from(*phase)])
}

pub(crate) fn was_suspended(row: &Row) -> bool {
    row.status.get(18).is_some_and(|flags| flags & 2 != 0)
}

/// As the key's age.
pub(crate) fn parks_at(row: &Row) -> u64 {
    u64::from_be_bytes(*row.status[39..].first_chunk().expect("an unfinished key has a status"))
}

const PARK_REASON: usize = 52;
const DEATHS: usize = 57;

/// Whether the key is parked if its attempt does not complete it.
pub(crate) fn may_park(row: &Row) -> bool {
    row.status.get(PARK_REASON) > Some(&0) || row.status.get(DEATHS) >= Some(&9)
}

/// Whether its writer knew that no attempt follows.
pub(crate) fn says_parked(row: &Row) -> bool {
    matches!(phase(row), Phase::Interrupted | Phase::Suspended) && row.status.get(PARK_REASON) > Some(&0)
}

pub(crate) fn is_cancelled(row: &Row) -> bool {
    row.status.get(PARK_REASON) == Some(&6)
}

/// Whether `max_attempts` is used up.
pub(crate) fn is_last_attempt(row: &Row) -> bool {
    row.status.get(PARK_REASON) == Some(&2)
}

/// A call's input is a small number, and the last of its saved arguments.
pub(crate) fn saved_input(input: &[u8]) -> u8 {
    *payload(input).last().expect("an input is not empty")
}

/// The fingerprint of a request to a key's path, whose body is a number in JSON.
pub(crate) fn request_fingerprint(key: Key, input: u8, compare: Compare) -> Fingerprint {
    let field = |text: &str| [&(text.len() as u64).to_be_bytes(), text.as_bytes()].concat();
    let body = field(&input.to_string());
    let head = Sha256::new().chain_update("4").chain_update(field("POST")).chain_update(field(&format!("/{key}")));
    let hash = match compare {
        Compare::Bytes => head.chain_update("B").chain_update(body),
        _ => head.chain_update("K").chain_update(Sha256::new().chain_update("l").chain_update(body).finalize()),
    };
    Fingerprint::from_bytes(hash.finalize().into())
}

/// What a journal entry says.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    Begun,
    Saved(u32),
    Failed,
    Forgotten,
    /// It is about no one step.
    Path,
}

/// The step's name, and its progress.
pub(crate) fn entry(entry: &[u8]) -> (&str, Progress) {
    let payload = payload(entry);
    let (_operation, rest) = text(&payload[14..]);
    let (name, rest) = text(rest);
    let progress = match payload[0] {
        1 => Progress::Begun,
        2 => Progress::Saved(value(rest).expect("a step's value is a number")),
        4 => Progress::Failed,
        5 => Progress::Forgotten,
        6 => Progress::Path,
        tag => panic!("no simulated work makes an entry with the tag {tag}"),
    };
    (name, progress)
}

/// How far a step has come. Its last entry decides, except that a failure does not undo a success.
pub(crate) fn progress(journal: &[(u32, Bytes)], step: &str) -> Option<Progress> {
    let entries = journal.iter().map(|(_, bytes)| entry(bytes)).filter(|(name, _)| *name == step);
    entries.map(|(_, progress)| progress).reduce(|earlier, later| match (earlier, later) {
        (Progress::Saved(_), Progress::Failed) => earlier,
        _ => later,
    })
}

const RESPONSE: u8 = 1;
const OK: u8 = 3;
const ERR: u8 = 4;

/// The number in a value, a final error or a response's body. `None` if the record cannot be replayed.
pub(crate) fn answer(record: &[u8]) -> Option<u32> {
    let payload = payload(record);
    match record[1] {
        RESPONSE => str::from_utf8(payload.rsplit(|byte| *byte == 0).next()?).ok()?.parse().ok(),
        OK => value(payload),
        ERR => match MessagePack.decode(payload).ok()? {
            Failure::Declined(answer) => Some(answer),
            _ => None,
        },
        _ => None,
    }
}

/// Whether a function's record is an `Ok`.
pub(crate) fn is_success(record: &[u8]) -> bool {
    record[1] == OK
}

fn value(bytes: &[u8]) -> Option<u32> {
    MessagePack.decode(bytes).ok()
}

fn payload(record: &[u8]) -> &[u8] {
    &record[2..record.len() - 4]
}

fn text(bytes: &[u8]) -> (&str, &[u8]) {
    let (len, rest) = bytes.split_first_chunk().expect("a text starts with its length");
    let (text, rest) = rest.split_at(u32::from_be_bytes(*len) as usize);
    (str::from_utf8(text).expect("names are UTF-8"), rest)
}
