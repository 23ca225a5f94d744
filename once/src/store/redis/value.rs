//! An entry as a Redis string: `version, state, fingerprint, owner`, then a tail.
//!
//! A completed entry's tail is its record. A running entry's is its TTL in decimal milliseconds:
//! the key expires after lease plus TTL, so the lease has lapsed once no more than that is left.

use std::time::Duration;

use bytes::Bytes;

use crate::Fingerprint;
use crate::store::{Claim, Entry, Owner, State, StoreError, millis};

const VERSION: u8 = 1;
const RUNNING: u8 = b'R';
const COMPLETED: u8 = b'C';
/// The length before the tail. The Lua in `scripts.rs` repeats this number and the offsets within it.
pub(super) const HEAD: usize = 50;

pub(super) fn running(claim: &Claim) -> Vec<u8> {
    encode(RUNNING, claim, millis(claim.ttl).to_string().as_bytes())
}

/// How this owner's running entry starts.
pub(super) fn running_head(claim: &Claim) -> Vec<u8> {
    encode(RUNNING, claim, &[])
}

pub(super) fn completed(claim: &Claim, record: &[u8]) -> Vec<u8> {
    encode(COMPLETED, claim, record)
}

fn encode(state: u8, claim: &Claim, tail: &[u8]) -> Vec<u8> {
    [&[VERSION, state][..], claim.fingerprint.as_bytes(), claim.owner.as_bytes(), tail].concat()
}

/// Reads a value whose key expires in `millis_left`.
pub(super) fn decode(value: Vec<u8>, millis_left: i64) -> Result<Entry, StoreError> {
    parse(value.into(), millis_left).ok_or_else(|| StoreError::corrupt("the value is damaged, or in a later format"))
}

fn parse(value: Bytes, millis_left: i64) -> Option<Entry> {
    let (kind, rest) = value.split_first_chunk()?;
    let (fingerprint, rest) = rest.split_first_chunk()?;
    let (owner, tail) = rest.split_first_chunk()?;
    let state = match *kind {
        [VERSION, COMPLETED] => State::Completed(value.slice(HEAD..)),
        [VERSION, RUNNING] => {
            let ttl: i64 = str::from_utf8(tail).ok()?.parse().ok()?;
            State::unfinished(Owner::from_bytes(*owner), millis_left > ttl)
        }
        _ => return None,
    };
    let entry = Entry::new(Fingerprint::from_bytes(*fingerprint), state).written_by(Owner::from_bytes(*owner));
    Some(Entry { expires_in: millis_left.try_into().ok().map(Duration::from_millis), ..entry })
}
