//! The keys of work with `recover` or `background`, and the limits that park them.

use super::*;

/// A claim for work with `recover`.
fn recoverable(max_attempts: u32, is_background: bool, jitter: u8) -> Claim {
    let [resume_within, keep_unfinished] = [3000, 9000].map(Duration::from_secs);
    let settings = CallSettings { max_attempts, resume_within, keep_unfinished, ..settings(OnInterrupt::Retry) };
    let claim = Claim::first(Fingerprint::from_bytes([1; 32]), Owner::random(), &settings);
    claim.with_recovery(NameTag::of("work"), is_background, jitter)
}

impl StoredKey {
    /// The key while its next attempt runs, and that attempt's claim.
    fn taken(&self, like: &Claim) -> (Self, Claim) {
        let (claim, change, _) = Claim { owner: Owner::random(), ..*like }.take_over(self);
        (self.then(change), claim)
    }

    fn ended(&self, claim: &Claim, cause: Cause) -> Self {
        self.then(claim.end(&claim.after(cause, true)))
    }
}

#[test]
fn only_a_first_failure_before_any_step_frees_a_key_that_recovers() {
    use Cause::*;
    let first = recoverable(u32::MAX, false, 0);
    let (dead, plain) = (StoredKey::of(&first).later(10), claim(OnInterrupt::Retry));
    let ends = |claim: Claim| {
        [Failure, Cancellation, Panic, UnsettledStep, Shutdown].map(|cause| match claim.after(cause, false) {
            FinalWrite::Leave(status, due_in) => format!("{:?} {}", status.phase, due_in.as_secs()),
            _ => "Absent".into(),
        })
    };
    assert_eq!(ends(first), ["Absent", "Suspended 1", "Interrupted 1", "Suspended 0", "Suspended 0"]);
    assert_eq!(
        ends(dead.taken(&first).1),
        ["Suspended 2", "Suspended 2", "Interrupted 2", "Suspended 0", "Suspended 0"]
    );
    assert_eq!(ends(recoverable(u32::MAX, true, 0))[0], "Suspended 1");
    assert_eq!(ends(plain)[..4], ["Absent"; 4]);
    assert_eq!(ends(StoredKey::of(&plain).later(10).taken(&plain).1)[..4], ["Absent"; 4]);
    assert_eq!(plain.after(Failure, true), FinalWrite::Leave(suspended(plain.status), Duration::ZERO));

    let unsettled = StoredKey::of(&first).ended(&first, UnsettledStep);
    assert_eq!((unsettled.park_reason(), unsettled.recovered_in()), (Some(ParkReason::UnsettledStep), None));
    let due_in = [StoredKey::of(&first).later(4), dead.later(5), StoredKey::of(&plain)].map(|key| key.recovered_in());
    assert_eq!(due_in, [Some(SECOND * 6), Some(Duration::ZERO), None]);
}

#[test]
fn delays_double_up_to_a_last_attempt_that_has_time_to_undo() {
    let first = recoverable(u32::MAX, false, 0);
    let (mut key, mut claim, mut delays) = (StoredKey::of(&first), first, Vec::new());
    while let Some(delay) = key.ended(&claim, Cause::Failure).recovered_in().filter(|_| delays.len() < 20) {
        assert!(!claim.is_last());
        delays.push(delay.as_secs());
        (key, claim) = key.ended(&claim, Cause::Failure).later(delay.as_secs() as u32).taken(&first);
    }
    assert_eq!(delays, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 300, 300, 300, 300, 89]);
    assert!(claim.is_last() && key.park_reason() == Some(ParkReason::ResumeWithin));
    assert_eq!(recoverable(9, false, 128).retry_delay(), Duration::from_millis(875));
    assert_eq!(super::tests::claim(OnInterrupt::Retry).until_last_attempt, SECOND * 25);
}

#[test]
fn max_attempts_counts_neither_a_shutdown_nor_what_came_before_an_operators_retry() {
    let (only, first) = (recoverable(1, false, 0), recoverable(2, false, 0));
    assert!(only.is_last() && !first.is_last());
    let (key, second) = StoredKey::of(&first).ended(&first, Cause::Failure).taken(&first);
    let (key, third) = key.ended(&second, Cause::Shutdown).taken(&first);
    let parked = key.ended(&third, Cause::Failure);
    assert!(second.is_last() && third.is_last() && !parked.found.is_due());
    assert_eq!((parked.name(), parked.park_reason()), ("Parked".into(), Some(ParkReason::MaxAttempts)));
    let retried = parked.then(operator(&parked).allow_retry(&parked));
    assert!(retried.recovered_in() == Some(Duration::ZERO) && !retried.taken(&first).1.is_last());
    assert!(!StoredKey::of(&first).ended(&first, Cause::Shutdown).taken(&first).1.is_last());
}

