//! Steps on a store that fails, stalls or repeats calls.

use once::{Error, OnInterrupt, Once, step_at_most_once};
use once_tests::{Events, Fault, Faulty, Kind, Opened, Planted, Server, Sql, Work, lose, on_stores};

use super::{Effects, Key, refusal};
use crate::millis;

fn on_faulty() -> (Key, Faulty, Effects, Events) {
    let (store, events) = (Faulty::default(), Events::default());
    let once = Once::builder().store(store.clone()).store_timeout(millis(200)).observer(events.clone());
    (Key::new(once.build()), store, Effects::default(), events)
}

#[tokio::test]
async fn a_first_attempt_writes_once_for_a_step_twice_for_at_most_once_and_reads_nothing() {
    let (key, _, effects, events) = on_faulty();
    let calls = || ["claim", "append", "read", "renew", "complete"].map(|call| events.count(call));
    key.run(async { effects.add("no steps") }).await.unwrap();
    assert_eq!(calls(), [1, 0, 0, 0, 1]);
    for round in 1..=2 {
        let key = Key::new(Ok(key.once.clone()));
        key.run(async { effects.step("a").await.and(effects.at_most_once("b").await) }).await.unwrap();
        assert_eq!(calls(), [1 + round, 3 * round, 0, 0, 1 + round]);
    }
}

#[tokio::test]
async fn a_result_that_cannot_be_saved_now_is_saved_before_the_key_is_free() {
    for fault in [Fault::Refuse, Fault::LoseReply, Fault::Stall] {
        let (key, store, effects, _) = on_faulty();
        let mail = step_at_most_once("mail", async |_| effects.add("mail").inspect(|_| store.fail("append", fault)));
        assert!(matches!(refusal(key.run(mail).await), Error::Store(_)));
        assert!(matches!(refusal(key.run(effects.at_most_once("mail")).await), Error::InProgress));
        store.heal();
        key.once.drain().await;
        assert_eq!(key.run(effects.at_most_once("mail")).await.unwrap(), 1);
        assert_eq!(effects.all(), ["mail"]);
    }
}

#[tokio::test]
async fn a_step_whose_save_failed_is_not_run_again_by_its_own_attempt() {
    let (key, store, effects, _) = on_faulty();
    let work = async {
        store.fail("append", Fault::Refuse);
        for name in ["a", "a", "b"] {
            assert!(matches!(refusal(effects.step(name).await), Error::Store(_)));
        }
        store.heal();
        effects.step("a").await
    };
    assert_eq!((key.run(work).await.unwrap(), effects.all().len()), (1, 1));
}

#[tokio::test]
async fn an_at_most_once_step_that_could_not_begin_runs_on_the_retry() {
    for fault in [Fault::Refuse, Fault::LoseReply, Fault::StallReply] {
        let (key, store, effects, _) = on_faulty();
        store.fail("append", fault);
        assert!(matches!(refusal(key.run(effects.at_most_once("mail")).await), Error::Store(_)));
        store.heal();
        key.once.drain().await;
        assert_eq!(key.run(effects.at_most_once("mail")).await.unwrap(), 1);
    }
}

#[tokio::test]
async fn a_retry_whose_claim_or_read_goes_wrong_loses_no_step() {
    let faults = [Fault::LoseReply, Fault::StallReply, Fault::Repeat, Fault::Busy].map(|fault| ("take_over", fault));
    for (call, fault) in faults.into_iter().chain([("read", Fault::Refuse), ("suspend", Fault::LoseReply)]) {
        let (key, store, effects, _) = on_faulty();
        key.fail_after(effects.at_most_once("mail")).await;
        store.fail(call, fault);
        key.run(async { effects.at_most_once("mail").await.and(Err(super::Failure::Own)) }).await.unwrap_err();
        store.heal();
        key.once.drain().await;
        assert_eq!(key.run(effects.at_most_once("mail")).await.unwrap(), 1, "{call} {fault:?}");
    }
}

