//! A store's failures.

use std::fmt;

use crate::error::BoxError;

pub(crate) type StoreResult<T> = Result<T, StoreError>;

/// A store call failed. The driver's error is its [`source`](std::error::Error::source).
#[derive(Debug)]
pub struct StoreError {
    kind: Kind,
    cause: BoxError,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Unavailable,
    NotApplied,
    ShuttingDown,
    Corrupt,
    TooLarge,
    Unsupported,
}

impl StoreError {
    /// The store is down, slow or full. The call may or may not have been applied.
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self { kind: Kind::Unavailable, cause: cause.into() }
    }

    /// The store turned the call down and is sure that it changed nothing, as when it is read-only.
    /// The engine then has no claim to release.
    pub fn not_applied(cause: impl Into<BoxError>) -> Self {
        Self { kind: Kind::NotApplied, cause: cause.into() }
    }

    /// The key has an entry that cannot be read. The work does not run, even under `fail_open`.
    pub fn corrupt(cause: impl Into<BoxError>) -> Self {
        Self { kind: Kind::Corrupt, cause: cause.into() }
    }

    /// The store can never hold this record. The engine stores "not replayable" in its place.
    pub fn too_large(cause: impl Into<BoxError>) -> Self {
        Self { kind: Kind::TooLarge, cause: cause.into() }
    }

    /// The store is set up wrongly, and changed nothing. `fix` reaches the caller as a configuration error.
    #[cfg_attr(not(any(feature = "redis", feature = "postgres")), allow(dead_code))]
    pub(crate) fn unsupported(fix: impl Into<BoxError>) -> Self {
        Self { kind: Kind::Unsupported, cause: fix.into() }
    }

    /// The call is to be retried on another instance.
    pub(crate) fn shutting_down() -> Self {
        Self { kind: Kind::ShuttingDown, cause: "this instance is shutting down".into() }
    }

    #[cfg(feature = "axum")]
    pub(crate) fn is_shutting_down(&self) -> bool {
        self.kind == Kind::ShuttingDown
    }

    /// One failure, for each of the calls that it ended.
    pub(crate) fn shared(error: std::sync::Arc<Self>) -> Self {
        let cause = if error.is_unsupported() { error.cause.to_string().into() } else { error.clone().into() };
        Self { kind: error.kind, cause }
    }

    pub(crate) fn is_timeout(&self) -> bool {
        self.cause.is::<tokio::time::error::Elapsed>()
    }

    pub(crate) fn may_have_applied(&self) -> bool {
        self.kind == Kind::Unavailable
    }

    pub(crate) fn is_unsupported(&self) -> bool {
        self.kind == Kind::Unsupported
    }

    /// Whether this came from [`corrupt`](Self::corrupt).
    pub(crate) fn is_corrupt(&self) -> bool {
        self.kind == Kind::Corrupt
    }

    /// Whether this came from [`too_large`](Self::too_large).
    pub(crate) fn is_too_large(&self) -> bool {
        self.kind == Kind::TooLarge
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            Kind::Unavailable | Kind::NotApplied | Kind::ShuttingDown => "the store call failed",
            Kind::Corrupt => "the store holds an unreadable entry",
            Kind::TooLarge => "the record is too large for the store",
            Kind::Unsupported => return self.cause.fmt(f),
        })
    }
}

impl std::error::Error for StoreError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.cause)
    }
}
