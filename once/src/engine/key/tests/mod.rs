mod recovering;

use std::time::Duration;

use bytes::Bytes;

use super::claim::suspended;
use super::*;
use crate::engine::settings::{CallSettings, OnInterrupt};
use crate::error::Error;
use crate::format::Fingerprint;
use crate::format::RecordId;
use crate::format::status::{MAX_TIMEOUTS, NameTag, ParkReason, Status};
use crate::store::Write;
use crate::store::{Change, Found, Owner, Row, State};

const SECOND: Duration = Duration::from_secs(1);

/// A lease of 10 s, a TTL of 100 s, parking after 50 s, and 1,000 s of keeping.
fn settings(on_interrupt: OnInterrupt) -> CallSettings {
    let [lease, ttl, resume_within, keep_unfinished] = [10, 100, 50, 1000].map(Duration::from_secs);
    CallSettings { lease, ttl, resume_within, keep_unfinished, on_interrupt, ..CallSettings::default() }
}

fn claim(on_interrupt: OnInterrupt) -> Claim {
    Claim::first(Fingerprint::from_bytes([1; 32]), Owner::random(), &settings(on_interrupt))
}

fn operator(key: &StoredKey) -> Claim {
    Claim::of_operator(key, Owner::random(), &settings(OnInterrupt::Retry))
}

fn applies(change: Change, key: &StoredKey) -> bool {
    Write::new(RecordId::from_bytes([0; 32]), change).applies_to(Some(&key.found), &[])
}

/// The key that a store has after `change`.
fn after(change: Change, before: Option<&StoredKey>) -> StoredKey {
    assert!(before.is_none_or(|key| applies(change.clone(), key)));
    let (row, record) = match change {
        Change::Insert { row, .. } => (row, None),
        Change::Replace { row, record, .. } => (row, record),
        Change::Renew { due_in, expires_in, .. } => {
            (Row { due_in, expires_in, ..before.unwrap().found.row.clone() }, None)
        }
        _ => unreachable!(),
    };
    let status = Status::decode(&row.status, row.owner.as_bytes()).unwrap().unwrap_or_else(|| before.unwrap().status);
    let (age, has_journal) = before.map_or((Duration::ZERO, false), |key| (key.found.age, key.has_journal));
    StoredKey {
        found: Found { row, elapsed: Duration::ZERO, age, record },
        status,
        has_journal,
        saved_steps: Some(before.and_then(|key| key.saved_steps).unwrap_or(0)),
    }
}

impl StoredKey {
    fn of(claim: &Claim) -> Self {
        after(claim.insert(Bytes::new()), None)
    }

    fn then(&self, change: Change) -> Self {
        after(change, Some(self))
    }

    fn later(&self, seconds: u32) -> Self {
        let (elapsed, age) = (self.found.elapsed + SECOND * seconds, self.found.age + SECOND * seconds);
        Self { found: Found { elapsed, age, ..self.found.clone() }, ..self.clone() }
    }

    fn name(&self) -> String {
        self.state().map_or("Absent".into(), |state| format!("{state:?}"))
    }

    fn seconds_left(&self) -> Option<u64> {
        self.entry().unwrap().expires_in.map(|left| left.as_secs())
    }
}

#[test]
fn time_moves_a_key_on_by_what_it_holds() {
    let (plain, held) = (claim(OnInterrupt::Retry), claim(OnInterrupt::Hold));
    let journaled = StoredKey { has_journal: true, ..StoredKey::of(&plain) };
    let (dead, parked) = ("Interrupted", "Parked");
    for (key, seconds_left, names) in [
        (StoredKey::of(&plain), 110, ["Running", dead, dead, dead, dead, "Absent"]),
        (journaled.clone(), 1010, ["Running", dead, dead, parked, parked, parked]),
        (StoredKey::of(&held), 1010, ["Running", dead, dead, parked, parked, parked]),
        (
            StoredKey::of(&held).then(held.end(&held.after(Cause::Panic, false))),
            1000,
            [dead, dead, dead, parked, parked, parked],
        ),
        (
            StoredKey::of(&plain).then(plain.end(&plain.after(Cause::Failure, true))),
            1000,
            ["Suspended", "Suspended", "Suspended", parked, parked, parked],
        ),
    ] {
        assert_eq!([9, 10, 49, 50, 109, 110].map(|seconds| key.later(seconds).name()), names);
        assert_eq!(key.seconds_left(), Some(seconds_left));
    }
    let renewed = journaled.later(60).then(plain.renew());
    assert_eq!(
        (renewed.later(9).name(), renewed.later(10).name(), renewed.seconds_left()),
        ("Running".into(), parked.into(), Some(1010))
    );
    let completed = journaled.then(plain.end(&FinalWrite::Complete("abc".into())));
    assert_eq!(
        (completed.later(99).name(), completed.later(99).seconds_left()),
        ("Completed(3 bytes)".into(), Some(1))
    );
    assert!(!completed.is_abandoned() && !completed.is_resolved() && completed.found.row.status.is_empty());
    assert_eq!(StoredKey::of(&Claim { lease: Duration::MAX, ..plain }).seconds_left(), None);
}

