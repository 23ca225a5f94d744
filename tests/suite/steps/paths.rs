//! A retry follows the first attempt's path: its failures, its order and its values.

use std::time::Duration;

use futures_util::future::{join_all, select};
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use once::observe::{Event, Incident};
use once::testing::at_every_crash_point;
use once::{Error, Once, Resolution, Step, step, step_at_most_once, step_in_transaction};
use once_tests::{AnyStore, Events, Fault, Faulty, Front, Kind, Logs, Opened, Server, Work, on_every_store, post};

use super::{Effects, Failure, Key, Outcome, assert_misuse, refusal};
use crate::millis;

on_every_store! {
    work_that_undid_a_step_fails_again_and_runs_nothing,
    a_saved_failure_is_given_as_often_as_it_happened,
    a_failure_that_the_work_does_not_go_on_from_is_not_saved,
    a_fan_out_is_redone_only_with_always_retry,
    a_race_has_the_same_winner_in_a_retry,
    a_step_that_timed_out_times_out_again,
    an_operator_takes_a_saved_failure_back,
    every_attempt_gets_the_value_as_it_was_saved,
    attempts_are_counted,
}

async fn fail(effects: &Effects, name: &str) -> Outcome {
    step(name, async |_| effects.fail(name)).await
}

/// Releases the stock if the charge fails.
async fn checkout(effects: &Effects, charge: impl Future<Output = Outcome>) -> Outcome {
    effects.step("reserve").await?;
    let charged = charge.await;
    if charged.is_err() {
        effects.step("release").await?;
    }
    charged
}

#[track_caller]
fn assert_step_failed(result: Outcome, name: &str) {
    let error = refusal(result);
    assert!(matches!(&error, Error::StepFailed(step) if step.name() == name), "{error:?}");
    assert!(error.to_string().contains("always_retry") && !error.is_retryable());
}

async fn work_that_undid_a_step_fails_again_and_runs_nothing(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    key.fail_after(checkout(&effects, fail(&effects, "charge"))).await;
    for _ in 0..2 {
        let retry = key.on(store.builder().build());
        assert_step_failed(retry.run(checkout(&effects, effects.step("charge"))).await, "charge");
    }
    assert_eq!(effects.all(), ["reserve", "charge", "release"]);
}

async fn a_saved_failure_is_given_as_often_as_it_happened(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    key.fail_after(async { fail(&effects, "a").await.or(fail(&effects, "a").await).or(effects.step("b").await) }).await;
    for _ in 0..2 {
        key.fail_after(async {
            assert_step_failed(effects.step("a").await, "a");
            assert_step_failed(effects.step("a").await, "a");
            effects.step("b").await.and(effects.step("a").await)
        })
        .await;
    }
    assert_eq!(effects.all(), ["a", "a", "b", "a"]);
}

async fn a_failure_that_the_work_does_not_go_on_from_is_not_saved(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    let twice = async |name| fail(&effects, name).await.or(fail(&effects, name).await);
    key.fail_after(async {
        // It succeeds in the end.
        twice("own name").await.or(effects.step("own name").await)?;
        let (one, other, beside) = tokio::join!(twice("one"), twice("other"), effects.step("beside"));
        one.and(other).and(beside)
    })
    .await;
    let retry = join_all(["own name", "one", "other", "beside"].map(|name| effects.step(name)));
    key.run(async { retry.await.into_iter().sum() }).await.unwrap();
    assert_eq!(effects.all()[8..], ["one", "other"]);
}

async fn a_fan_out_is_redone_only_with_always_retry(store: &AnyStore) {
    for always_retry in [true, false] {
        let (key, effects) = (Key::new(store.builder().build()), Effects::default());
        let fan_out = async |failing| {
            let mail = async |to: u8, step: Step| {
                always_retry.then(|| step.always_retry());
                if to == failing { effects.fail("bounced") } else { effects.add(to) }
            };
            let mails = stream::iter(0..5).map(|to| step(to, move |step| mail(to, step))).buffered(2);
            mails.collect::<Vec<_>>().await.into_iter().sum()
        };
        key.fail_after(fan_out(1)).await;
        match key.run(fan_out(9)).await {
            Ok(_) => assert!(always_retry && effects.all()[5..] == ["1"]),
            retry => assert_step_failed(retry, "1"),
        }
        assert_eq!(effects.all().len(), 5 + usize::from(always_retry));
    }
}

