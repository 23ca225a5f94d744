//! A 202, or a 5xx from work with `recover`, is a promise that the work will be done.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json, Router, routing};
use futures_util::FutureExt;
use once::recovery::Recovery;
use once::store::{SqliteStore, State as KeyState};
use once::{Compare, Namespace, Once, RecordId, idempotent};
use once_tests::{AnyStore, Call, Events, Fault, Logs, on_every_store, post};
use serde::{Deserialize, Serialize};

use super::{Job, Shop, on_a_manual_clock};
use crate::steps::refusal;
use crate::{HOUR, millis};

on_every_store! {
    a_queued_key_is_saved_by_one_write_and_has_all_its_attempts_left,
}

#[idempotent(name = "accepted::export", background)]
async fn export(State(shop): State<Shop>, Json(name): Json<String>) -> StatusCode {
    shop.gate.run().await;
    let fails = name == "fails";
    match shop.effects.step(&name).await {
        Ok(_) if !fails => StatusCode::OK,
        _ => StatusCode::BAD_GATEWAY,
    }
}

#[derive(Serialize, Deserialize)]
struct Event {
    id: String,
}

/// The order that the event is about arrives after the first attempt.
#[idempotent(name = "accepted::paid", key_from = event.id, scope = "bank", fingerprint = (), background)]
async fn paid(State(shop): State<Shop>, Json(event): Json<Event>) -> Result<String, StatusCode> {
    (shop.gate.run().await > 1).then_some(event.id).ok_or(StatusCode::NOT_FOUND)
}

#[idempotent(name = "accepted::picky", key_from = event.id, background, store_if = once::http::is_final)]
async fn picky(State(shop): State<Shop>, Json(event): Json<Event>) -> StatusCode {
    shop.gate.run().await;
    StatusCode::NOT_FOUND
}

#[idempotent(name = "accepted::inline", key_from = event.id)]
async fn inline(State(shop): State<Shop>, Json(event): Json<Event>) -> String {
    shop.gate.answer().await
}

#[idempotent(name = "accepted::brief", key_from = event.id, ttl = "1h")]
async fn brief(State(shop): State<Shop>, Json(event): Json<Event>) -> String {
    shop.gate.answer().await
}

#[idempotent(name = "accepted::charge", recover)]
async fn charge(State(shop): State<Shop>) -> Result<String, StatusCode> {
    shop.fail_once("ship".into()).await.map_err(|_| StatusCode::BAD_GATEWAY)
}

fn app(once: &Once, shop: &Shop) -> (Router, Recovery) {
    let routes = Router::new()
        .route("/export", routing::post(export))
        .route("/paid", routing::post(paid))
        .route("/picky", routing::post(picky))
        .route("/inline", routing::post(inline))
        .route("/brief", routing::post(brief))
        .route("/charge", routing::any(charge));
    let names = ["export", "paid", "picky", "charge"].map(|name| format!("accepted::{name}"));
    (routes.layer(Extension(once.clone())).with_state(shop.clone()), once.recovery().only(names).provide(shop.clone()))
}

fn order(name: impl ToString) -> Call {
    let name = name.to_string();
    post("/export").key(&name).json(format!("{name:?}"))
}

