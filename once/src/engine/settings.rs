//! The settings that one item can override.

use std::time::Duration;

use crate::error::ConfigError;
use crate::format::Compare;
use crate::store::transaction::Isolation;

const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// What becomes of a key whose work crashed, panicked or was cancelled.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnInterrupt {
    /// A retry runs the work again.
    #[default]
    Retry,
    /// A retry gets "outcome unknown", until an operator settles the key or `keep_unfinished` passes.
    Hold,
}

/// An item's overrides, as its attribute writes them.
#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    pub ttl: Option<Duration>,
    pub lease: Option<Duration>,
    pub wait: Option<Duration>,
    pub keep_unfinished: Option<Duration>,
    pub resume_within: Option<Duration>,
    pub detached_limit: Option<Duration>,
    pub max_attempts: Option<u32>,
    pub on_interrupt: Option<OnInterrupt>,
    pub isolation: Option<Isolation>,
    pub compare: Option<Compare>,
    /// Whether the work runs in a transaction.
    pub transaction: bool,
    /// Whether a handler's key is in its arguments.
    pub key_from: bool,
}

impl Options {
    /// Overrides nothing.
    pub const NONE: Self = Self {
        ttl: None,
        lease: None,
        wait: None,
        keep_unfinished: None,
        resume_within: None,
        detached_limit: None,
        max_attempts: None,
        on_interrupt: None,
        isolation: None,
        compare: None,
        transaction: false,
        key_from: false,
    };
}

/// The settings in force for one call.
#[derive(Debug, Clone, Copy)]
pub struct CallSettings {
    pub(crate) ttl: Duration,
    /// The default `ttl` of a handler with `key_from`. Senders of webhooks redeliver for 3 to 7 days.
    pub(crate) key_from_ttl: Duration,
    pub(crate) lease: Duration,
    /// Zero is off.
    pub(crate) wait: Duration,
    pub(crate) keep_unfinished: Duration,
    pub(crate) resume_within: Duration,
    pub(crate) detached_limit: Duration,
    pub(crate) max_attempts: u32,
    pub(crate) on_interrupt: OnInterrupt,
    pub(crate) isolation: Option<Isolation>,
    pub(crate) compare: Compare,
    pub(crate) fail_open: bool,
}

impl Default for CallSettings {
    fn default() -> Self {
        Self {
            ttl: Duration::from_secs(24 * 3600),
            key_from_ttl: Duration::from_secs(7 * 24 * 3600),
            lease: Duration::from_secs(30),
            wait: Duration::ZERO,
            keep_unfinished: Duration::from_secs(30 * 24 * 3600),
            resume_within: Duration::from_secs(24 * 3600),
            detached_limit: Duration::from_secs(600),
            max_attempts: u32::MAX,
            on_interrupt: OnInterrupt::Retry,
            isolation: None,
            compare: Compare::Bytes,
            fail_open: false,
        }
    }
}

impl CallSettings {
    pub(crate) fn with(&self, options: &Options) -> Self {
        Self {
            ttl: options.ttl.unwrap_or(if options.key_from { self.key_from_ttl } else { self.ttl }),
            key_from_ttl: self.key_from_ttl,
            lease: options.lease.unwrap_or(self.lease),
            wait: options.wait.unwrap_or(self.wait),
            keep_unfinished: options.keep_unfinished.unwrap_or(self.keep_unfinished),
            resume_within: options.resume_within.unwrap_or(self.resume_within),
            detached_limit: options.detached_limit.unwrap_or(self.detached_limit),
            max_attempts: options.max_attempts.unwrap_or(self.max_attempts),
            on_interrupt: options.on_interrupt.unwrap_or(self.on_interrupt),
            isolation: options.isolation.or(self.isolation),
            compare: options.compare.unwrap_or(self.compare),
            fail_open: self.fail_open && !options.transaction,
        }
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        check_duration("ttl", self.ttl)?;
        check_duration("lease", self.lease)?;
        check_duration("keep_unfinished", self.keep_unfinished)?;
        check_duration("resume_within", self.resume_within)?;
        check_duration("detached_limit", self.detached_limit)?;
        if self.max_attempts == 0 {
            return Err(ConfigError::new("max_attempts", "must be at least 1"));
        }
        if self.wait.is_zero() { Ok(()) } else { check_duration("wait", self.wait) }
    }
}

pub(crate) fn check_duration(setting: &'static str, duration: Duration) -> Result<(), ConfigError> {
    if is_in_range(duration) {
        Ok(())
    } else {
        Err(ConfigError::new(setting, format!("must be between 1 ms and 100 years, not {duration:?}")))
    }
}

const fn is_in_range(duration: Duration) -> bool {
    SHORTEST.as_nanos() <= duration.as_nanos() && duration.as_nanos() <= LONGEST.as_nanos()
}

/// Checks of the constants in an attribute. They run in the compiler, so a panic is a compile error.
pub mod checked {
    use super::{Duration, is_in_range};

    #[track_caller]
    pub const fn duration(duration: Duration) -> Duration {
        assert!(is_in_range(duration), "this duration must be between 1 ms and 100 years");
        duration
    }

    #[track_caller]
    pub const fn duration_or_off(wait: Duration) -> Duration {
        if wait.is_zero() { wait } else { duration(wait) }
    }

    #[track_caller]
    pub const fn attempts(count: u32) -> u32 {
        assert!(count > 0, "there must be at least one attempt");
        count
    }

    #[track_caller]
    pub const fn size(bytes: usize) -> usize {
        assert!(bytes > 0, "this size must be at least one byte");
        bytes
    }
}
