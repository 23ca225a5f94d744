//! The status of a key that version 1 or 2 stored. They had none, and marked the owner's token instead.

use std::time::Duration;

use super::journal::Header;
use super::status::{Phase, Retries, Status};

/// `age` is what the store says of the key, and `header` is its journal's.
pub(crate) fn status(owner: &[u8; 16], age: Duration, header: Option<&Header>, resume_within: Duration) -> Status {
    let phase = match &owner[..7] {
        b"suspend" => Phase::Suspended,
        b"resolve" => Phase::Resolved,
        _ => Phase::Running,
    };
    let since_first_start = header.and_then(|header| header.first_started()?.elapsed().ok()).unwrap_or_default();
    Status {
        phase,
        has_input: false,
        was_suspended: phase == Phase::Suspended,
        is_declined: false,
        timeouts: 0,
        attempts: header.map_or(1, |header| header.attempt),
        // The store's own expiry ends such a key.
        ttl: Duration::MAX,
        resume_within,
        parks_at: age.saturating_add(resume_within.saturating_sub(since_first_start)),
        retries: Retries::default(),
    }
}
