//! What a failed statement means, whichever library reported it.

use crate::error::BoxError;
use crate::store::StoreError;

pub(super) type SqlResult<T> = Result<T, SqlError>;

/// A library's error, and what the store should do about it.
#[derive(Debug)]
pub struct SqlError {
    pub(super) kind: ErrorKind,
    pub(super) source: BoxError,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ErrorKind {
    /// A serialization failure or a deadlock.
    Conflict,
    /// A lock timeout: another transaction holds the lock.
    Locked,
    /// A statement timeout, or an operator, stopped the statement.
    Cancelled,
    Duplicate,
    /// The server is closing the connection, as when it shuts down.
    Unusable,
    /// The server is not the primary, as during a fail-over.
    ReadOnly,
    /// The connection's role may not use the table, or a table, an index, a function or a schema is missing.
    Denied,
    /// Any other error that the server sent.
    Refused,
    Disconnected,
    /// A column is not of the type that the store wrote.
    Undecodable,
    Other,
}

impl ErrorKind {
    pub(super) fn of_sql_state(state: &str) -> Self {
        match state {
            "40001" | "40P01" => Self::Conflict,
            "55P03" => Self::Locked,
            "57014" => Self::Cancelled,
            "23505" => Self::Duplicate,
            "25006" => Self::ReadOnly,
            _ if state.starts_with("42") || state == "3F000" => Self::Denied,
            // A pooler sends class 08 when it closes the connection, whether or not the statement has run.
            _ if state.starts_with("08") => Self::Disconnected,
            _ if state.starts_with("57P") => Self::Unusable,
            _ => Self::Refused,
        }
    }
}

impl SqlError {
    pub(super) fn new(kind: ErrorKind, source: impl Into<BoxError>) -> Self {
        Self { kind, source: source.into() }
    }

    pub(super) fn other(source: impl Into<BoxError>) -> Self {
        Self::new(ErrorKind::Other, source)
    }

    pub(super) fn is_conflict(&self) -> bool {
        self.kind == ErrorKind::Conflict
    }

    pub(super) fn is_locked(&self) -> bool {
        self.kind == ErrorKind::Locked
    }

    /// Whether the server refused this statement because it takes no writes. If so, it changed nothing.
    pub(super) fn is_read_only(&self) -> bool {
        self.kind == ErrorKind::ReadOnly
    }

    /// Whether a new connection may fare better, with a new primary or new credentials.
    pub(super) fn may_be_stale(&self) -> bool {
        self.is_read_only() || self.kind == ErrorKind::Denied
    }

    pub(super) fn is_from_server(&self) -> bool {
        !matches!(self.kind, ErrorKind::Disconnected | ErrorKind::Undecodable | ErrorKind::Other)
    }

    pub(super) fn breaks_the_connection(&self) -> bool {
        matches!(self.kind, ErrorKind::Unusable | ErrorKind::ReadOnly | ErrorKind::Disconnected)
    }
}

pub(super) fn failure(SqlError { kind, source }: SqlError) -> StoreError {
    if kind == ErrorKind::Undecodable { StoreError::corrupt(source) } else { StoreError::new(source) }
}