#[tokio::test]
async fn a_claim_that_finds_its_own_first_copy_in_the_way_still_runs() {
    for write in ["claim", "take_over"] {
        let (key, store, effects, _) = on_faulty();
        if write == "take_over" {
            key.fail_after(effects.step("charge")).await;
        }
        let mut faults = [Fault::Busy; 2].into_iter();
        store.plan(move |call| (call == write).then(|| faults.next()).flatten());
        assert_eq!((key.run(effects.step("charge")).await.unwrap(), effects.all().len()), (1, 1), "{write}");
    }
}

#[tokio::test]
async fn a_cancelled_at_most_once_step_is_not_begun_again() {
    let ((key, _, effects, _), gate) = (on_faulty(), Work::held());
    tokio::select! {
        _ = key.run(step_at_most_once("mail", async |_| Ok(gate.run().await))) => unreachable!(),
        () = gate.started(1) => {}
    }
    key.once.drain().await;
    assert!(matches!(refusal(key.run(effects.at_most_once("mail")).await), Error::OutcomeUnknown));
    assert!(effects.all().is_empty());
}

#[tokio::test]
async fn a_damaged_journal_runs_no_step() {
    let (key, store, effects, _) = on_faulty();
    key.fail_after(effects.step("a")).await;
    let fingerprint = key.once.inspect(key.id).await.unwrap().unwrap().fingerprint;
    Planted::new(key.id, fingerprint).suspended(&store, &[(9, b"damaged")]).await;
    for name in ["a", "b"] {
        assert!(matches!(refusal(key.run(effects.step(name)).await), Error::RecordUnreadable));
    }
    assert_eq!(effects.all(), ["a"]);
}

on_stores! {
    no_entry_outlasts_its_key_and_a_sweep: postgres, mysql, sqlite;
}

