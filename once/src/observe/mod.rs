//! Watching what `once` does: counts, store latency and incidents.
//!
//! ```
//! use once::observe::{Event, Outcome};
//!
//! let once = once::Once::builder()
//!     .observer(|event: &Event| {
//!         if let Event::Request { outcome: Outcome::Replayed, .. } = event {
//!             println!("saved a second run");
//!         }
//!     })
//!     .build()?;
//! # Ok::<_, once::ConfigError>(())
//! ```

use std::time::Duration;

use crate::error::Error;
use crate::format::RecordId;

#[cfg(feature = "opentelemetry")]
mod opentelemetry;
#[cfg(feature = "opentelemetry")]
pub use self::opentelemetry::OpenTelemetry;

/// Receives [`Event`]s. It is called inline, from any thread, so it must not block or panic.
pub trait Observer: Send + Sync + 'static {
    /// Takes one event.
    fn observe(&self, event: &Event);
}

impl<F: Fn(&Event) + Send + Sync + 'static> Observer for F {
    fn observe(&self, event: &Event) {
        self(event);
    }
}

/// Something that happened. No event holds a key, a credential or a body.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A request or a function call ended. Each is reported once.
    #[non_exhaustive]
    Request {
        /// How it ended.
        outcome: Outcome,
    },
    /// A store call returned or timed out.
    #[non_exhaustive]
    StoreCall {
        /// A write's [name](crate::store::Write::name), another [`Store`](crate::store::Store) method, or a transaction's `"begin"` or `"commit"`.
        operation: &'static str,
        /// How long it took.
        elapsed: Duration,
        /// Whether it failed.
        failed: bool,
    },
    /// Something happened to one record that an operator may need to look into.
    #[non_exhaustive]
    Incident {
        /// What happened.
        kind: Incident,
        /// The record, for [`Once::inspect`](crate::Once::inspect).
        id: RecordId,
        /// The step that the work did not reach, if it [diverged](Incident::Diverged).
        step: Option<String>,
    },
    /// A [`step`](crate::step) ended. Its name may come from data, so it is left out.
    #[non_exhaustive]
    Step {
        /// How it ended.
        outcome: StepOutcome,
    },
    /// An operator changed a key.
    #[non_exhaustive]
    Intervention {
        /// What was done.
        action: Action,
        /// The record.
        id: RecordId,
    },
    /// The work that waits, in the whole store. An instance that has started recovery reports it every 15 seconds.
    ///
    /// More than a few hundred keys are counted less often, so that the store's load does not grow with them.
    #[non_exhaustive]
    Backlog {
        /// The counts.
        backlog: Backlog,
    },
    /// The memory store's byte count, after it recorded a result or was swept.
    #[non_exhaustive]
    Memory {
        /// Bytes counted against its budget.
        bytes: u64,
    },
}

/// The keys that wait for recovery or for an operator. Returned by [`Once::backlog`](crate::Once::backlog).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog {
    /// How many keys recovery should be running now.
    pub due: u64,
    /// How many keys are parked.
    pub parked: u64,
    /// How long ago the oldest of all these began. Zero if there is none.
    pub oldest_age: Duration,
}

macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            /// The name used in logs and metrics.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

named_enum! {
    /// The kinds of [`Event::Incident`].
    Incident {
        /// Running work panicked or was cancelled.
        Interrupted = "interrupted",
        /// Running work found that its claim was gone. The work goes on.
        LeaseLost = "lease_lost",
        /// Work starts again under a key whose owner stopped renewing its lease.
        Takeover = "takeover",
        /// The work's record could not be written at the first try, or its commit failed.
        CompletionFailed = "completion_failed",
        /// Work gave its final answer without reaching a step that an earlier attempt saved.
        Diverged = "diverged",
        /// A key has no further attempt, so that it now needs an operator.
        Parked = "parked",
    }
}

named_enum! {
    /// How a request or a function call ended.
    Outcome {
        /// It claimed its key and ran.
        Acquired = "acquired",
        /// It got the first result.
        Replayed = "replayed",
        /// It had no key, an unguarded method, or a route that opts out.
        Bypassed = "bypassed",
        /// It ran unguarded, because the store was down and `fail_open` is set.
        FailedOpen = "failed_open",
        /// The first attempt was still running.
        InProgress = "in_progress",
        /// The key belongs to a different request.
        Mismatch = "mismatch",
        /// A key was required and none was sent.
        MissingKey = "missing_key",
        /// The key was malformed.
        InvalidKey = "invalid_key",
        /// The scope was empty.
        InvalidScope = "invalid_scope",
        /// The request body was over `max_body`, or the input too large to save.
        RequestTooLarge = "request_too_large",
        /// The request body broke off.
        RequestUnreadable = "request_unreadable",
        /// The response was over `max_response`.
        ResponseTooLarge = "response_too_large",
        /// The first response was an event stream, an upgrade, or a stream that broke.
        NotReplayable = "not_replayable",
        /// The key is held after an interruption.
        OutcomeUnknown = "outcome_unknown",
        /// The store was down, slow or full, or a commit failed.
        StoreUnavailable = "store_unavailable",
        /// The stored record could not be read.
        RecordUnreadable = "record_unreadable",
        /// `once` is set up wrongly.
        Misconfigured = "misconfigured",
        /// A step's saved failure was passed up.
        StepFailed = "step_failed",
        /// Recovery ran it, with no caller.
        Recovered = "recovered",
        /// Its key was cancelled.
        Cancelled = "cancelled",
    }
}

named_enum! {
    /// How a [`step`](crate::step) ended.
    StepOutcome {
        /// It ran and succeeded.
        Ran = "ran",
        /// It got the value or the failure that an earlier attempt saved.
        Replayed = "replayed",
        /// It ran, and returned an error, panicked or was cancelled.
        Failed = "failed",
        /// It is an at-most-once step that an earlier try left without a result.
        OutcomeUnknown = "outcome_unknown",
        /// It could not start, or its value could not be saved or read.
        Refused = "refused",
    }
}

named_enum! {
    /// The methods of [`Once`](crate::Once) that make an [`Event::Intervention`].
    Action {
        /// A key was given its result.
        Resolve = "resolve",
        /// A step was given its result.
        ResolveStep = "resolve_step",
        /// A step may run again.
        ForgetStep = "forget_step",
        /// A key was deleted.
        Forget = "forget",
        /// A key may be resumed again.
        Retry = "retry",
        /// A key's work was told to stop.
        Cancel = "cancel",
    }
}

impl Error {
    pub(crate) fn outcome(&self) -> Outcome {
        match self {
            Self::InProgress => Outcome::InProgress,
            Self::Mismatch => Outcome::Mismatch,
            Self::OutcomeUnknown => Outcome::OutcomeUnknown,
            Self::StepFailed(_) => Outcome::StepFailed,
            Self::Cancelled => Outcome::Cancelled,
            Self::InvalidKey(_) => Outcome::InvalidKey,
            Self::InvalidScope => Outcome::InvalidScope,
            Self::Store(_) | Self::Commit(_) => Outcome::StoreUnavailable,
            Self::Codec(_) | Self::RecordUnreadable => Outcome::RecordUnreadable,
            Self::InputTooLarge => Outcome::RequestTooLarge,
            Self::Fingerprint(_)
            | Self::InputNotSaved(..)
            | Self::Config(_)
            | Self::AlreadyComplete
            | Self::NotFound(_) => Outcome::Misconfigured,
        }
    }
}
