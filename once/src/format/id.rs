//! Record ids.

use std::str::FromStr;

use super::digest::FramedHash;
use crate::digests::RecordId;
use crate::error::Error;
use crate::format::Fingerprint;

/// A set of keys that is kept apart from every other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Namespace<'a> {
    /// Shared by all handlers that carry `#[idempotent]`.
    Handlers,
    /// Shared by all routes that only `IdempotencyLayer` guards.
    Layer,
    /// One function, handler with `key_from`, or [`Operation`](crate::Operation): its `name`, or else `module::path::function`.
    Function(&'a str),
}

impl RecordId {
    /// The id of `key`, given without the quotes that a client may have sent.
    pub fn new(namespace: Namespace<'_>, scope: Option<&str>, key: &str) -> Self {
        Self::of_bytes(namespace, scope, key.as_bytes())
    }

    pub(crate) fn of_bytes(namespace: Namespace<'_>, scope: Option<&str>, key: &[u8]) -> Self {
        let mut hash = FramedHash::default();
        match namespace {
            Namespace::Handlers => hash.tag(b'H'),
            Namespace::Layer => hash.tag(b'L'),
            Namespace::Function(name) => hash.tag(b'F').field(name),
        };
        Self(hash.field(scope.unwrap_or_default()).field(key).finish())
    }

    /// The id under which this key's latest failure is stored.
    pub(crate) fn of_failure(&self) -> Self {
        Self(FramedHash::default().tag(b'X').fixed(self.0).finish())
    }

    /// What [`derived_key`](crate::derived_key) returns while this record's work runs.
    ///
    /// After an interruption, use it to ask the other service whether the call arrived.
    pub fn derived_key(&self, label: &str) -> String {
        as_uuid(FramedHash::default().tag(b'D').fixed(self.0).field(label).finish())
    }

    /// What [`Step::key`](crate::Step::key) is for the step `name` of this record, whose
    /// [`Entry`](crate::store::Entry) has `fingerprint`.
    ///
    /// After an interruption, use it to ask the other service whether the call arrived.
    pub fn step_key(&self, fingerprint: &Fingerprint, name: &str) -> String {
        as_uuid(FramedHash::default().tag(b'S').fixed(self.0).fixed(*fingerprint.as_bytes()).field(name).finish())
    }
}

fn as_uuid(digest: [u8; 32]) -> String {
    uuid::Builder::from_random_bytes(std::array::from_fn(|at| digest[at])).into_uuid().to_string()
}

/// The text was not 64 hex digits.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a record id is 64 hex digits")]
#[non_exhaustive]
pub struct ParseRecordIdError;

impl FromStr for RecordId {
    type Err = ParseRecordIdError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| ParseRecordIdError)
    }
}

pub(crate) fn check_key_length(key: &[u8], max_len: usize) -> Result<(), Error> {
    match key.len() {
        0 => Err(Error::InvalidKey("is empty")),
        len if len > max_len => Err(Error::InvalidKey("is too long")),
        _ => Ok(()),
    }
}
