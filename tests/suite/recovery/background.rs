//! `background`: a handler answers 202, and works afterwards.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json, Router, routing};
use once::admin::StoredResult;
use once::{Namespace, Once, RecordId, Status, idempotent};
use once_tests::{AnyStore, Events, Fault, eventually, on_every_store, post};
use serde::{Deserialize, Serialize};

use super::{Shop, on_a_manual_clock};
use crate::HOUR;

on_every_store! {
    a_request_gets_202_until_its_work_is_done_within_recoverys_limit,
}

#[derive(Serialize, Deserialize)]
struct Event {
    id: String,
    failures: u32,
}

#[idempotent(name = "webhook", key_from = event.id, fingerprint = (), background, max_attempts = 3)]
async fn webhook(State(shop): State<Shop>, Json(event): Json<Event>) -> Result<String, StatusCode> {
    shop.gate.run().await;
    (once::attempt().number() > event.failures).then_some(event.id).ok_or(StatusCode::BAD_GATEWAY)
}

#[idempotent(name = "report", background)]
async fn report(State(shop): State<Shop>, title: String) -> String {
    format!("{title} {}", shop.gate.run().await)
}

fn app(once: &Once, shop: &Shop) -> (Router, once::recovery::Recovery) {
    let routes = Router::new().route("/", routing::post(webhook)).route("/report", routing::post(report));
    let recovery = once.recovery().only(["webhook", "report"]).provide(shop.clone());
    (routes.layer(Extension(once.clone())).with_state(shop.clone()), recovery)
}

fn event(id: &str, failures: u32) -> once_tests::Call {
    post("/").json(serde_json::json!({ "id": id, "failures": failures }))
}

async fn a_request_gets_202_until_its_work_is_done_within_recoverys_limit(store: &AnyStore) {
    let (shop, events) = (Shop::default(), Events::default());
    let once = store.builder().observer(events.clone()).build().unwrap();
    let (app, recovery) = app(&once, &shop);
    recovery.concurrency(1).allow_loss().start().unwrap();
    shop.gate.hold();
    for id in ["a", "b", "a", "b"] {
        let answer = event(id, 0).to(&app).await;
        assert!(answer.status == 202 && answer.headers["retry-after"] == "1");
        shop.gate.started(1).await;
    }
    assert_eq!(shop.gate.runs(), 1);
    shop.gate.open();
    for id in ["a", "b"] {
        let answer = async || Some(event(id, 0).to(&app).await).filter(|answer| answer.status != 202);
        eventually("the work is done", answer).await.assert_replay(id);
    }
    once.shutdown().await;
    assert_eq!((shop.gate.runs(), events.count("recovered")), (2, 1));
}

#[tokio::test]
async fn every_failure_is_tried_again_until_the_key_is_parked() {
    let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
    let once = builder().build().unwrap();
    let (app, recovery) = app(&once, &shop);
    let (recovery, mut attempts) = (recovery.manual().unwrap(), Vec::new());
    for _ in 0..3 {
        for (id, failures) in [("late", 2), ("never", 9)] {
            assert_eq!(event(id, failures).to(&app).await.status, 202);
        }
        attempts.push(recovery.run_due().await.unwrap());
        clock.advance(HOUR);
    }
    event("late", 2).to(&app).await.assert_replay("late");
    event("never", 9).to(&app).await.assert_problem(500, "idempotency_outcome_unknown");
    assert_eq!((attempts, recovery.run_due().await.unwrap(), shop.gate.runs()), (vec![2, 2, 2], 0, 6));
}

#[tokio::test]
async fn a_request_without_a_key_is_given_one_for_its_status() {
    let (once, shop) = (Once::builder().build().unwrap(), Shop::default());
    let (app, recovery) = app(&once, &shop);
    assert_eq!(post("/report").to(&app).await.status, 500, "nothing would run it");
    let recovery = recovery.manual().unwrap();
    let accepted = post("/report").body("sales").to(&app).await;
    let key = accepted.headers["idempotency-key"].to_str().unwrap();
    let id = RecordId::new(Namespace::Handlers, None, key);
    assert_eq!(accepted.headers["retry-after"], "1");
    assert!(accepted.status == 202 && matches!(once.status(id).await, Ok(Status::Unfinished)));
    assert_eq!(recovery.run_due().await.unwrap(), 1);
    assert!(matches!(once.status(id).await, Ok(Status::Complete(StoredResult::Response(_)))));
    post("/report").key(key).body("sales").to(&app).await.assert_replay("sales 1");
}

#[tokio::test]
async fn no_202_is_given_unless_the_input_is_saved() {
    for (fault, is_saved) in [(Fault::Refuse, false), (Fault::LoseReply, true)] {
        let ((builder, _, store), shop) = (on_a_manual_clock(), Shop::default());
        let once = builder().build().unwrap();
        let (app, recovery) = app(&once, &shop);
        let recovery = recovery.manual().unwrap();
        store.fail("claim", fault);
        event("a", 0).to(&app).await.assert_problem(503, "idempotency_store_unavailable");
        store.heal();
        assert_eq!(recovery.run_due().await.unwrap(), usize::from(is_saved));
        event("a", 0).to(&app).await;
        recovery.run_due().await.unwrap();
        event("a", 0).to(&app).await.assert_replay("a");
        assert_eq!(shop.gate.runs(), 1);
    }
}

#[idempotent(name = "waited", recover)]
async fn waited(State(shop): State<Shop>) -> String {
    shop.gate.answer().await
}

#[idempotent(name = "unwaited", background)]
async fn unwaited(State(shop): State<Shop>) -> String {
    shop.gate.answer().await
}

#[tokio::test]
async fn a_shutdown_waits_for_a_claim_in_flight_of_work_that_recovers() {
    for handler in [routing::post(waited), routing::post(unwaited)] {
        let ((builder, _, store), shop) = (on_a_manual_clock(), Shop::default());
        let once = builder().store_timeout(HOUR).build().unwrap();
        once.recovery().only(["waited", "unwaited"]).provide(shop.clone()).start().unwrap();
        let app = Router::new().route("/", handler).layer(Extension(once.clone())).with_state(shop.clone());
        crate::shutdown::assert_waits(&app, &once, &store, &shop.gate).await;
    }
}
