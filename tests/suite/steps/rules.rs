//! The rules of `docs/reference/steps.md`, on every store.

use futures_util::future::try_join_all;
use once::{Error, OnInterrupt, step, step_at_most_once};
use once_tests::{AnyStore, Events, Work, eventually, on_every_store};

use super::{Effects, Failure, Key, Outcome, assert_misuse, refusal};
use crate::millis;

on_every_store! {
    a_saved_step_does_not_run_again_and_a_failed_one_does,
    a_failed_at_most_once_step_has_an_unknown_outcome,
    allow_retry_lets_an_at_most_once_step_run_again,
    a_value_that_cannot_be_replayed_is_an_error_and_no_second_run,
    a_key_stays_bound_to_its_input_once_a_step_has_begun,
    a_retry_that_fails_before_its_first_step_keeps_the_journal,
    steps_are_known_by_name_not_by_position,
    an_owner_that_lost_its_key_starts_and_saves_nothing,
    steps_end_with_their_key,
    a_running_key_cannot_be_forgotten_and_keeps_its_steps_if_the_store_loses_it,
    work_survives_death_at_every_point,
    steps_past_the_limits_are_refused_before_they_run,
}

async fn a_saved_step_does_not_run_again_and_a_failed_one_does(store: &AnyStore) {
    for on_interrupt in [OnInterrupt::Retry, OnInterrupt::Hold] {
        let (effects, events) = (Effects::default(), Events::default());
        let key = Key::new(store.builder().on_interrupt(on_interrupt).observer(events.clone()).build());
        let failing = || step("b", async |_| effects.fail("b"));
        key.fail_after(async { effects.step("a").await.and(failing().await).or(failing().await) }).await;
        let retry = async || key.run(async { Ok(effects.step("a").await? * 10 + effects.step("b").await?) }).await;
        assert_eq!((retry().await.unwrap(), retry().await.unwrap()), (14, 14));
        assert_eq!(effects.all(), ["a", "b", "b", "b"]);
        assert_eq!(events.steps(), ["ran", "failed", "failed", "replayed", "ran"]);
        assert_eq!(events.count("takeover"), 0);
    }
}

async fn a_failed_at_most_once_step_has_an_unknown_outcome(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    let is_unknown = async || matches!(refusal(effects.at_most_once("mail").await), Error::OutcomeUnknown);
    key.fail_after(async {
        assert!(matches!(step_at_most_once("mail", async |_| effects.fail("mail")).await, Err(Failure::Own)));
        assert!(is_unknown().await);
        Ok(0)
    })
    .await;
    let goes_on = async {
        assert!(is_unknown().await && matches!(refusal(effects.step("mail").await), Error::OutcomeUnknown));
        effects.step("next").await
    };
    key.run(goes_on).await.unwrap();
    assert_eq!(effects.all(), ["mail", "next"]);
}

async fn allow_retry_lets_an_at_most_once_step_run_again(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    let refused =
        || step_at_most_once("mail", async |step| effects.fail("refused").inspect_err(|_| step.allow_retry()));
    key.fail_after(async { refused().await.or(refused().await) }).await;
    key.fail_after(refused()).await;
    key.fail_after(effects.at_most_once("mail")).await;
    assert_eq!(key.run(effects.at_most_once("mail")).await.unwrap(), 4);
    assert_eq!(effects.all(), ["refused", "refused", "refused", "mail"]);
}

async fn a_value_that_cannot_be_replayed_is_an_error_and_no_second_run(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    #[derive(Debug, serde::Serialize, serde::Deserialize)]
    enum Secret {
        #[serde(skip)]
        Unwritable,
    }
    for _ in 0..2 {
        key.fail_after(async {
            let large = step("large", async |_| effects.add("large").map(|_| "x".repeat(1 << 20))).await.map(drop);
            let unwritable = step("unwritable", async |_| effects.add("unwritable").map(|_| Secret::Unwritable)).await;
            assert!(matches!((refusal(large), refusal(unwritable)), (Error::Codec(_), Error::Codec(_))));
            effects.step("number").await
        })
        .await;
    }
    let as_text = async { step("number", async |_| effects.add("again").map(|_| String::new())).await.map(|_| 0) };
    assert!(matches!(refusal(key.run(as_text).await), Error::Codec(_)));
    assert_eq!(effects.all(), ["large", "unwritable", "number"]);
}

async fn a_key_stays_bound_to_its_input_once_a_step_has_begun(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    key.run_with(1, async { effects.fail("no step") }).await.unwrap_err();
    key.fail_after(step("a", async |_| effects.fail("a"))).await;
    assert!(matches!(refusal(key.run_with(1, effects.step("other")).await), Error::Mismatch));
    key.run(effects.step("a")).await.unwrap();
    assert_eq!(effects.all(), ["no step", "a", "a"]);
}

async fn a_retry_that_fails_before_its_first_step_keeps_the_journal(store: &AnyStore) {
    let (key, effects, gate) = (Key::new(store.builder().build()), Effects::default(), Work::held());
    let retries = async {
        gate.started(1).await;
        store.lapse(key.id).await;
        let other = key.on(store.builder().build());
        // The first takes over from a dead owner, and the second resumes.
        other.fail_after(async { Ok(0) }).await;
        other.fail_after(async { Ok(0) }).await;
        other.run(effects.step("a")).await
    };
    tokio::select! {
        _ = key.run(async { effects.step("a").await.and(Ok(gate.run().await)) }) => unreachable!(),
        retried = retries => assert_eq!(retried.unwrap(), 1),
    }
    assert_eq!(effects.all(), ["a"]);
}

