//! A rejection that needs an operator names its record, in the body and in the log.

use axum::extract::State;
use axum::{Router, routing};
use once::store::MemoryStore;
use once::{Fingerprint, IdempotencyLayer, Namespace, OnInterrupt, Once, RecordId, idempotent, step_at_most_once};
use once_tests::{Call, Front, Logs, Planted, Target, on_both_fronts, post};

use crate::steps::{Failure, Outcome};

on_both_fronts! {
    on_an_instance_that_did_not_run_the_work,
    for_a_step,
}

async fn assert_names(call: Call, app: impl Into<Target>, code: &str, id: RecordId) {
    let logs = Logs::default();
    let answer = logs.capture(call.to(app)).await;
    answer.assert_problem(500, code);
    assert_eq!(answer.json()["instance"], id.to_string());
    assert_eq!(logs.count(&format!("needs an operator id={id}")), 1, "{}", logs.text());
}

async fn on_an_instance_that_did_not_run_the_work(front: Front) {
    let store = MemoryStore::new();
    let builder = || Once::builder().store(store.clone()).on_interrupt(OnInterrupt::Hold).max_response(4);
    let first = front.scripted(builder(), async |run, _| match run {
        1 => panic!("interrupted"),
        2 => ([("content-type", "text/plain")], "too large"),
        _ => ([("content-type", "text/event-stream")], ""),
    });
    let other = front.app(builder());
    for code in ["idempotency_outcome_unknown", "idempotency_response_too_large", "idempotency_response_not_replayable"]
    {
        let _ = post("/").key(code).spawn(&first).await;
        assert_names(post("/").key(code), &other, code, front.id(code)).await;
        assert_eq!(post("/").key(code).body("other").to(&other).await.json().get("instance"), None);
    }
    let fingerprint = Fingerprint::of_request(&axum::http::Method::POST, &"/".parse().unwrap(), None, b"");
    let damaged = Planted::new(front.id("damaged"), fingerprint).completed(&store, b"damaged").await;
    assert_names(post("/").key("damaged"), &other, "idempotency_record_unreadable", damaged.id).await;
    assert_eq!(other.work.runs(), 0);
}

async fn uncertain() -> Outcome<()> {
    step_at_most_once("mail", async |_| Err(Failure::Own)).await
}

async fn for_a_step(front: Front) {
    let app = front.scripted(Once::builder(), async |_, _| uncertain().await);
    post("/").key("k").to(&app).await;
    assert_names(post("/").key("k"), &app, "idempotency_outcome_unknown", front.id("k")).await;
}

#[tokio::test]
async fn for_a_function_that_a_guarded_handler_calls() {
    async fn plain(State(once): State<Once>) -> Outcome<()> {
        once.operation("notify").execute("message", &(), uncertain).await
    }
    #[idempotent(once = state.0)]
    async fn annotated(state: State<Once>) -> Outcome<()> {
        plain(state).await
    }
    let once = Once::builder().build().unwrap();
    let app = Router::new()
        .route("/layered", routing::post(plain))
        .layer(IdempotencyLayer::new(once.clone()))
        .route("/plain", routing::post(plain))
        .route("/annotated", routing::post(annotated))
        .with_state(once);
    post("/plain").to(&app).await;
    assert_eq!(post("/plain").to(&app).await.json().get("instance"), None);
    let id = RecordId::new(Namespace::Function("notify"), None, "message");
    for (path, front) in [("/layered", Front::Layer), ("/annotated", Front::Attribute)] {
        for (call, own) in [(post(path), None), (post(path).key("k"), Some(front.id("k").to_string()))] {
            let logs = Logs::default();
            let answer = logs.capture(call.to(&app)).await;
            answer.assert_problem(500, "idempotency_outcome_unknown");
            assert_eq!(answer.json()["instance"].as_str(), own.as_deref());
            assert_eq!(logs.count(&format!("needs an operator id={id}")), 1, "{}", logs.text());
        }
    }
}