async fn a_race_has_the_same_winner_in_a_retry(store: &AnyStore) {
    // The loser is dropped, set aside until the end, or awaited after the booking.
    for (drops_loser, awaits_loser) in [(true, false), (false, false), (false, true)] {
        let (events, effects, slow) = (Events::default(), Effects::default(), Work::held());
        let key = Key::new(store.builder().observer(events.clone()).build());
        let book = async || {
            let quote = async |name: &'static str| {
                let wait = if name == "slow" { slow.pass().boxed() } else { async {}.boxed() };
                step(name, async |_| wait.map(Outcome::Ok).await).await.map(|()| name)
            };
            let mut quotes: FuturesUnordered<_> = ["slow", "quick"].map(quote).into_iter().collect();
            let winner = quotes.next().await.unwrap()?;
            drops_loser.then(|| quotes.clear());
            let booking = effects.step(&format!("book {winner}")).await;
            slow.open();
            if awaits_loser {
                quotes.next().await.unwrap()?;
            }
            booking
        };
        key.fail_after(book()).await;
        key.fail_after(book()).await;
        key.run(book()).await.unwrap();
        assert_eq!((effects.all(), events.count("diverged")), (vec!["book quick".to_owned()], 0));
    }
}

async fn a_step_that_timed_out_times_out_again(store: &AnyStore) {
    let (key, effects, hangs) = (Key::new(store.builder().build()), Effects::default(), Work::held());
    let charge = step("charge", async |_| Outcome::Ok(hangs.run().await));
    let timed_out = select(Box::pin(charge), Box::pin(hangs.started(1))).map(|_| Err(Failure::Own));
    key.fail_after(checkout(&effects, timed_out)).await;
    let charge = tokio::time::timeout(millis(20), effects.step("charge"));
    key.fail_after(checkout(&effects, async { charge.await.unwrap_or(Err(Failure::Own)) })).await;
    // A deploy has removed the timeout.
    assert_step_failed(key.run(checkout(&effects, effects.step("charge"))).await, "charge");
    assert_eq!(effects.all(), ["reserve", "release"]);
}

async fn an_operator_takes_a_saved_failure_back(store: &AnyStore) {
    for (resolves, expected) in [(false, 4), (true, 7)] {
        let (key, effects) = (Key::new(store.builder().build()), Effects::default());
        key.fail_after(checkout(&effects, fail(&effects, "charge"))).await;
        let failures = async || {
            let steps = key.once.describe(key.id).await.unwrap().unwrap().steps;
            steps.iter().map(|step| step.saved_failures).collect::<Vec<_>>()
        };
        assert_eq!(failures().await, [0, 1, 0]);
        match resolves {
            true => key.once.resolve_step(key.id, "charge", Resolution::value(&7)).await.unwrap(),
            false => key.once.forget_step(key.id, "charge").await.unwrap(),
        }
        assert_eq!(failures().await, [0, 0, 0]);
        assert_eq!(key.run(checkout(&effects, effects.step("charge"))).await.unwrap(), expected);
    }
}

async fn every_attempt_gets_the_value_as_it_was_saved(store: &AnyStore) {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Quote {
        #[serde(serialize_with = "whole_seconds", deserialize_with = "from_seconds")]
        lasts: Duration,
        #[serde(skip)]
        cached: bool,
    }
    fn whole_seconds<S: serde::Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(duration.as_secs())
    }
    fn from_seconds<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        serde::Deserialize::deserialize(deserializer).map(Duration::from_secs)
    }
    let key = Key::new(store.builder().build());
    for _ in 0..2 {
        key.fail_after(async {
            let quote = step("quote", async |_| Outcome::Ok(Quote { lasts: millis(1750), cached: true })).await?;
            assert_eq!((quote.lasts, quote.cached), (millis(1000), false));
            Ok(0)
        })
        .await;
    }
}

async fn attempts_are_counted(store: &AnyStore) {
    let (key, effects, gate) = (Key::new(store.builder().build()), Effects::default(), Work::held());
    let note = || effects.add(once::attempt().number()).inspect(|_| assert!(!once::attempt().is_last()));
    note().unwrap();
    key.fail_after(async { note().and(step("a", async |_| note()).await) }).await;
    // This one never reaches a step, and the next dies.
    key.fail_after(async { note() }).await;
    let takeover = async {
        gate.started(1).await;
        store.lapse(key.id).await;
        key.on(store.builder().build()).run(async { note() }).await
    };
    tokio::select! {
        _ = key.run(async { note().and(Ok(gate.run().await)) }) => unreachable!(),
        result = takeover => result.unwrap(),
    };
    assert_eq!(effects.all(), ["1", "1", "1", "2", "3", "4"]);
}

