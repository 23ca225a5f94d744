//! What a call asks the engine for.

use std::sync::Arc;

use bytes::Bytes;

use super::run::Origin;
use super::settings::CallSettings;
use crate::format::journal::Header;
use crate::format::{AfterMismatch, Fingerprint, Fingerprints, RecordId};

#[derive(Debug)]
pub(crate) struct ClaimRequest {
    pub(crate) id: RecordId,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) settings: CallSettings,
    pub(crate) origin: Origin,
    /// False if no error of the work is ever final.
    pub(crate) may_store_error: bool,
    pub(crate) recovery: Option<Box<RecoveryRequest>>,
    pub(super) name: WorkName,
    /// The id and the fingerprints that this same call had under earlier rules.
    pub(super) older_id: Option<Box<RecordId>>,
    pub(super) after_mismatch: AfterMismatch,
}

impl ClaimRequest {
    #[inline]
    pub(crate) fn new(
        id: RecordId,
        older_id: Option<RecordId>,
        fingerprints: Fingerprints,
        settings: CallSettings,
        name: WorkName,
    ) -> Self {
        Self {
            id,
            fingerprint: fingerprints.current,
            settings,
            origin: Origin::CALLER,
            may_store_error: true,
            recovery: None,
            name,
            older_id: older_id.map(Box::new),
            after_mismatch: fingerprints.after_mismatch,
        }
    }

    pub(super) fn is_background(&self) -> bool {
        self.recovery.as_ref().is_some_and(|recovery| recovery.start != Start::Foreground)
    }

    /// Those of this call, under today's rules and earlier ones.
    #[cfg(feature = "recovery")]
    pub(crate) fn accepted_fingerprints(&self) -> Vec<Fingerprint> {
        std::iter::once(self.fingerprint).chain(self.after_mismatch.details().older).collect()
    }

    pub(super) fn would_drop_part_of(&self, saved_input: &Bytes) -> bool {
        self.recovery.as_ref().is_some_and(|recovery| (recovery.would_drop)(saved_input, &recovery.arguments))
    }
}

/// What a call with `recover` adds to its claim.
pub(crate) struct RecoveryRequest {
    pub(crate) header: Header,
    pub(crate) arguments: Bytes,
    pub(crate) start: Start,
    pub(crate) would_drop: WouldDrop,
}

/// Leaves out the arguments, which are users' data.
impl std::fmt::Debug for RecoveryRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RecoveryRequest")
            .field("header", &self.header)
            .field("start", &self.start)
            .finish_non_exhaustive()
    }
}

/// Given a key's saved arguments and the call's own, whether the call would run without a part of the saved ones.
type WouldDrop = Box<dyn Fn(&Bytes, &Bytes) -> bool + Send + Sync>;

/// When the first attempt at work with `recover` begins.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "recovery"), allow(dead_code))]
pub(crate) enum Start {
    /// Now, and its caller waits for the result.
    Foreground,
    /// Now, and its caller is only told that it was accepted.
    Background,
    /// When any instance's recovery has a free slot.
    Queued,
}

/// What a journal calls the work. It becomes text only if a journal is written.
#[derive(Debug, Clone)]
pub(crate) enum WorkName {
    Function(&'static str),
    Operation(Arc<str>),
    /// Never the path itself, which may hold a user's data.
    #[cfg(feature = "axum")]
    Route(axum::http::Method, Option<axum::extract::MatchedPath>),
}

impl WorkName {
    pub(super) fn first_header(&self) -> Header {
        match self {
            Self::Function(name) => Header::first(false, (*name).to_owned()),
            Self::Operation(name) => Header::first(false, (**name).to_owned()),
            #[cfg(feature = "axum")]
            Self::Route(method, pattern) => {
                Header::first(true, format!("{method} {}", pattern.as_ref().map_or("*", |pattern| pattern.as_str())))
            }
        }
    }
}
