//! The engine's notes on a key, which a store keeps as opaque bytes.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use crate::error::Error;

const VERSION: u8 = 1;
const LEN: usize = 47;
/// With its [`Retries`], which are left out while they have their default.
const LONG_LEN: usize = LEN + 13;

/// Stands where a [`ParkReason`] would. An earlier release finds such a status unreadable, and so leaves the key alone.
const CANCELLED: u8 = 6;

/// It has the five high bits of the flags.
pub(crate) const MAX_TIMEOUTS: u8 = 31;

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

/// Why a key is parked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParkReason {
    /// Its `resume_within` is used up.
    ResumeWithin = 1,
    /// Its `max_attempts` is used up.
    MaxAttempts = 2,
    /// Ten attempts in a row died or panicked, and saved no step.
    KeepsDying = 3,
    /// A step gives an error that only an operator can clear.
    UnsettledStep = 4,
    /// It has more steps, or larger results, than one key holds. Save a job for each item instead.
    StepLimit = 5,
}

impl ParkReason {
    const ALL: [Self; 5] =
        [Self::ResumeWithin, Self::MaxAttempts, Self::KeepsDying, Self::UnsettledStep, Self::StepLimit];

    /// The name used in logs and in the command line's output.
    pub fn as_str(self) -> &'static str {
        ["resume_within", "max_attempts", "keeps_dying", "unsettled_step", "step_limit"][self as usize - 1]
    }
}

/// Stands for the name of work with `recover`, so that a listing tells an instance which keys it can finish.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NameTag(u32);

impl NameTag {
    pub(crate) fn of(name: &str) -> Self {
        Self(crc32fast::hash(name.as_bytes()))
    }
}

/// What decides whether, and when, a key has another attempt.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Retries {
    /// Set if the input is saved, so that recovery can finish the work.
    pub(crate) recovers_as: Option<NameTag>,
    /// Set if no attempt may follow the latest.
    pub(crate) parks_for: Option<ParkReason>,
    /// Whether an operator has said that no step may start. It is stored in place of `parks_for`.
    pub(crate) is_cancelled: bool,
    /// The attempts that `once` stopped, or that came before an operator's retry.
    pub(crate) uncounted: u32,
    /// How many attempts in a row before the latest died without saving a step.
    pub(crate) deaths: u8,
    /// How many steps were saved when the latest attempt began.
    pub(crate) saved_steps: u16,
}

impl Retries {
    fn encode(&self, mut out: &mut [u8]) {
        out.put_u8(self.recovers_as.is_some().into());
        out.put_u32(self.recovers_as.map_or(0, |tag| tag.0));
        out.put_u8(if self.is_cancelled { CANCELLED } else { self.parks_for.map_or(0, |reason| reason as u8) });
        out.put_u32(self.uncounted);
        out.put_u8(self.deaths);
        out.put_u16(self.saved_steps);
    }