fn on_faulty() -> (Key, Faulty, Effects) {
    let store = Faulty::default();
    (Key::new(Once::builder().store(store.clone()).build()), store, Effects::default())
}

#[tokio::test]
async fn the_winner_stands_if_its_save_began_second() {
    let (key, store, effects) = on_faulty();
    let book = async || {
        let mut quotes: FuturesUnordered<_> =
            ["a", "b"].map(|name| effects.step(name).map(move |_| name)).into_iter().collect();
        effects.step(&format!("book {}", quotes.next().await.unwrap())).await
    };
    let mut faults = [Fault::StallReply].into_iter();
    store.plan(move |call| (call == "append").then(|| faults.next()).flatten());
    key.fail_after(book()).await;
    key.run(book()).await.unwrap();
    assert_eq!(effects.all(), ["a", "b", "book b"]);
}

#[tokio::test]
async fn many_saved_steps_end_in_the_order_in_which_they_were_saved() {
    let (key, effects) = (Key::new(Once::builder().build()), Effects::default());
    let names: Vec<_> = (0..900).map(|name| name.to_string()).collect();
    key.fail_after(async {
        effects.step("never called again").await?;
        for name in names.iter().rev() {
            effects.step(name).await?;
        }
        Ok(0)
    })
    .await;
    let retry = async {
        let steps: FuturesUnordered<_> =
            ["new"].into_iter().chain(names.iter().map(|name| &**name)).map(|name| effects.step(name)).collect();
        assert_eq!(steps.map(Result::unwrap).collect::<Vec<_>>().await, (2..=902).collect::<Vec<_>>());
        Ok(0)
    };
    key.run(retry).await.unwrap();
}

#[tokio::test]
async fn an_undo_does_not_start_until_the_failure_is_saved() {
    for fault in [Fault::Refuse, Fault::LoseReply] {
        let (key, store, effects) = on_faulty();
        let charge = fail(&effects, "charge").inspect(|_| store.fail("append", fault));
        assert!(matches!(refusal(key.run(checkout(&effects, charge)).await), Error::Store(_)));
        assert_eq!(effects.all(), ["reserve", "charge"]);
        store.heal();
        key.once.drain().await;
        assert_step_failed(key.run(checkout(&effects, effects.step("charge"))).await, "charge");
        assert_eq!(effects.all(), ["reserve", "charge", "release"]);
    }
}

#[tokio::test]
async fn a_step_whose_value_could_not_be_saved_is_not_undone() {
    let (key, store, effects) = on_faulty();
    let charge = step("charge", async |_| effects.add("charge").inspect(|_| store.fail("append", Fault::Refuse)));
    assert!(refusal(key.run(checkout(&effects, charge.inspect(|_| store.heal()))).await).is_retryable());
    key.run(checkout(&effects, effects.step("charge"))).await.unwrap();
    assert_eq!(effects.all(), ["reserve", "charge"]);
}

#[tokio::test]
async fn a_key_that_the_store_lost_gets_its_saved_failures_back() {
    let (key, store, effects) = on_faulty();
    key.fail_after(async {
        checkout(&effects, fail(&effects, "charge")).await.unwrap_err();
        once_tests::lose(&store.inner, key.id).await;
        effects.step("mail").await
    })
    .await;
    assert_step_failed(key.run(checkout(&effects, effects.step("charge"))).await, "charge");
}

#[tokio::test]
async fn steps_that_start_together_save_the_path_once() {
    let (events, effects) = (Events::default(), Effects::default());
    let key = Key::new(Once::builder().store(Faulty::default()).observer(events.clone()).build());
    let names: Vec<_> = (0..20).map(|name| name.to_string()).collect();
    let work =
        async { fail(&effects, "a").await.or(join_all(names.iter().map(|name| effects.step(name))).await.remove(0)) };
    key.run(work).await.unwrap();
    assert_eq!(events.count("append"), 1 + 1 + 20);
}

#[tokio::test]
async fn an_at_most_once_step_that_the_work_went_on_from_stays_unknown() {
    let (key, _, effects) = on_faulty();
    key.fail_after(checkout(&effects, step_at_most_once("charge", async |_| effects.fail("charge")))).await;
    assert!(matches!(
        refusal(key.run(checkout(&effects, effects.at_most_once("charge"))).await),
        Error::OutcomeUnknown
    ));
}