#[test]
fn a_claim_is_judged_by_the_keys_state() {
    let first = claim(OnInterrupt::Retry);
    let running = StoredKey::of(&first);
    let suspended = running.then(first.end(&first.after(Cause::Failure, true)));
    let (busy, unknown, take_over, replay) =
        ("Err(InProgress)", "Err(OutcomeUnknown)", "Ok(TakeOver)", r#"Ok(Replay(b"abc"))"#);
    for (key, verdicts) in [
        (running.clone(), [busy, busy, busy, "Err(Mismatch)"]),
        (running.later(10), [take_over, unknown, busy, "Err(Mismatch)"]),
        (running.later(110), ["Ok(Free)", "Ok(Free)", busy, "Ok(Free)"]),
        (suspended.clone(), [take_over, take_over, busy, "Err(Mismatch)"]),
        (suspended.later(50), [unknown, unknown, busy, "Err(Mismatch)"]),
        (running.then(first.end(&FinalWrite::Complete("abc".into()))), [replay, replay, replay, "Err(Mismatch)"]),
    ] {
        let (retry, hold) = (claim(OnInterrupt::Retry), claim(OnInterrupt::Hold));
        let claims = [(retry, true, false), (hold, true, false), (retry, true, true), (retry, false, false)];
        assert_eq!(
            claims.map(|(claim, is_same_call, runs_here)| format!("{:?}", claim.judge(&key, is_same_call, runs_here))),
            verdicts,
            "{}",
            key.name()
        );
    }
    assert!(applies(running.later(110).free(), &running.later(110)) && !applies(running.later(110).free(), &running));
}

#[test]
fn a_takeover_counts_its_attempt_keeps_the_first_start_and_can_be_undone() {
    let first = claim(OnInterrupt::Retry);
    let (dead, suspended) = (
        StoredKey::of(&first).later(20),
        StoredKey::of(&first).then(first.end(&first.after(Cause::Failure, true))).later(20),
    );
    let slower = CallSettings { ttl: SECOND * 200, resume_within: SECOND * 70, ..settings(OnInterrupt::Retry) };
    for (key, outlasts_a_late_renewal) in [(dead, false), (suspended, true)] {
        let (heir, change, undo) = Claim::first(first.fingerprint, Owner::random(), &slower).take_over(&key);
        assert_eq!(applies(change.clone(), &key.then(first.renew())), outlasts_a_late_renewal);
        let taken = key.then(change);
        assert_eq!(taken.state(), Some(State::Running(heir.owner)));
        let Status { attempts, ttl, resume_within, parks_at, .. } = taken.status;
        assert_eq!((attempts, [ttl, resume_within, parks_at].map(|time| time.as_secs())), (2, [200, 70, 50]));
        assert_eq!(heir.after(Cause::Failure, false) == FinalWrite::Release, key.name() == "Interrupted");
        let undone = taken.then(heir.end(&undo));
        assert_eq!((undone.name(), undone.status.attempts), (key.name(), 1));
        assert!(!applies(heir.take_over(&undone).1, &key) && undone.then(heir.renew()).is_abandoned());
    }
}

#[test]
fn an_operator_resolves_a_key_or_starts_its_period_again() {
    let held = claim(OnInterrupt::Hold);
    let parked = StoredKey::of(&held).then(held.end(&held.after(Cause::Panic, false))).later(60);
    let (one, other) = (operator(&parked), operator(&parked));
    let taken = parked.then(one.acquire(&parked));
    assert_eq!((taken.name(), taken.status.attempts), ("Running".into(), 1));
    for retried in [parked.then(other.allow_retry(&parked)), taken.then(other.allow_retry_of_held(&taken))] {
        assert_eq!([49, 50].map(|seconds| retried.later(seconds).name()), ["Suspended", "Parked"]);
    }
    assert!(!applies(other.allow_retry(&taken), &taken));
    let late_parking = taken.later(10).park().unwrap();
    assert!(!applies(late_parking, &taken.then(other.allow_retry_of_held(&taken))));

    let resolved = parked.then(one.resolve(&parked, "ab".into(), SECOND));
    assert!(resolved.is_resolved() && resolved.seconds_left() == Some(940));
    let replaced = resolved.then(operator(&resolved).resolve(&resolved, "abc".into(), SECOND * 2000));
    assert_eq!((replaced.name(), replaced.seconds_left()), ("Completed(3 bytes)".into(), Some(2000)));
    assert!(!StoredKey { status: resolved.status, ..parked.clone() }.is_resolved());

    let long_kept = StoredKey::of(&Claim { keep: SECOND * 5000, ..held }).later(10);
    assert_eq!(long_kept.then(operator(&long_kept).allow_retry(&long_kept)).seconds_left(), Some(5000));
}

#[test]
fn entries_are_equal_whatever_time_they_have_left() {
    let (first, key) = (claim(OnInterrupt::Retry), |claim| StoredKey::of(&claim));
    assert_eq!(key(first).entry(), key(first).later(1).entry());
    assert_ne!(key(first).entry(), key(first).later(10).entry());
    assert_ne!(key(first).entry(), key(Claim { fingerprint: Fingerprint::from_bytes([2; 32]), ..first }).entry());
}