#[test]
fn ten_deaths_in_a_row_park_a_key_unless_a_step_is_saved_or_an_attempt_ends() {
    let first = recoverable(u32::MAX, false, 0);
    let die = |key: StoredKey, times| (0..times).fold(key, |key, _| key.taken(&first).0.later(10));
    let ninth = die(StoredKey::of(&first).later(10), 8);
    let tenth = die(ninth.clone(), 1);
    assert_eq!((ninth.park_reason(), tenth.park_reason()), (None, Some(ParkReason::KeepsDying)));
    let with_a_step = StoredKey { saved_steps: Some(1), ..tenth };
    assert_eq!((with_a_step.deaths(), die(with_a_step, 3).deaths()), (0, 3));
    let (running, claim) = ninth.taken(&first);
    assert_eq!(running.ended(&claim, Cause::Failure).deaths(), 0);
    assert_eq!(StoredKey::of(&super::tests::claim(OnInterrupt::Retry)).later(10).deaths(), 0);
}

#[test]
fn background_work_is_accepted_while_it_is_unfinished_and_is_queued_if_it_does_not_begin() {
    let (first, waiting) = (recoverable(1, true, 0), recoverable(1, false, 0));
    let (duplicate, queued) = (recoverable(1, true, 0), StoredKey::of(&first).then(first.end(&first.not_begun())));
    assert_eq!((queued.status.attempts, queued.recovered_in()), (0, Some(Duration::ZERO)));
    assert_eq!(
        (waiting.not_begun(), waiting.judge(&queued, true, false).unwrap()),
        (FinalWrite::Release, Verdict::TakeOver)
    );
    for key in [&StoredKey::of(&first), &queued] {
        assert_eq!(duplicate.judge(key, true, false).unwrap(), Verdict::Accepted);
    }
    assert!(matches!(duplicate.judge(&StoredKey::of(&first).later(10), true, false), Err(Error::OutcomeUnknown)));
}

#[test]
fn a_key_that_recovers_outlasts_its_ttl_without_a_step() {
    let claim = recoverable(u32::MAX, false, 0);
    assert_eq!(StoredKey::of(&claim).later(2000).recovered_in(), Some(Duration::ZERO));
}

#[test]
fn an_unsettled_step_parks_a_key_that_recovers_at_once() {
    let claim = recoverable(u32::MAX, false, 0);
    assert_eq!(
        StoredKey::of(&claim).ended(&claim, Cause::UnsettledStep).park_reason(),
        Some(ParkReason::UnsettledStep)
    );
}

#[test]
fn a_shutdown_during_the_last_attempt_does_not_park_its_key() {
    let claim = recoverable(1, false, 0);
    assert_eq!(StoredKey::of(&claim).ended(&claim, Cause::Shutdown).recovered_in(), Some(Duration::ZERO));
}

#[test]
fn a_queued_key_is_due_at_once_and_its_period_starts_with_its_first_attempt() {
    let queued = StoredKey::of(&recoverable(1, true, 0).queued());
    assert_eq!((queued.name().as_str(), queued.recovered_in()), ("Suspended", Some(Duration::ZERO)));
    let late = queued.later(500);
    assert_eq!((late.name().as_str(), late.resumable_for()), ("Suspended", late.status.resume_within));
    let (claim, change, _) = recoverable(2, true, 0).take_over(&late);
    assert_eq!((claim.is_last(), late.then(change).resumable_for()), (false, late.status.resume_within));
}

#[test]
fn a_parked_key_is_written_down_once_and_is_then_not_due_before_it_expires() {
    let claim = recoverable(1, false, 0);
    let dead = StoredKey::of(&claim).later(10);
    assert!(
        StoredKey::of(&claim).park().is_none() && StoredKey::of(&recoverable(2, false, 0)).later(10).park().is_none()
    );
    let parked = dead.then(dead.park().unwrap());
    assert_eq!((parked.seconds_left(), parked.found.row.owner), (dead.seconds_left(), claim.owner));
    assert!(!dead.status.says_parked() && !applies(dead.park().unwrap(), &dead.then(claim.renew())));
    for key in [parked, StoredKey::of(&claim).then(claim.end(&claim.after(Cause::Failure, true)))] {
        assert!(key.name() == "Parked" && key.status.says_parked() && key.park().is_none());
        assert_eq!(key.found.row.due_in, key.found.row.expires_in);
    }
}

