//! The engine's notes on a key, which a store keeps as opaque bytes.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use crate::error::Error;

const VERSION: u8 = 1;
const LEN: usize = 47;

/// What a key's owner last said of its work. The numbers are part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    /// It goes on for as long as the lease is renewed.
    Running = 0,
    /// It panicked or was cancelled.
    Interrupted = 1,
    /// It failed after a step began, and the next retry may resume it.
    Suspended = 2,
    /// An operator gave the key its record.
    Resolved = 3,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Status {
    pub(crate) phase: Phase,
    /// Whether the claim carried an input.
    pub(crate) has_input: bool,
    /// Whether the key has ever been suspended. A step may then have had an effect, even if no entry says so.
    pub(crate) was_suspended: bool,
    /// How many attempts have begun.
    pub(crate) attempts: u32,
    pub(crate) ttl: Duration,
    pub(crate) resume_within: Duration,
    /// The age at which the key is parked.
    pub(crate) parks_at: Duration,
}

impl Status {
    /// It names its owner, because an instance of an earlier release can write a SQL row and leave its status behind.
    pub(crate) fn encode(&self, owner: &[u8; 16]) -> Bytes {
        let mut bytes = [0; LEN];
        let mut out = &mut bytes[..];
        out.put_u8(VERSION);
        out.put_slice(owner);
        out.put_slice(&[self.phase as u8, u8::from(self.has_input) | u8::from(self.was_suspended) << 1]);
        out.put_u32(self.attempts);
        for time in [self.ttl, self.resume_within, self.parks_at] {
            out.put_u64(time.as_millis().try_into().unwrap_or(u64::MAX));
        }
        Bytes::from_owner(bytes)
    }

    /// `None` if `owner` wrote no status.
    pub(crate) fn decode(bytes: &[u8], owner: &[u8; 16]) -> Result<Option<Self>, Error> {
        if bytes.get(1..17) != Some(owner) {
            return Ok(None);
        }
        let (VERSION, LEN, mut rest) = (bytes[0], bytes.len(), &bytes[17..]) else {
            return Err(Error::RecordUnreadable);
        };
        let phases = [Phase::Running, Phase::Interrupted, Phase::Suspended, Phase::Resolved];
        let phase = *phases.get(usize::from(rest.get_u8())).ok_or(Error::RecordUnreadable)?;
        let (flags, attempts) = (rest.get_u8(), rest.get_u32());
        let [ttl, resume_within, parks_at] = [(); 3].map(|()| Duration::from_millis(rest.get_u64()));
        let (has_input, was_suspended) = (flags & 1 != 0, flags & 2 != 0);
        Ok(Some(Self { phase, has_input, was_suspended, attempts, ttl, resume_within, parks_at }))
    }
}