    fn decode(mut bytes: &[u8]) -> Option<Self> {
        let (recovers, tag) = (bytes.get_u8() == 1, NameTag(bytes.get_u32()));
        let reason = bytes.get_u8();
        let parks_for = match reason {
            0 | CANCELLED => None,
            _ => Some(*ParkReason::ALL.get(usize::from(reason - 1))?),
        };
        let is_cancelled = reason == CANCELLED;
        let (uncounted, deaths, saved_steps) = (bytes.get_u32(), bytes.get_u8(), bytes.get_u16());
        Some(Self { recovers_as: recovers.then_some(tag), parks_for, is_cancelled, uncounted, deaths, saved_steps })
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Status {
    pub(crate) phase: Phase,
    /// Whether the claim carried an input.
    pub(crate) has_input: bool,
    /// Whether the key has ever been suspended. A step may then have had an effect, even if no entry says so.
    pub(crate) was_suspended: bool,
    /// Whether an instance has found that it cannot run the key, and none has taken it since.
    pub(crate) is_declined: bool,
    /// How many attempts `detached_limit` has ended, up to [`MAX_TIMEOUTS`].
    pub(crate) timeouts: u8,
    /// How many attempts have begun.
    pub(crate) attempts: u32,
    pub(crate) ttl: Duration,
    pub(crate) resume_within: Duration,
    /// The age at which the key is parked.
    pub(crate) parks_at: Duration,
    pub(crate) retries: Retries,
}

impl Status {
    pub(crate) fn recovers(&self) -> bool {
        self.retries.recovers_as.is_some()
    }

    /// Whether the work was accepted, and waits for its first attempt.
    pub(crate) fn is_queued(&self) -> bool {
        self.attempts == 0
    }

    /// Whether its writer knew that the key is parked, and so has reported that.
    pub(crate) fn says_parked(&self) -> bool {
        self.phase != Phase::Running && self.retries.parks_for.is_some()
    }

    /// Whether its writer knew that no attempt follows, because the key is parked or cancelled.
    pub(crate) fn says_stopped(&self) -> bool {
        self.says_parked() || (self.phase != Phase::Running && self.retries.is_cancelled)
    }

    /// `was_suspended` keeps the key, and so its refusal, beyond its TTL.
    pub(crate) fn cancelled(self) -> Self {
        let retries = Retries { is_cancelled: true, parks_for: None, ..self.retries };
        Self { was_suspended: true, is_declined: false, retries, ..self }
    }

    /// The attempts that count towards `max_attempts`.
    pub(crate) fn counted_attempts(&self) -> u32 {
        self.attempts.saturating_sub(self.retries.uncounted)
    }

    /// It names its owner, because an instance of an earlier release can write a SQL row and leave its status behind.
    pub(crate) fn encode(&self, owner: &[u8; 16]) -> Bytes {
        let mut bytes = [0; LONG_LEN];
        let mut out = &mut bytes[..];
        out.put_u8(VERSION);
        out.put_slice(owner);
        out.put_u8(self.phase as u8);
        let flags = u8::from(self.has_input) | u8::from(self.was_suspended) << 1 | u8::from(self.is_declined) << 2;
        out.put_u8(flags | self.timeouts << 3);
        out.put_u32(self.attempts);
        for time in [self.ttl, self.resume_within, self.parks_at] {
            out.put_u64(time.as_millis().try_into().unwrap_or(u64::MAX));
        }
        self.retries.encode(out);
        let mut bytes = Bytes::from_owner(bytes);
        bytes.truncate(if self.retries == Retries::default() { LEN } else { LONG_LEN });
        bytes
    }

    /// `None` if `owner` wrote no status.
    pub(crate) fn decode(bytes: &[u8], owner: &[u8; 16]) -> Result<Option<Self>, Error> {
        if bytes.get(1..17) != Some(owner) {
            return Ok(None);
        }
        let (VERSION, LEN | LONG_LEN, mut rest) = (bytes[0], bytes.len(), &bytes[17..]) else {
            return Err(Error::RecordUnreadable);
        };
        let phases = [Phase::Running, Phase::Interrupted, Phase::Suspended, Phase::Resolved];
        let phase = *phases.get(usize::from(rest.get_u8())).ok_or(Error::RecordUnreadable)?;
        let (flags, attempts) = (rest.get_u8(), rest.get_u32());
        let [ttl, resume_within, parks_at] = [(); 3].map(|()| Duration::from_millis(rest.get_u64()));
        let [has_input, was_suspended, is_declined] = [1, 2, 4].map(|flag| flags & flag != 0);
        let timeouts = flags >> 3;
        let retries =
            if rest.is_empty() { Retries::default() } else { Retries::decode(rest).ok_or(Error::RecordUnreadable)? };
        Ok(Some(Self {
            phase,
            has_input,
            was_suspended,
            is_declined,
            timeouts,
            attempts,
            ttl,
            resume_within,
            parks_at,
            retries,
        }))
    }
}
