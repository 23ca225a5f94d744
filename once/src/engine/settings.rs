//! The settings that one item can override.

use std::time::Duration;

use crate::error::ConfigError;
use crate::format::Compare;
use crate::store::transaction::Isolation;

/// In seconds.
const DAY: u64 = 24 * 3600;
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_secs(100 * 366 * DAY);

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

/// Makes [`Options`] and [`CallSettings`] from the table below.
macro_rules! settings {
    (
        overridable { $($(#[$doc:meta])* $name:ident: $type:ty = $default:expr $(, $check:ident)?;)* }
        optional { $($(#[$optional_doc:meta])* $optional:ident: $optional_type:ty;)* }
        item_only { $($(#[$item_doc:meta])* $item:ident: $item_type:ty;)* }
        builder_only { $($(#[$fixed_doc:meta])* $fixed:ident: $fixed_type:ty = $fixed_default:expr;)* }
        flags { $($(#[$flag_doc:meta])* $flag:ident;)* }
    ) => {
        /// An item's overrides, as its attribute writes them.
        #[derive(Debug, Clone, Copy, Default)]
        pub struct Options {
            $($(#[$doc])* pub $name: Option<$type>,)*
            $($(#[$optional_doc])* pub $optional: Option<$optional_type>,)*
            $($(#[$item_doc])* pub $item: Option<$item_type>,)*
            $($(#[$flag_doc])* pub $flag: bool,)*
        }

        impl Options {
            /// Overrides nothing.
            pub const NONE: Self = Self { $($name: None,)* $($optional: None,)* $($item: None,)* $($flag: false,)* };
        }

        /// The settings in force for one call.
        #[derive(Debug, Clone, Copy)]
        pub struct CallSettings {
            $($(#[$doc])* pub(crate) $name: $type,)*
            $($(#[$optional_doc])* pub(crate) $optional: Option<$optional_type>,)*
            $($(#[$fixed_doc])* pub(crate) $fixed: $fixed_type,)*
        }

        impl Default for CallSettings {
            fn default() -> Self {
                Self { $($name: $default,)* $($optional: None,)* $($fixed: $fixed_default,)* }
            }
        }

        impl CallSettings {
            #[inline]
            fn overridden_by(self, options: &Options) -> Self {
                Self {
                    $($name: options.$name.unwrap_or(self.$name),)*
                    $($optional: options.$optional.or(self.$optional),)*
                    ..self
                }
            }

            pub(crate) fn check(&self) -> Result<(), ConfigError> {
                $($($check(stringify!($name), self.$name)?;)?)*
                Ok(())
            }
        }
    };
}

settings! {
    // name: type = default, check;
    overridable {
        /// How long a result replays.
        ttl: Duration = Duration::from_secs(DAY), check_duration;
        /// How long a dead owner blocks its key.
        lease: Duration = Duration::from_secs(30), check_duration;
        /// How long a key without a result is kept after its last attempt.
        keep_unfinished: Duration = Duration::from_secs(30 * DAY), check_duration;
        /// How long after its first attempt a key may be resumed.
        resume_within: Duration = Duration::from_secs(DAY), check_duration;
        /// How long work goes on without its caller.
        detached_limit: Duration = Duration::from_secs(600), check_duration;
        /// How many attempts a key may have before it is parked.
        max_attempts: u32 = u32::MAX, check_attempts;
        /// How long a duplicate waits for the first result. Zero is off.
        wait: Duration = Duration::ZERO, check_duration_or_off;
        /// What becomes of a key whose work was interrupted.
        on_interrupt: OnInterrupt = OnInterrupt::Retry;
        /// How a retry is compared with the first call.
        compare: Compare = Compare::Bytes;
    }
    optional {
        /// The level of the work's transaction, if it is not the database's own.
        isolation: Isolation;
    }
    item_only {
        /// How many of its attempts without a caller one instance runs at a time.
        concurrency: usize;
    }
    builder_only {
        /// The default `ttl` of a handler with `key_from`. Senders of webhooks redeliver for 3 to 7 days.
        key_from_ttl: Duration = Duration::from_secs(7 * DAY);
        /// Whether work runs unguarded while the store is down.
        fail_open: bool = false;
    }
    flags {
        /// Whether the work runs in a transaction.
        transaction;
        /// Whether a handler's key is in its arguments.
        key_from;
        /// Whether it is a function with `background`.
        saves_jobs;
    }
}

impl CallSettings {
    /// The settings of an item that has these `options`.
    #[inline]
    pub(crate) fn with(&self, options: &Options) -> Self {
        let ttl = if options.key_from { self.key_from_ttl } else { self.ttl };
        let fail_open = self.fail_open && !options.transaction;
        Self { ttl, fail_open, ..*self }.overridden_by(options)
    }
}

fn check_attempts(setting: &'static str, attempts: u32) -> Result<(), ConfigError> {
    if attempts > 0 { Ok(()) } else { Err(ConfigError::new(setting, "must be at least 1")) }
}

fn check_duration_or_off(setting: &'static str, duration: Duration) -> Result<(), ConfigError> {
    if duration.is_zero() { Ok(()) } else { check_duration(setting, duration) }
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
    pub const fn concurrency(attempts: usize) -> usize {
        assert!(attempts > 0, "this must be at least 1; to leave a name to other instances, use `only`");
        attempts
    }

    #[track_caller]
    pub const fn size(bytes: usize) -> usize {
        assert!(bytes > 0, "this size must be at least one byte");
        bytes
    }
}