async fn steps_are_known_by_name_not_by_position(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    let names: Vec<_> = (0..20).map(|at| format!("item {at}: '\0\n{{é}}")).collect();
    let mut first = Vec::new();
    key.fail_after(async {
        first = try_join_all(names.iter().map(|name| effects.at_most_once(name))).await?;
        Ok(0)
    })
    .await;
    let reordered = async {
        let added = effects.step("added by a deploy").await?;
        for (name, first) in names.iter().zip(first).rev() {
            assert_eq!(effects.step(name).await?, first);
        }
        Ok(added)
    };
    assert_eq!((key.run(reordered).await.unwrap(), effects.all().len()), (21, 21));
}

async fn an_owner_that_lost_its_key_starts_and_saves_nothing(store: &AnyStore) {
    for pauses_inside_a_step in [false, true] {
        let (key, effects, gate) = (Key::new(store.builder().build()), Effects::default(), Work::held());
        let paused = key.run(async {
            effects.step("a").await?;
            if pauses_inside_a_step {
                let late = step("b", async |_| Outcome::Ok(gate.run().await + 100)).await;
                assert!(matches!(refusal(late), Error::InProgress));
            } else {
                gate.run().await;
            }
            assert!(matches!(refusal(effects.step("never").await), Error::InProgress));
            assert!(matches!(refusal(effects.at_most_once("nor this").await), Error::InProgress));
            Ok(100)
        });
        let other = key.on(store.builder().build());
        let takeover = async {
            gate.started(1).await;
            store.lapse(key.id).await;
            other.fail_after(effects.step("a")).await;
            gate.open();
        };
        assert!(matches!(refusal(tokio::join!(paused, takeover).0), Error::InProgress));
        assert_eq!(other.run(effects.step("b")).await.unwrap(), 2);
        assert_eq!(effects.all(), ["a", "b"]);
    }
}

async fn steps_end_with_their_key(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    let keyed = || step("a", async |step| effects.add(step.key()));
    key.fail_after(keyed()).await;
    assert!(key.once.forget(key.id).await.unwrap());
    let brief = key.on(store.builder().ttl(millis(50)).keep_unfinished(millis(50)).build());
    let expired = async || {
        eventually("it expired", async || key.once.inspect(key.id).await.unwrap().is_none().then_some(())).await
    };
    brief.fail_after(keyed()).await;
    expired().await;
    brief.run(keyed()).await.unwrap();
    expired().await;
    key.run_with(1, keyed()).await.unwrap();
    // The step's key outlives the record, and follows the input.
    let keys = effects.all();
    assert!(keys.len() == 4 && keys[0] == keys[1] && keys[1] == keys[2] && keys[2] != keys[3], "{keys:?}");
    assert_eq!(keys[3], key.id.step_key(&key.once.inspect(key.id).await.unwrap().unwrap().fingerprint, "a"));
}

async fn a_running_key_cannot_be_forgotten_and_keeps_its_steps_if_the_store_loses_it(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    key.fail_after(async {
        effects.at_most_once("a").await?;
        assert!(matches!(key.once.forget(key.id).await, Err(Error::InProgress)));
        Box::pin(store.lose(key.id)).await;
        effects.at_most_once("b").await?;
        step("c", async |_| {
            Box::pin(store.lose(key.id)).await;
            effects.add("c")
        })
        .await
    })
    .await;
    key.fail_after(effects.step("c")).await;
    key.run(async { effects.at_most_once("a").await.and(effects.at_most_once("b").await) }).await.unwrap();
    assert_eq!(effects.all(), ["a", "b", "c"]);
}

async fn work_survives_death_at_every_point(store: &AnyStore) {
    let mut runs = Vec::new();
    let points = once::testing::at_every_crash_point(async |trial| {
        let (key, effects) = (Key::new(store.builder().build()), Effects::default());
        let checkout = async || {
            let charge = effects.step("charge").await?;
            effects.at_most_once("mail").await.or(Ok(charge))
        };
        trial.run(async || key.run(checkout()).await).await.unwrap();
        runs.push(effects.all().join(" "));
    })
    .await;
    let whole = "charge mail";
    let deaths = [whole, "charge charge mail", whole, "charge", whole, whole, whole];
    let failures = [whole, "charge", whole];
    assert_eq!(runs, [&deaths[..], &failures].concat(), "{points:?}");
    assert_eq!(points[1], "between the effect and the save of step \"charge\"");
}

async fn steps_past_the_limits_are_refused_before_they_run(store: &AnyStore) {
    let (key, effects) = (Key::new(store.builder().build()), Effects::default());
    for _ in 0..2 {
        key.fail_after(async {
            for at in 0..1000 {
                step(at, async |_| effects.add("small")).await?;
            }
            assert_misuse(effects.step("one more").await, &["one more", "1000 steps"]);
            Ok(0)
        })
        .await;
    }
    let key = Key::new(store.builder().build());
    for _ in 0..2 {
        key.fail_after(async {
            for name in ["half", "over"] {
                assert_eq!(step(name, async |_| effects.add(name).map(|_| "x".repeat(600_000))).await?.len(), 600_000);
            }
            assert_misuse(effects.step("one more").await, &["one more", "1 MiB"]);
            Ok(0)
        })
        .await;
    }
    assert_eq!(effects.all().len(), 1002);
}
