//! A key as a Redis string: a tag of two bytes, the fingerprint, the owner, and then by tag:
//!
//! | Tag | Key | From byte 50 |
//! |---|---|---|
//! | `3, "U"` | Unfinished | Its start (8), whether it has a journal (1), its slack (8), the status, the input |
//! | `3, "C"` | Completed | The status, the record |
//! | `1, "C"` | Completed, with no status | The record |
//!
//! A status has its length (1) before it. The slack is the milliseconds from due time to expiry, so the key's own
//! TTL says whether it is due, on the server's clock. The Lua in `scripts.rs` repeats these offsets.

use std::time::Duration;

use bytes::{Buf, Bytes};

use crate::error::{StoreError, StoreResult};
use crate::format::Fingerprint;
use crate::store::{Found, Owner, Row, millis};

const UNFINISHED: [u8; 2] = [3, b'U'];
const COMPLETED: [u8; 2] = [3, b'C'];
const COMPLETED_WITHOUT_STATUS: [u8; 2] = [1, b'C'];
/// The most bytes before an input or a record.
pub(super) const MAX_HEAD: usize = 68 + 255;

/// What `PTTL` gives for a key that someone has made permanent.
pub(super) const NO_TTL: i64 = -1;

/// When a key was inserted, in microseconds since 1970 on the server's clock. It tells a key's uses apart.
///
/// A plain `SET` cannot read that clock. It writes the key's lease instead, in milliseconds and negated, from which the
/// TTL gives the start. Such a key is not in the index, and the write that puts it there also writes its start.
pub(super) type StartTime = i64;
/// Completed keys have none, nor those that earlier versions wrote.
pub(super) const NO_START: StartTime = 0;

pub(super) fn is_indexed(start: StartTime) -> bool {
    start >= NO_START
}

/// A script that writes it fills in its own `start`.
pub(super) fn unfinished(row: &Row, start: StartTime, input: &[u8]) -> Vec<u8> {
    let fingerprint = row.fingerprint.as_bytes();
    let owner = row.owner.as_bytes();
    let slack = slack(row.due_in, row.expires_in);
    let has_journal = [0];
    let length = [row.status.len() as u8];
    [&UNFINISHED[..], fingerprint, owner, &start.to_be_bytes(), &has_journal, &slack, &length, &row.status, input]
        .concat()
}

pub(super) fn completed(row: &Row, record: &[u8]) -> Vec<u8> {
    let fingerprint = row.fingerprint.as_bytes();
    let owner = row.owner.as_bytes();
    match row.status.len() {
        0 => [&COMPLETED_WITHOUT_STATUS[..], fingerprint, owner, record].concat(),
        length => [&COMPLETED[..], fingerprint, owner, &[length as u8], &row.status, record].concat(),
    }
}

/// A key's TTL. `SET` refuses zero.
pub(super) fn ttl(expires_in: Duration) -> i64 {
    millis(expires_in).max(1)
}

pub(super) fn slack(due_in: Duration, expires_in: Duration) -> [u8; 8] {
    (ttl(expires_in) - millis(due_in)).to_be_bytes()
}

/// A value, decoded.
pub(super) struct StoredKey {
    pub(super) found: Found,
    pub(super) input: Bytes,
    pub(super) start: StartTime,
    pub(super) has_journal: bool,
    /// In milliseconds. It is negative for a key that is overdue.
    pub(super) due_in: i64,
}

impl StoredKey {
    /// `now` is the server's time when it read the TTL, in microseconds since 1970.
    pub(super) fn decode(value: Vec<u8>, ttl: i64, now: i64) -> StoreResult<Self> {
        Self::parse(value.into(), ttl, now)
            .ok_or_else(|| StoreError::corrupt("the value is damaged, or in a later format"))
    }

    fn parse(mut rest: Bytes, ttl: i64, now: i64) -> Option<Self> {
        let tag = take(&mut rest)?;
        let fingerprint = Fingerprint::from_bytes(take(&mut rest)?);
        let owner = Owner::from_bytes(take(&mut rest)?);
        let (start, has_journal, slack) = match tag {
            UNFINISHED => (rest.try_get_i64().ok()?, rest.try_get_u8().ok()? == 1, rest.try_get_i64().ok()?),
            COMPLETED | COMPLETED_WITHOUT_STATUS => (NO_START, false, ttl),
            _ => return None,
        };
        let length = if tag == COMPLETED_WITHOUT_STATUS { 0 } else { rest.try_get_u8().ok()?.into() };
        let status = (length <= rest.len()).then(|| rest.split_to(length))?;
        let (input, record) = if tag == UNFINISHED { (rest, None) } else { (Bytes::new(), Some(rest)) };
        let due_in = ttl.saturating_sub(slack);
        // The times count from now, or from the due time if that has passed.
        let from_millis = |millis: i64| Duration::from_millis(millis.max(0) as u64);
        let elapsed = from_millis(due_in.saturating_neg());
        let expires_in = if ttl == NO_TTL { Duration::MAX } else { from_millis(ttl) + elapsed };
        let row = Row { fingerprint, owner, status, due_in: from_millis(due_in), expires_in };
        let age = match start {
            NO_START => Duration::ZERO,
            _ if is_indexed(start) => Duration::from_micros(now.saturating_sub(start).max(0) as u64),
            _ if ttl == NO_TTL => Duration::ZERO,
            negated_lease => from_millis(negated_lease.saturating_neg().saturating_sub(due_in)),
        };
        Some(Self { found: Found { row, elapsed, age, record }, input, start, has_journal, due_in })
    }

    pub(super) fn is_unfinished(&self) -> bool {
        self.found.record.is_none()
    }
}

fn take<const N: usize>(bytes: &mut Bytes) -> Option<[u8; N]> {
    let taken = *bytes.first_chunk()?;
    bytes.advance(N);
    Some(taken)
}
