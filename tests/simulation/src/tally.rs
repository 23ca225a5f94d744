//! Counts of what happened, which show that the histories reach what they are meant to test.

use std::fmt;

macro_rules! events {
    ($($event:ident $text:literal,)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Event { $($event,)* }

        const NAMES: &[&str] = &[$($text,)*];
    };
}

events! {
    Call "calls",
    CallerLeft "callers who left",
    Replay "replays",
    ReplayAfterWaiting "replays after waiting",
    Mismatch "calls refused for other input",
    InProgress "calls refused as in progress",
    Held "calls refused as held",
    Parked "calls refused as parked",
    Step "steps begun",
    StepReplay "step values replayed",
    StepUnknown "steps refused as unknown",
    SavedFailure "saved failures replayed",
    AtMostOnceAgain "at-most-once steps begun again with leave",
    Undo "undos begun",
    Takeover "takeovers of a lapsed lease",
    Resumption "resumptions of a suspended key",
    Recovery "attempts by recovery",
    ParkedByRecovery "keys that recovery left to an operator",
    Shutdown "shutdowns",
    Suspension "suspensions",
    Release "releases",
    Reclaim "keys inserted again by their owner",
    LateEntry "entries stored after their work had ended",
    Expiry "records that expired",
    Resolve "keys resolved",
    ResolveStep "steps resolved",
    ForgetStep "steps forgotten",
    Retry "retries allowed",
    Batch "batches of several writes",
    Busy "writes answered busy",
    LostRequest "requests lost",
    LostReply "replies lost",
    Repeat "requests repeated",
    Outage "instances cut off",
    LateWrite "writes applied after their timeout",
    WriteAfterLease "writes applied over a lease late",
    WriteAfterDeath "writes applied after their sender died",
    Death "deaths",
    ShortPause "pauses shorter than a lease",
    LongPause "pauses longer than a lease",
    StepPastResuming "exception: steps begun past resume_within, by the attempt that began the journal",
    UnconfirmedAnswer "exception: answers whose record the store had not confirmed",
    SideBySideAnswer "exception: answers of work without steps that had lost its key",
}

/// How often each kind of event happened.
#[derive(Debug)]
pub struct Tally([u64; NAMES.len()]);

impl Default for Tally {
    fn default() -> Self {
        Self([0; NAMES.len()])
    }
}

impl Tally {
    pub(crate) fn add(&mut self, event: Event) {
        self.0[event as usize] += 1;
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }

    /// The kinds that never happened.
    pub fn missing(&self) -> Vec<&'static str> {
        NAMES.iter().zip(self.0).filter(|(_, count)| *count == 0).map(|(name, _)| *name).collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        NAMES.iter().zip(self.0).try_for_each(|(name, count)| writeln!(f, "{count:>10} {name}"))
    }
}