#[tokio::test]
async fn a_loop_that_fails_without_end_is_stopped() {
    let (key, effects) = (Key::new(Once::builder().build()), Effects::default());
    let work = async {
        for name in ["a", "b"].repeat(6000) {
            if let Err(Failure::Once(error)) = fail(&effects, name).await {
                return Err(error.into());
            }
        }
        Ok(0)
    };
    assert_misuse(key.run(work).await, &["10000 results and failures"]);
}

#[tokio::test]
async fn a_transactional_step_saves_its_failure_unless_it_always_retries() {
    let server = Server::start(Kind::Sqlite).await;
    let store = Opened::new(&server.url(), 2).await;
    for always_retry in [false, true] {
        let (key, effects) = (Key::new(store.builder().build()), Effects::default());
        let charge = |result: Outcome| {
            step_in_transaction("charge", async move |_: &mut sqlx::SqliteConnection| {
                always_retry.then(|| Step::current().unwrap().always_retry());
                result
            })
        };
        key.fail_after(checkout(&effects, charge(Err(Failure::Own)))).await;
        assert_eq!(key.run(checkout(&effects, charge(Ok(1)))).await.is_ok(), always_retry);
    }
}

#[tokio::test]
async fn an_answer_that_misses_a_saved_step_stands_and_is_an_incident() {
    let (missed, logs, effects) = (std::sync::mpsc::channel(), Logs::default(), Effects::default());
    let observer = move |event: &Event| {
        if let Event::Incident { kind: Incident::Diverged, step, .. } = event {
            missed.0.send(step.clone().unwrap()).unwrap();
        }
    };
    let key = Key::new(Once::builder().observer(observer).build());
    key.fail_after(async { effects.step("a").await.and(effects.step("old name").await) }).await;
    let retry = async || key.run(async { effects.step("a").await.and(effects.step("new name").await) }).await.unwrap();
    assert_eq!((logs.capture(retry()).await, retry().await), (3, 3));
    assert_eq!(missed.1.try_iter().collect::<Vec<_>>(), ["old name"]);
    assert!(logs.text().lines().any(|line| line.contains("diverged") && line.contains("old name")));
}

#[tokio::test]
async fn a_saved_failure_that_a_handler_passes_up_names_its_record_and_not_its_step() {
    let app = Front::Layer.scripted(Once::builder(), async |_, _| {
        let charged = step("charge ann", async |_| Err::<(), _>(Error::Mismatch)).await;
        step("release", async |_| Ok::<_, Error>(())).await?;
        charged.map_err(|error| if let Error::Mismatch = error { Error::InProgress } else { error })
    });
    assert_eq!(post("/").key("k").to(&app).await.status, 409);
    let retry = post("/").key("k").to(&app).await;
    retry.assert_problem(500, "idempotency_step_failed");
    assert!(retry.json()["instance"] == Front::Layer.id("k").to_string() && !retry.text().contains("ann"));
}

#[tokio::test]
async fn crash_points_make_each_step_fail_in_turn() {
    let mut runs = Vec::new();
    let faults = at_every_crash_point(async |trial| {
        let (key, effects) = (Key::new(Once::builder().build()), Effects::default());
        let _ = trial.run(async || key.run(checkout(&effects, effects.step("charge"))).await).await;
        runs.push((trial.to_string(), effects.all().join(" ")));
    })
    .await;
    assert_eq!(faults[6..], [r#"a failure of step "reserve""#, r#"a failure of step "charge""#]);
    assert!(runs.contains(&(faults[7].clone(), "reserve release".into())), "{runs:?}");
}

#[tokio::test]
async fn a_step_that_is_made_to_fail_keeps_its_always_retry() {
    at_every_crash_point(async |trial| {
        let key = Key::new(Once::builder().build());
        let mail = |to| {
            step(to, async |step| {
                step.always_retry();
                Outcome::Ok(())
            })
        };
        trial.run(async || key.run(async { mail(1).await.and(mail(2).await).and(Ok(0)) }).await).await.unwrap();
    })
    .await;
}

#[tokio::test]
#[should_panic = "saw no step"]
async fn crash_points_fail_on_work_that_they_cannot_see() {
    at_every_crash_point(async |trial| {
        let key = Key::new(Once::builder().build());
        let work = async |key: Key| key.run(step("a", async |_| Ok(1))).await;
        trial.run(async || tokio::spawn(work(key.clone())).await).await.unwrap().unwrap();
    })
    .await;
}
