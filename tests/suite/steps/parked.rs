//! Unfinished work is kept, and is not resumed once a provider may have forgotten its keys.

use std::time::Duration;

use futures_util::TryStreamExt;
use once::store::{ManualClock, MemoryStore, State};
use once::{Error, OnInterrupt, Once, OnceBuilder, Resolution, idempotent};
use once_tests::{AnyStore, Events, Faulty, Work, eventually, on_every_store};

use super::{Effects, Key, Outcome, refusal};
use crate::{HOUR, millis};

on_every_store! {
    a_key_outlasts_its_ttl_and_is_parked_until_an_operator_says_retry,
}

async fn is_parked(key: &Key) -> bool {
    let listed: Vec<_> = key.once.unfinished().try_collect().await.unwrap();
    listed.iter().any(|report| report.id == key.id && matches!(report.state, State::Parked(_)))
}

async fn a_key_outlasts_its_ttl_and_is_parked_until_an_operator_says_retry(store: &AnyStore) {
    let (effects, events) = (Effects::default(), Events::default());
    let key = Key::new(store.builder().ttl(millis(1)).resume_within(millis(2000)).observer(events.clone()).build());
    key.fail_after(effects.step("charge")).await;
    eventually("it is parked", async || is_parked(&key).await.then_some(())).await;
    key.once.sweep().await.unwrap();
    assert!(matches!(refusal(key.run(effects.step("other")).await), Error::OutcomeUnknown));
    assert!(matches!(refusal(key.run_with(1, effects.step("other")).await), Error::Mismatch));
    key.once.retry(key.id).await.unwrap();
    assert_eq!((key.run(effects.step("charge")).await.unwrap(), effects.all().len(), events.count("retry")), (1, 1, 1));
}

fn on_a_manual_clock() -> (impl Fn() -> OnceBuilder, ManualClock, MemoryStore) {
    let clock = ManualClock::new();
    let store = MemoryStore::builder().clock(clock.clone()).build();
    let remote = Faulty::over(store.clone());
    (move || Once::builder().store(remote.clone()), clock, store)
}

/// Starts `work`, and leaves its key as a process that has died does.
async fn die_after(key: &Key, work: impl Future<Output = Outcome>) {
    let gate = Work::held();
    let mut attempt = Box::pin(key.run(async { work.await.and(Ok(gate.run().await)) }));
    tokio::select! { _ = &mut attempt => unreachable!(), () = gate.started(1) => {} }
    std::mem::forget(attempt);
}

#[tokio::test]
async fn a_checkout_that_died_on_friday_is_parked_on_monday_and_gone_after_thirty_days() {
    let ((builder, clock, _), effects) = (on_a_manual_clock(), Effects::default());
    let dying = builder().lease(HOUR).build();
    let (with_steps, without) = (Key::new(dying.clone()), Key::new(dying));
    die_after(&with_steps, effects.step("charge")).await;
    die_after(&without, async { Ok(0) }).await;
    let [with_steps, without] = [with_steps, without].map(|key| key.on(builder().build()));
    clock.advance(HOUR * 25 - millis(1));
    assert!(matches!(refusal(without.run_with(1, async { Ok(0) }).await), Error::Mismatch));
    clock.advance(HOUR * 47);
    assert!(is_parked(&with_steps).await);
    assert!(matches!(refusal(with_steps.run(effects.step("order")).await), Error::OutcomeUnknown));
    assert_eq!(effects.all(), ["charge"]);

    // A key without a journal ends a TTL after its lease.
    assert!(without.once.inspect(without.id).await.unwrap().is_none());
    assert_eq!(without.run_with(1, async { Ok(7) }).await.unwrap(), 7);
    clock.advance(HOUR * 24 * 27);
    assert!(is_parked(&with_steps).await);
    clock.advance(HOUR * 2);
    assert!(with_steps.once.inspect(with_steps.id).await.unwrap().is_none());
}

#[tokio::test]
async fn attempts_do_not_put_parking_off_and_an_operator_starts_the_period_again() {
    let ((builder, clock, _), effects) = (on_a_manual_clock(), Effects::default());
    let key = Key::new(builder().build());
    let charge = async || key.run(once::step("charge", async |_| effects.fail("charge"))).await;
    for period in 1..=3 {
        for _ in 0..8 {
            charge().await.unwrap_err();
            clock.advance(HOUR * 20);
        }
        assert!(is_parked(&key).await && effects.all().len() == 2 * period);
        match period {
            1 => key.once.retry(key.id).await.unwrap(),
            2 => key.once.forget_step(key.id, "charge").await.unwrap(),
            _ => key.once.resolve(key.id, Resolution::value(&7)).await.unwrap(),
        }
    }
    assert_eq!(charge().await.unwrap(), 7);
    assert!(matches!(key.once.retry(key.id).await, Err(Error::AlreadyComplete)));
}

#[tokio::test]
async fn held_work_stays_held_past_its_ttl_until_an_operator_says_retry() {
    let ((builder, clock, _), effects) = (on_a_manual_clock(), Effects::default());
    let key = Key::new(builder().on_interrupt(OnInterrupt::Hold).lease(HOUR).build());
    die_after(&key, async { effects.add("pay") }).await;
    let key = key.on(builder().on_interrupt(OnInterrupt::Hold).build());
    assert!(matches!(key.once.retry(key.id).await, Err(Error::InProgress)));
    clock.advance(HOUR * 24 * 7);
    assert!(matches!(refusal(key.run(async { effects.add("pay") }).await), Error::OutcomeUnknown));
    assert_eq!(key.once.describe(key.id).await.unwrap().unwrap().operation.as_deref(), Some("checkout"));
    key.once.retry(key.id).await.unwrap();
    assert_eq!(key.run(async { effects.add("pay") }).await.unwrap(), 2);
}

#[idempotent(key = key, name = "brief", ttl = "1h", resume_within = "2h", keep_unfinished = "3h", skip(effects))]
async fn brief(key: &str, effects: &Effects) -> Outcome {
    once::step("charge", async |_| effects.fail("charge")).await
}

#[tokio::test]
async fn the_attribute_and_the_executor_set_both_times() {
    let ((_, clock, store), effects) = (on_a_manual_clock(), Effects::default());
    let once = Once::builder().store(store).build().unwrap();
    let operation = once.operation("op").ttl(HOUR).resume_within(HOUR * 2).keep_unfinished(HOUR * 3);
    let mut runs = Vec::new();
    // It is resumed, parked, still kept three hours after its last attempt, and then new.
    for minutes in [0, 119, 1, 178, 1] {
        clock.advance(Duration::from_secs(minutes * 60));
        once.task_scope(brief("k", &effects)).await.unwrap_err();
        operation.execute("k", &(), || once::step("charge", async |_| effects.fail("charge"))).await.unwrap_err();
        runs.push(effects.all().len());
    }
    assert_eq!(runs, [2, 4, 4, 4, 6]);
    assert_eq!(Once::builder().resume_within(Duration::ZERO).build().unwrap_err().setting(), "resume_within");
}