fn event(path: &str) -> Call {
    post(path).json(r#"{"id": "evt_1"}"#)
}

#[tokio::test]
async fn background_work_is_refused_on_a_store_that_ends_with_its_process() {
    let in_memory = SqliteStore::new(sqlx::SqlitePool::connect("sqlite::memory:").await.unwrap());
    in_memory.migrate().await.unwrap();
    for builder in [Once::builder(), Once::builder().store(in_memory)] {
        let (once, shop) = (builder.build().unwrap(), Shop::default());
        let (app, recovery) = app(&once, &shop);
        let error = recovery.start().unwrap_err().to_string();
        assert!(["accepted::export", "SqliteStore", "allow_loss()"].iter().all(|it| error.contains(it)), "{error}");

        // Leaving the work out does not get it accepted either.
        once.recovery().only(["accepted::charge"]).provide(shop.clone()).start().unwrap();
        order("a").to(&app).await.assert_problem(500, "idempotency_misconfigured");
        assert_eq!(shop.gate.runs(), 0);
    }
}

#[tokio::test]
async fn with_allow_loss_a_shutdown_runs_the_queue_to_its_end_and_logs_what_it_leaves() {
    let (once, shop, logs) = (Once::builder().build().unwrap(), Shop::default(), Logs::default());
    let (app, recovery) = app(&once, &shop);
    recovery.allow_loss().start().unwrap();
    shop.gate.hold();
    for name in (0..200).map(|number| number.to_string()).chain(["fails".into()]) {
        assert_eq!(order(name).to(&app).await.status, 202);
    }
    let mut shutdown = Box::pin(logs.capture(once.shutdown()));
    assert!((&mut shutdown).now_or_never().is_none());
    shop.gate.open();
    shutdown.await;
    assert_eq!(shop.effects.all().len(), 201);
    let left = RecordId::new(Namespace::Handlers, None, "fails");
    assert_eq!([logs.count("is lost with this process"), logs.count(&left.to_string())], [1, 1]);
}

async fn a_queued_key_is_saved_by_one_write_and_has_all_its_attempts_left(store: &AnyStore) {
    let (shop, events) = (Shop::default(), Events::default());
    let once = store.builder().max_attempts(1).observer(events.clone()).build().unwrap();
    let (app, recovery) = app(&once, &shop);
    let recovery = recovery.manual().unwrap();
    for name in 0..20 {
        assert_eq!(order(name).to(&app).await.status, 202);
        // If the process died now, this is what another would find.
        let key = once.describe(RecordId::new(Namespace::Handlers, None, &name.to_string())).await.unwrap().unwrap();
        assert!(matches!(key.state, KeyState::Suspended(_)) && key.attempts == Some(0), "{key:?}");
    }
    assert!(once.drain().now_or_never().is_some() || store.shared.is_some());
    assert_eq!(["claim", "suspend", "acquired"].map(|name| events.count(name)), [20, 0, 20]);
    assert_eq!((recovery.run_due().await.unwrap(), shop.effects.all().len()), (20, 20));
}

#[tokio::test]
async fn time_in_the_queue_does_not_count_towards_resume_within() {
    let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
    let once = builder().resume_within(HOUR).build().unwrap();
    let (app, recovery) = app(&once, &shop);
    let recovery = recovery.manual().unwrap();
    assert_eq!(order("fails").to(&app).await.status, 202);
    clock.advance(HOUR * 5);
    assert_eq!(order("fails").to(&app).await.status, 202);
    let mut attempts = Vec::new();
    for _ in 0..3 {
        attempts.push(recovery.run_due().await.unwrap());
        clock.advance(HOUR * 2 / 3);
    }
    assert_eq!((attempts, shop.effects.all().len()), (vec![1, 1, 0], 1));
}

#[tokio::test]
async fn a_queued_keys_retry_is_accepted_under_an_older_fingerprint() {
    let ((builder, ..), shop) = (on_a_manual_clock(), Shop::default());
    let [(old, _), (new, recovery)] = [Compare::Bytes, Compare::Content].map(|compare| {
        let (app, recovery) = app(&builder().compare(compare).max_attempts(1).build().unwrap(), &shop);
        (app, recovery.manual().unwrap())
    });
    assert_eq!([order("a").to(&old).await.status, order("a").to(&new).await.status], [202, 202]);
    assert_eq!((recovery.run_due().await.unwrap(), shop.effects.all().len()), (1, 1));
    order("a").to(&new).await.assert_replay("");
}

#[tokio::test]
async fn a_handler_with_recover_requires_a_key_under_any_method() {
    for method in ["POST", "GET"] {
        let (once, shop) = (Once::builder().build().unwrap(), Shop::default());
        let (app, _) = app(&once, &shop);
        post("/charge").method(method).to(&app).await.assert_problem(400, "idempotency_key_missing");
        assert!(shop.effects.all().is_empty());
        for status in [502, 200, 200] {
            assert_eq!(post("/charge").method(method).key("k").to(&app).await.status, status);
        }
        assert_eq!(shop.effects.all(), ["charge", "ship"]);
    }
}

#[tokio::test]
async fn fail_open_does_not_apply_to_work_that_recovers() {
    let ((builder, _, store), shop, job) = (on_a_manual_clock(), Shop::default(), Job::checkout());
    let builder = || builder().fail_open(true).store_timeout(millis(50));
    let (app, recovery) = app(&builder().build().unwrap(), &shop);
    let recovery = recovery.manual().unwrap();
    store.fail("claim", Fault::StallReply);
    for call in [order("a"), post("/charge").key("k")] {
        call.to(&app).await.assert_problem(503, "idempotency_store_unavailable");
    }
    assert!(refusal(job.on(builder()).call().await).is_retryable());
    assert!(shop.effects.all().is_empty() && job.effects().is_empty());
    store.heal();
    recovery.run_due().await.unwrap();
    assert_eq!(shop.effects.all(), ["a"]);
}

#[tokio::test]
async fn a_background_webhook_that_answers_4xx_is_tried_again_unless_its_store_if_says_otherwise() {
    for (path, attempts, status) in [("/paid", [1, 1, 0], 200), ("/picky", [1, 0, 0], 404)] {
        let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
        let (app, recovery) = app(&builder().build().unwrap(), &shop);
        let recovery = recovery.manual().unwrap();
        assert_eq!(event(path).to(&app).await.status, 202);
        for expected in attempts {
            assert_eq!(recovery.run_due().await.unwrap(), expected, "{path}");
            clock.advance(HOUR);
        }
        assert_eq!(event(path).to(&app).await.status, status);
    }
}

#[tokio::test]
async fn an_event_replays_for_seven_days_unless_a_ttl_is_set() {
    let day = HOUR * 24;
    for (path, builders_ttl, ttl) in [("/inline", None, day * 7), ("/inline", Some(day), day), ("/brief", None, HOUR)] {
        let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
        let builder = builders_ttl.into_iter().fold(builder(), |builder, ttl: Duration| builder.ttl(ttl));
        let (app, _) = app(&builder.build().unwrap(), &shop);
        event(path).to(&app).await.assert_ran("run 1");
        clock.advance(ttl - millis(1));
        event(path).to(&app).await.assert_replay("run 1");
        clock.advance(millis(1));
        event(path).to(&app).await.assert_ran("run 2");
    }
}

#[tokio::test]
async fn a_recovered_event_replays_for_seven_days_to_a_sender_with_a_new_token() {
    let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
    let (app, recovery) = app(&builder().build().unwrap(), &shop);
    let recovery = recovery.manual().unwrap();
    for token in ["Bearer 1", "Bearer 2"] {
        assert_eq!(event("/paid").header("authorization", token).to(&app).await.status, 202);
        recovery.run_due().await.unwrap();
        clock.advance(HOUR);
    }
    clock.advance(HOUR * 24 * 6);
    event("/paid").header("authorization", "Bearer 3").to(&app).await.assert_replay("evt_1");
    assert_eq!(shop.gate.runs(), 2);
}

#[test]
#[ignore = "needs a server: run scripts/test-all"]
fn a_flood_leaves_memory_flat_and_every_job_that_got_a_202_runs_after_a_kill() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_flood")).args(["--seconds", "12"]).output().unwrap();
    println!("{}", String::from_utf8_lossy(&output.stdout));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn a_shutdown_gives_each_key_one_attempt_though_it_is_due_again_by_then() {
    let clock = once::store::ManualClock::new();
    let once = Once::builder().store(once::store::MemoryStore::builder().clock(clock.clone()).build()).build().unwrap();
    let (work, passing) = (once_tests::Work::default(), clock.clone());
    let runs = work.clone();
    // Each attempt takes so long that the other key is due when it ends.
    let slow = move |(): ()| {
        let (runs, clock) = (runs.clone(), passing.clone());
        once::step("call", async move |_| {
            runs.run().await;
            clock.advance(crate::HOUR / 6);
            Err::<(), _>(once::Error::InvalidScope)
        })
    };
    let job = once.operation("slow").recover(slow).unwrap();
    for key in ["a", "b"] {
        job.execute(key, ()).await.unwrap_err();
    }
    once.recovery().only(["slow"]).concurrency(1).start().unwrap();
    once.shutdown().await;
    assert_eq!(work.runs(), 4);
}
