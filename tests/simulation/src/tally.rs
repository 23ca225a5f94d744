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
    Call "calls through the executor",
    CallerLeft "callers who left",
    Replay "replays",
    ReplayAfterWaiting "replays after waiting",
    Mismatch "calls refused for other input",
    InProgress "calls refused as in progress",
    Held "calls refused as held",
    Parked "calls refused as parked",
    Request "requests to annotated handlers",
    LayerRequest "requests under the layer",
    Rejection "requests that an extractor rejected",
    Accepted "requests answered with a 202",
    Queued "keys queued",
    OlderFingerprint "calls served under an older fingerprint",
    NewerFingerprint "calls refused for a newer fingerprint",
    InnerCall "guarded calls by work",
    InnermostCall "guarded calls by a callee",
    UnfinishedBetweenSteps "unfinished calls between steps",
    UnfinishedInStep "unfinished calls in a step",
    UnfinishedInRetriedStep "unfinished calls in a step with always_retry",
    UnfinishedSwallowed "unfinished calls whose error a step swallowed",
    UnfinishedDropped "unfinished calls that were dropped",
    FinishedByRepeat "unfinished calls that a repeat finished",
    StepHeldBack "steps refused after an unfinished call",
    CallHandedOver "calls by work with recover that a shutdown refused",
    CalleeDeclined "callees that failed for good",
    CalleeParked "callees found parked or held",
    FanOutWentOn "fan-outs that went on after a failure",
    Timeout "timeouts around a call",
    CallUndone "calls undone",
    CallUndoneAtLast "calls undone in the last attempt",
    KeptForCallee "keys without steps that were kept for a callee",
    Uncounted "stopped attempts that must not count",
    UncountedLast "stopped attempts that would have been the last",
    EndedBeforeWork "attempts that ended before their work began",
    PlainPastLimit "attempts at plain work past max_attempts",
    Step "steps begun",
    StepReplay "step values replayed",
    StepUnknown "steps refused as unknown",
    SavedFailure "saved failures replayed",
    AtMostOnceAgain "at-most-once steps begun again with leave",
    Undo "undos begun",
    Takeover "takeovers of a lapsed lease",
    Resumption "resumptions of a suspended key",
    Recovery "attempts by recovery",
    ParkedByRecovery "keys that recovery left to an operator, and reported",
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
    JobSaved "jobs acknowledged",
    NameAtItsLimit "jobs that took their name's last slot",
    RetryAfter "waits that retry_after set",
    Cancel "jobs cancelled",
    CancelledInAStep "steps that ended after their job's cancel",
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
    Unguarded "exception: runs that fail_open left unguarded",
    WaitCutShort "exception: waits of retry_after that a late renewal cut short",
    UndoneDespite "exception: calls both undone and done",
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