#[test]
fn a_declined_key_stays_due_until_a_takeover_or_an_operator_clears_the_note() {
    let running = StoredKey::of(&recoverable(9, false, 0));
    let dead = running.later(15);
    assert!(running.decline().is_none() && dead.overdue_by() == SECOND * 5);
    let declined = dead.then(dead.decline().unwrap());
    assert!(declined.status.is_declined && declined.decline().is_none());
    assert_eq!((declined.recovered_in(), declined.seconds_left()), (Some(Duration::ZERO), dead.seconds_left()));
    for change in [recoverable(9, false, 0).take_over(&declined).1, operator(&declined).allow_retry(&declined)] {
        assert!(!declined.then(change).status.is_declined);
    }
}

#[test]
fn only_a_timeout_of_work_that_recovers_doubles_its_limit() {
    let mut claim = recoverable(99, false, 0);
    let mut key = StoredKey::of(&claim);
    for (cause, seconds) in [(Cause::Timeout, 2), (Cause::Cancellation, 2), (Cause::Timeout, 4)] {
        key = key.then(claim.end(&claim.after(cause, true)));
        let (next, change, _) = recoverable(99, false, 0).take_over(&key);
        key = key.then(change);
        claim = next;
        assert_eq!(claim.detached_limit(SECOND), SECOND * seconds);
    }
    claim.status.timeouts = MAX_TIMEOUTS;
    assert!(
        matches!(claim.after(Cause::Timeout, true), FinalWrite::Leave(status, _) if status.timeouts == MAX_TIMEOUTS)
    );
    let plain = self::claim(OnInterrupt::Retry);
    assert_eq!(plain.after(Cause::Timeout, true), plain.after(Cause::Cancellation, true));
}

#[test]
fn a_key_that_its_owner_renews_after_it_was_parked_is_running_until_that_lease_ends() {
    let claim = recoverable(1, false, 0);
    let lapsed = StoredKey::of(&claim).later(10);
    let renewed = lapsed.then(lapsed.park().unwrap()).then(claim.renew());
    assert_eq!([renewed.later(9).name(), renewed.later(10).name()], ["Running", "Parked"]);
    assert!(renewed.park().is_none() && renewed.later(10).park().is_some());
}

#[test]
fn a_queued_key_that_no_build_takes_is_parked_halfway_to_its_expiry() {
    let queued = StoredKey::of(&recoverable(9, true, 0).queued());
    let declined = queued.then(queued.decline().unwrap());
    let names = [queued.later(8000), declined.later(4499), declined.later(4500)].map(|key| key.name());
    assert_eq!(names, ["Suspended", "Suspended", "Parked"]);
}

#[test]
fn an_attempt_that_was_stopped_does_not_count_and_its_wait_grows_until_resume_within_ends() {
    let first = recoverable(1, false, 0);
    let mut key = StoredKey::of(&first).ended(&first, Cause::Stopped);
    let mut delays = Vec::new();
    while let Some(delay) = key.recovered_in().filter(|_| delays.len() < 30) {
        delays.push(delay.as_secs());
        key = key.later(delay.as_secs() as u32);
        if key.recovered_in().is_some() {
            let (running, claim) = key.taken(&first);
            key = running.ended(&claim, Cause::Stopped);
        }
    }
    assert_eq!(delays, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 300, 300, 300, 300, 89, 300, 300]);
    assert_eq!((key.park_reason(), key.status.counted_attempts()), (Some(ParkReason::ResumeWithin), 0));
}

#[test]
fn max_attempts_parks_only_a_key_that_is_kept() {
    let settings = CallSettings { max_attempts: 1, ..settings(OnInterrupt::Retry) };
    let only = Claim::first(Fingerprint::from_bytes([1; 32]), Owner::random(), &settings);
    let dead = StoredKey::of(&only).later(10);
    assert!(dead.name() == "Interrupted" && dead.may_be_parked_by_its_journal());
    assert_eq!(StoredKey { has_journal: true, ..dead.clone() }.name(), "Parked");
    let (heir, change, undo) = only.take_over(&dead);
    assert!(dead.then(change).then(heir.end(&undo)).found.is_due());
}

#[test]
fn background_work_is_not_accepted_on_the_strength_of_an_attempt_that_may_free_its_key() {
    let (foreground, duplicate) = (recoverable(5, false, 0), recoverable(5, true, 0));
    let running = StoredKey::of(&foreground);
    assert_eq!(foreground.after(Cause::Failure, false), FinalWrite::Release);
    assert!(matches!(duplicate.judge(&running, true, false), Err(Error::InProgress)));
    let suspended = running.then(foreground.end(&foreground.after(Cause::Failure, true)));
    assert_eq!(duplicate.judge(&suspended, true, false).unwrap(), Verdict::Accepted);
}