async fn no_entry_outlasts_its_key_and_a_sweep(kind: Kind) {
    let (server, effects) = (Server::start(kind).await, Effects::default());
    let (store, sql) = (Opened::new(&server.url(), 2).await, Sql::connect(&server.url()).await);
    let entries = async || sql.number("SELECT COUNT(*) FROM once_records_journal").await;
    let held = store.builder().on_interrupt(OnInterrupt::Hold).build().unwrap();
    let keys: Vec<_> = (0..8).map(|_| Key::new(Ok(held.clone()))).collect();
    futures_util::future::try_join_all(keys[3..].iter().map(|key| key.run(effects.step("a")))).await.unwrap();
    keys[0].fail_after(async { Ok(0) }).await;
    keys[1].fail_after(effects.step("a")).await;
    held.forget(keys[1].id).await.unwrap();
    assert_eq!(entries().await, 0);

    keys[2].fail_after(effects.step("a")).await;
    held.sweep().await.unwrap();
    assert_eq!(entries().await, 1);
    sql.run("UPDATE once_records SET expires_at = 0").await;
    held.sweep().await.unwrap();
    assert_eq!(entries().await, 0);
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_journal_shares_its_slot_under_any_prefix_and_leaves_no_key_behind() {
    let (server, effects) = (Server::start(Kind::Cluster).await, Effects::default());
    let Opened::Cluster(store) = Opened::new(&server.url(), 1).await else { unreachable!() };
    let under = |prefix| Key::new(Once::builder().store(store.clone().prefix(prefix)).build());
    for prefix in ["", "shop:", "{shop}:"] {
        let key = under(prefix);
        key.fail_after(effects.step("a")).await;
        key.run(effects.step("a")).await.unwrap();
    }
    let keys = server.tell_redis("KEYS *").await.concat();
    assert!(effects.all().len() == 3 && !keys.contains("journal") && !keys.contains("{shop:"), "{keys}");
}

#[tokio::test]
async fn steps_that_run_side_by_side_save_at_most_twice_the_limit() {
    let (key, ..) = on_faulty();
    let large = |name| {
        once::step(name, async |_| {
            tokio::task::yield_now().await;
            super::Outcome::Ok("x".repeat(900_000))
        })
    };
    let saved = async { Ok(futures_util::future::join_all((0..5).map(large)).await.into_iter().flatten().count()) };
    assert_eq!(key.run(saved).await.unwrap(), 2);
}

#[tokio::test]
async fn a_key_that_a_renewal_takes_back_gets_its_steps_back() {
    let (key, store, effects, events) = on_faulty();
    let key = key.on(Once::builder().store(store.clone()).lease(millis(150)).observer(events.clone()).build());
    key.fail_after(async {
        effects.at_most_once("mail").await?;
        once::step("long", async |_| {
            lose(&store.inner, key.id).await;
            events.seen("claim", 2).await;
            effects.add("long")
        })
        .await
    })
    .await;
    assert_eq!(key.run(effects.at_most_once("mail")).await.unwrap(), 1);
}

#[tokio::test]
async fn a_late_failure_of_an_earlier_write_does_not_undo_a_step_that_has_begun_since() {
    let (key, store, effects, _) = on_faulty();
    key.fail_after(async {
        store.fail("append", Fault::Refuse);
        effects.at_most_once("mail").await.unwrap_err();
        // The sibling's first write says that the mail never began. It alone stalls.
        let mut faults = [Fault::Stall].into_iter();
        store.plan(move |call| (call == "append").then(|| faults.next()).flatten());
        let mail = step_at_most_once("mail", async |_| effects.fail("mail"));
        tokio::join!(biased; effects.step("sibling"), mail).1
    })
    .await;
    assert!(matches!(refusal(key.run(effects.at_most_once("mail")).await), Error::OutcomeUnknown));
    assert_eq!(effects.all(), ["mail"]);
}

#[tokio::test]
async fn an_owner_that_knows_it_lost_its_key_delivers_nothing_while_the_store_is_down() {
    let (key, store, effects, _) = on_faulty();
    let work = async {
        let fingerprint = key.once.inspect(key.id).await?.unwrap().fingerprint;
        Planted::new(key.id, fingerprint).running(&store.inner, crate::HOUR).await;
        effects.at_most_once("mail").await.unwrap_err();
        store.fail("complete", Fault::Refuse);
        Ok(0)
    };
    assert!(matches!(refusal(key.run(work).await), Error::InProgress) && effects.all().is_empty());
    store.heal();
}

#[tokio::test]
async fn an_abandoned_takeover_leaves_the_key_bound_to_its_input() {
    let (key, store, effects, _) = on_faulty();
    Planted::new(key.id, once::Fingerprint::of_value(&0).unwrap()).running(&store, millis(0)).await;
    store.fail("take_over", Fault::StallReply);
    assert!(matches!(refusal(key.run(effects.step("a")).await), Error::Store(_)));
    store.heal();
    key.once.drain().await;
    assert!(matches!(refusal(key.run_with(1, effects.step("a")).await), Error::Mismatch));
    assert_eq!(key.run(effects.step("a")).await.unwrap(), 1);
}

#[tokio::test]
async fn a_takeover_that_cannot_read_the_journal_puts_the_key_back() {
    let (key, store, effects, _) = on_faulty();
    key.fail_after(effects.at_most_once("mail")).await;
    let mut reads = [None, Some(Fault::Refuse)].into_iter();
    store.plan(move |call| (call == "read").then(|| reads.next()).flatten().flatten());
    assert!(matches!(refusal(key.run(effects.at_most_once("mail")).await), Error::Store(_)));
    key.once.drain().await;
    let report = key.once.describe(key.id).await.unwrap().unwrap();
    assert!(matches!(report.state, once::store::State::Suspended(_)) && report.attempts == Some(1), "{report:?}");
    assert_eq!(key.run(effects.at_most_once("mail")).await.unwrap(), 1);
}
