//! The latest failure of an unfinished key, as bytes.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut, Bytes};

use super::journal::{put_bytes, take_text};
use super::record::{self, Kind};

/// The most text that is kept, in bytes.
pub(crate) const MAX_TEXT: usize = 1024;

/// Why the latest failed attempt at work with `recover` or `background` failed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// When, on the clock of the instance that made the attempt.
    pub time: SystemTime,
    /// Which attempt it was, from 1.
    pub attempt: u32,
    /// The step that failed, unless the work called another after it.
    pub step: Option<String>,
    /// Up to 1 KiB: an error with its sources, a panic's message, or a response's status and the start of its body.
    /// It may hold users' data and control characters.
    pub text: String,
}

impl Failure {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let millis = self.time.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as u64);
        record::encode(Kind::Failure, 64 + self.text.len(), |out| {
            out.put_u64(millis);
            out.put_u32(self.attempt);
            put_bytes(out, &self.text);
            self.step.iter().for_each(|step| put_bytes(out, step));
        })
    }

    pub(crate) fn decode(bytes: Bytes) -> Option<Self> {
        let (Kind::Failure, mut payload) = record::decode(bytes).ok()? else { return None };
        Some(Self {
            time: UNIX_EPOCH.checked_add(Duration::from_millis(payload.try_get_u64().ok()?))?,
            attempt: payload.try_get_u32().ok()?,
            text: take_text(&mut payload)?,
            step: take_text(&mut payload),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_bytes_are_pinned() {
        let time = UNIX_EPOCH + Duration::from_millis(258);
        let failure = Failure { time, attempt: 3, step: Some("a".into()), text: "no".into() };
        assert_eq!(hex::encode(failure.encode()), "0106000000000000010200000003000000026e6f0000000161c8411dc4");
        for failure in [failure.clone(), Failure { step: None, ..failure }] {
            assert_eq!(Failure::decode(failure.encode().into()), Some(failure));
        }
    }
}
