//! Steps on a store that fails, stalls, repeats calls, or keeps no journals.

use once::store::{Claim, ClaimOutcome, Entry, MemoryStore, Store, StoreError};
use once::{Error, OnInterrupt, Once, RecordId, step_at_most_once};
use once_tests::{Events, Fault, Faulty, Kind, Opened, Server, Sql, Work, on_stores, with_sql};

use super::{Effects, Key, assert_misuse, refusal};
use crate::millis;

fn on_faulty() -> (Key, Faulty, Effects, Events) {
    let (store, events) = (Faulty::default(), Events::default());
    let once = Once::builder().store(store.clone()).store_timeout(millis(200)).observer(events.clone());
    (Key::new(once.build()), store, Effects::default(), events)
}

#[tokio::test]
async fn a_first_attempt_writes_once_for_a_step_twice_for_at_most_once_and_reads_nothing() {
    let (key, _, effects, events) = on_faulty();
    let calls = || ["claim", "append", "journal", "renew", "complete"].map(|call| events.count(call));
    key.run(async { effects.add("no steps") }).await.unwrap();
    assert_eq!(calls(), [1, 0, 0, 0, 1]);
    for round in 1..=2 {
        let key = Key::new(Ok(key.once.clone()));
        key.run(async { effects.step("a").await.and(effects.at_most_once("b").await) }).await.unwrap();
        // The one read is the instance's check that the store keeps journals.
        assert_eq!(calls(), [1 + round, 3 * round, 1, 0, 1 + round]);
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
    let faults = [Fault::LoseReply, Fault::StallReply, Fault::Repeat].map(|fault| ("claim", fault));
    for (call, fault) in faults.into_iter().chain([("journal", Fault::Refuse), ("suspend", Fault::LoseReply)]) {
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
async fn a_caller_that_leaves_while_held_work_is_noted_leaves_its_key_free() {
    let (key, store, effects, events) = on_faulty();
    let key =
        key.on(Once::builder().store(store.clone()).on_interrupt(OnInterrupt::Hold).observer(events.clone()).build());
    store.fail("append", Fault::Stall);
    tokio::select! {
        _ = key.run(async { effects.add("never") }) => unreachable!(),
        () = events.seen("claim", 1) => store.heal(),
    }
    key.once.drain().await;
    assert_eq!(key.run(async { effects.add("retry") }).await.unwrap(), 1);
}

#[tokio::test]
async fn a_damaged_journal_runs_no_step() {
    let (key, store, effects, _) = on_faulty();
    key.fail_after(effects.step("a")).await;
    let fingerprint = key.once.inspect(key.id).await.unwrap().unwrap().fingerprint;
    let claim = Claim::new(key.id, fingerprint, crate::HOUR, crate::HOUR);
    store.claim(&claim).await.unwrap();
    assert!(store.append(&claim, 9, b"damaged").await.unwrap());
    store.suspend(&claim).await.unwrap();
    for name in ["a", "b"] {
        assert!(matches!(refusal(key.run(effects.step(name)).await), Error::RecordUnreadable));
    }
    assert_eq!(effects.all(), ["a"]);
}

/// Has only the methods of the first release.
pub(crate) struct Older(pub(crate) MemoryStore);

impl Store for Older {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        self.0.claim(claim).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.0.renew(claim).await
    }

    async fn complete(&self, claim: &Claim, record: &[u8]) -> Result<bool, StoreError> {
        self.0.complete(claim, record).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.0.release(claim).await
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.0.lookup(id).await
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        self.0.remove(id).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_without_journals_keeps_its_contract_and_refuses_steps_by_name() {
    once::testing::check_store(Older(MemoryStore::new())).await.unwrap();
    let once = Once::builder().store(Older(MemoryStore::new())).on_interrupt(OnInterrupt::Hold);
    let (key, effects) = (Key::new(once.build()), Effects::default());
    assert_misuse(key.run(effects.step("a")).await, &["Store::journal"]);
    assert_eq!(key.run(async { effects.add("no steps") }).await.unwrap(), 1);
}

on_stores! {
    an_unmigrated_database_refuses_only_steps: postgres, mysql, sqlite;
    no_entry_outlasts_its_key_and_a_sweep: postgres, mysql, sqlite;
}

async fn an_unmigrated_database_refuses_only_steps(kind: Kind) {
    let (server, effects) = (Server::start(kind).await, Effects::default());
    let schema = format!("{}/golden/v1/{}.sql", env!("CARGO_MANIFEST_DIR"), format!("{kind:?}").to_lowercase());
    Sql::connect(&server.url()).await.run(&std::fs::read_to_string(schema).unwrap()).await;
    let store = Opened::unmigrated(&server.url(), 2).await;
    let key = Key::new(store.builder().on_interrupt(OnInterrupt::Hold).build());
    let others: Vec<_> = (0..8).map(|_| Key::new(Ok(key.once.clone()))).collect();
    futures_util::future::try_join_all(others.iter().map(|key| key.run(async { Ok(0) }))).await.unwrap();
    assert!(key.once.forget(others[0].id).await.unwrap() && key.once.sweep().await.unwrap() == 0);
    assert_misuse(key.run(effects.step("a")).await, &["migrate()"]);

    // Another instance migrates.
    with_sql!(Opened::unmigrated(&server.url(), 1).await, |store, _| store.migrate().await.unwrap());
    assert_eq!(key.run(effects.step("a")).await.unwrap(), 1);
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
    assert_eq!(entries().await, 2);
    sql.run("UPDATE once_records SET expires_at = 0").await;
    held.sweep().await.unwrap();
    assert_eq!(entries().await, 0);
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_user_that_may_not_create_the_journal_still_starts() {
    let (server, effects) = (Server::start(Kind::Postgres).await, Effects::default());
    let grant = "CREATE ROLE app; GRANT ALL ON once_records TO app";
    Sql::connect(&server.url()).await.run(&format!("{}{grant}", include_str!("../../golden/v1/postgres.sql"))).await;
    let key = Key::new(Opened::new(&(server.url() + "?options[role]=app"), 1).await.builder().build());
    assert_misuse(key.run(effects.step("a")).await, &["migrate()"]);
    // A table that it may only read is no better than none.
    let read_only =
        format!("{}GRANT SELECT ON once_records_journal TO app", include_str!("../../golden/v2/postgres.sql"));
    Sql::connect(&server.url()).await.run(&read_only).await;
    assert_misuse(key.run(effects.step("a")).await, &["grant"]);
    assert_eq!(key.run(async { effects.add("no steps") }).await.unwrap(), 1);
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
    assert_misuse(under("a}b").run(effects.step("a")).await, &["prefix"]);
    let keys: usize = server
        .tell_redis("DBSIZE")
        .await
        .iter()
        .map(|size| size.trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().unwrap())
        .sum();
    assert_eq!((effects.all().len(), keys), (3, 3));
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
            store.inner.remove(&key.id).await.unwrap();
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
        store.inner.remove(&key.id).await.unwrap();
        store.inner.claim(&Claim::new(key.id, fingerprint, crate::HOUR, crate::HOUR)).await.unwrap();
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
    let dead = Claim::new(key.id, once::Fingerprint::of_value(&0).unwrap(), millis(0), crate::HOUR);
    store.claim(&dead).await.unwrap();
    store.fail("claim", Fault::StallReply);
    assert!(matches!(refusal(key.run(effects.step("a")).await), Error::Store(_)));
    store.heal();
    key.once.drain().await;
    assert!(matches!(refusal(key.run_with(1, effects.step("a")).await), Error::Mismatch));
    assert_eq!(key.run(effects.step("a")).await.unwrap(), 1);
}

#[tokio::test]
async fn a_claim_whose_outcome_is_unknown_is_not_released_while_the_journal_cannot_be_read() {
    let (key, store, effects, events) = on_faulty();
    key.fail_after(effects.at_most_once("mail")).await;
    store.plan(|call| {
        [("claim", Fault::LoseReply), ("journal", Fault::Refuse)]
            .iter()
            .find(|(name, _)| *name == call)
            .map(|(_, fault)| *fault)
    });
    key.run(effects.at_most_once("mail")).await.unwrap_err();
    events.seen("journal", 3).await;
    store.heal();
    key.once.drain().await;
    assert_eq!(key.run(effects.at_most_once("mail")).await.unwrap(), 1);
}
