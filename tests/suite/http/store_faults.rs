//! A store that is down, slow, full or wrong.

use once::Once;
use once::store::{ManualClock, MemoryStore};
use once_tests::{Fault, Faulty, Front, Planted, on_both_fronts, post};

use crate::{HOUR, millis};

const UNAVAILABLE: &str = "idempotency_store_unavailable";

on_both_fronts! {
    a_failed_claim_is_a_503_and_is_not_left_behind,
    fail_open_runs_unguarded_while_the_store_is_down,
    a_failed_completion_delivers_the_response_and_is_retried,
    an_owner_that_was_replaced_is_refused_and_reported,
    a_retry_never_takes_over_from_work_that_still_runs_in_its_own_instance,
    an_unreadable_record_is_a_500_even_under_fail_open,
    a_full_memory_store_replays_old_keys_and_refuses_new_ones,
}

async fn a_failed_claim_is_a_503_and_is_not_left_behind(front: Front) {
    for fault in [Fault::Refuse, Fault::LoseReply, Fault::Stall] {
        let store = Faulty::default();
        let app = front.app(Once::builder().store(store.clone()).store_timeout(millis(20)).lease(HOUR));
        store.fail("claim", fault);
        let answer = post("/").key("k").to(&app).await;
        answer.assert_problem(503, UNAVAILABLE);
        assert!(answer.headers["retry-after"] == "1" && !answer.text().contains("secret-host"));

        store.heal();
        app.once.drain().await;
        post("/").key("k").to(&app).await.assert_ran("run 1");
    }
}

async fn fail_open_runs_unguarded_while_the_store_is_down(front: Front) {
    let store = Faulty::default();
    let app = front.app(Once::builder().store(store.clone()).fail_open(true));
    store.fail("claim", Fault::Refuse);
    post("/").key("k").to(&app).await.assert_ran("run 1");
    post("/").key("k").to(&app).await.assert_ran("run 2");
    assert_eq!(app.events.count("failed_open"), 2);
}

async fn a_failed_completion_delivers_the_response_and_is_retried(front: Front) {
    for fault in [Fault::Refuse, Fault::Stall] {
        let clock = ManualClock::new();
        let store = Faulty::over(MemoryStore::builder().clock(clock.clone()).build());
        let app = front.app(Once::builder().store(store.clone()).store_timeout(millis(20)).lease(millis(60)));
        store.fail("complete", fault);
        post("/").key("k").to(&app).await.assert_ran("run 1");
        assert_eq!(app.events.count("completion_failed"), 1);

        // The claim is renewed for as long as the write fails.
        clock.advance(HOUR);
        app.events.seen("renew", app.events.count("renew") + 2).await;
        post("/").key("k").to(&app).await.assert_problem(409, "idempotency_in_progress");

        store.heal();
        app.once.drain().await;
        post("/").key("k").to(&app).await.assert_replay("run 1");
    }
}

async fn an_owner_that_was_replaced_is_refused_and_reported(front: Front) {
    let clock = ManualClock::new();
    let store = Faulty::over(MemoryStore::builder().clock(clock.clone()).build());
    let old = front.scripted(Once::builder().store(store.clone()).lease(HOUR), async |_, _| "old");
    let new = front.scripted(Once::builder().store(store).lease(HOUR), async |_, _| "new");
    old.work.hold();
    let first = post("/").key("k").spawn(&old);
    old.work.started(1).await;
    clock.advance(HOUR);
    post("/").key("k").to(&new).await.assert_ran("new");

    old.work.open();
    first.await.unwrap().assert_ran("old");
    post("/").key("k").to(&old).await.assert_replay("new");
    assert_eq!((old.events.count("lease_lost"), new.events.count("takeover")), (1, 1));
}

async fn an_unreadable_record_is_a_500_even_under_fail_open(front: Front) {
    let store = MemoryStore::new();
    let app = front.app(Once::builder().store(store.clone()).fail_open(true));
    let fingerprint = once::Fingerprint::of_request(&axum::http::Method::POST, &"/".parse().unwrap(), None, b"");
    Planted::new(front.id("k"), fingerprint).completed(&store, b"not a record").await;
    post("/").key("k").to(&app).await.assert_problem(500, "idempotency_record_unreadable");
    assert_eq!(app.work.runs(), 0);
}

async fn a_full_memory_store_replays_old_keys_and_refuses_new_ones(front: Front) {
    let app = front.app(Once::builder().store(MemoryStore::builder().max_bytes(20_000).build()));
    let mut statuses = Vec::new();
    for key in 0..200 {
        statuses.push(post("/").key(key.to_string()).to(&app).await.status);
    }
    let stored = app.work.runs();
    assert!(stored > 10 && statuses == [vec![200; stored], vec![503; 200 - stored]].concat());
    for key in 0..stored {
        post("/").key(key.to_string()).to(&app).await.assert_replay(&format!("run {}", key + 1));
    }
}

async fn a_retry_never_takes_over_from_work_that_still_runs_in_its_own_instance(front: Front) {
    let clock = ManualClock::new();
    let store = Faulty::over(MemoryStore::builder().clock(clock.clone()).build());
    let app = front.app(Once::builder().store(store).lease(HOUR));
    app.work.hold();
    let first = post("/").key("k").spawn(&app);
    app.work.started(1).await;
    clock.advance(HOUR);
    tokio::select! {
        retry = post("/").key("k").spawn(&app) => retry.unwrap().assert_problem(409, "idempotency_in_progress"),
        () = app.work.started(2) => panic!("the retry took over"),
    };
    app.work.open();
    first.await.unwrap().assert_ran("run 1");
}
