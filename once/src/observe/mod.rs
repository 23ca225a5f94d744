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

use crate::RecordId;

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
        /// The [`Store`](crate::store::Store) method, or a transaction's `"begin"` or `"commit"`.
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
    },
    /// The memory store's byte count, after it recorded a result or was swept.
    #[non_exhaustive]
    Memory {
        /// Bytes counted against its budget.
        bytes: u64,
    },
}

/// The kinds of [`Event::Incident`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Incident {
    /// Running work panicked or was cancelled.
    Interrupted,
    /// Running work found that its claim was gone. The work goes on.
    LeaseLost,
    /// Work starts again under a key whose owner stopped renewing its lease.
    Takeover,
    /// The work's record could not be written at the first try, or its commit failed.
    CompletionFailed,
}

impl Incident {
    /// The name used in logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Interrupted => "interrupted",
            Self::LeaseLost => "lease_lost",
            Self::Takeover => "takeover",
            Self::CompletionFailed => "completion_failed",
        }
    }
}

/// How a request or a function call ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It claimed its key and ran.
    Acquired,
    /// It got the first result.
    Replayed,
    /// It had no key, an unguarded method, or a route that opts out.
    Bypassed,
    /// It ran unguarded, because the store was down and `fail_open` is set.
    FailedOpen,
    /// The first attempt was still running.
    InProgress,
    /// The key belongs to a different request.
    Mismatch,
    /// A key was required and none was sent.
    MissingKey,
    /// The key was malformed.
    InvalidKey,
    /// The scope was empty.
    InvalidScope,
    /// The request body was over `max_body`.
    RequestTooLarge,
    /// The request body broke off.
    RequestUnreadable,
    /// The response was over `max_response`.
    ResponseTooLarge,
    /// The first response was an event stream, an upgrade, or a stream that broke.
    NotReplayable,
    /// The key is held after an interruption.
    OutcomeUnknown,
    /// The store was down, slow or full, or a commit failed.
    StoreUnavailable,
    /// The stored record could not be read.
    RecordUnreadable,
    /// `once` is set up wrongly.
    Misconfigured,
}

impl Outcome {
    /// The name used in logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Acquired => "acquired",
            Self::Replayed => "replayed",
            Self::Bypassed => "bypassed",
            Self::FailedOpen => "failed_open",
            Self::InProgress => "in_progress",
            Self::Mismatch => "mismatch",
            Self::MissingKey => "missing_key",
            Self::InvalidKey => "invalid_key",
            Self::InvalidScope => "invalid_scope",
            Self::RequestTooLarge => "request_too_large",
            Self::RequestUnreadable => "request_unreadable",
            Self::ResponseTooLarge => "response_too_large",
            Self::NotReplayable => "not_replayable",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::StoreUnavailable => "store_unavailable",
            Self::RecordUnreadable => "record_unreadable",
            Self::Misconfigured => "misconfigured",
        }
    }
}
