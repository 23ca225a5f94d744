//! Handlers whose key is in their arguments.

use axum::extract::{FromRequest, Path, Query, Request, State};
use axum::http::StatusCode;
use axum::{Extension, Form, Json, Router, routing};
use once::{Error, Namespace, Once, RecordId, idempotent, step_at_most_once};
use once_tests::{Work, post, serve};
use serde::Deserialize;

#[derive(Deserialize)]
struct Event {
    id: String,
}

struct Verified(Event);

impl<S: Send + Sync> FromRequest<S> for Verified {
    type Rejection = StatusCode;

    async fn from_request(request: Request, state: &S) -> Result<Self, StatusCode> {
        let is_signed = request.headers().get("x-signature").is_some_and(|signature| signature != "forged");
        let event = Json::from_request(request, state).await.ok().filter(|_| is_signed);
        event.map(|Json(event)| Self(event)).ok_or(StatusCode::BAD_REQUEST)
    }
}

#[idempotent(name = "key_from::webhook", key_from = event.id, fingerprint = ())]
async fn webhook(State(work): State<Work>, Verified(event): Verified) -> Result<String, Error> {
    step_at_most_once("mail", async |_| Ok(work.answer().await)).await
}

#[idempotent(require_key, header = "X-Other")]
mod block {
    use super::*;

    #[idempotent(key_from = form.id)]
    pub async fn form(State(work): State<Work>, Form(form): Form<Event>) -> String {
        work.answer().await
    }

    #[idempotent(key_from = query.id, scope = shop)]
    pub async fn callback(Path(shop): Path<String>, query: Query<Event>, State(work): State<Work>) -> String {
        work.answer().await
    }
}

fn app(work: &Work) -> (Router, Once) {
    let once = Once::builder().build().unwrap();
    let routes = Router::new()
        .route("/webhook", routing::post(webhook))
        .route("/form", routing::post(block::form))
        .route("/callback/{shop}", routing::get(block::callback));
    (routes.layer(Extension(once.clone())).with_state(work.clone()), once)
}

fn delivery(signature: &str, body: &str) -> once_tests::Call {
    post("/webhook").header("x-signature", signature).json(body)
}

#[tokio::test]
async fn a_forgery_neither_takes_an_events_key_nor_gets_its_replay() {
    let (app, once) = app(&Work::default());
    let forged = async || delivery("forged", r#"{"id": "evt_1"}"#).to(&app).await.status;
    assert_eq!(forged().await, 400);
    delivery("t=1", r#"{"id": "evt_1"}"#).to(&app).await.assert_ran("run 1");
    delivery("t=2", r#"{"id": "evt_1", "attempt": 2}"#).key("ignored").to(&app).await.assert_replay("run 1");
    assert_eq!(forged().await, 400);
    let id = RecordId::new(Namespace::Function("key_from::webhook"), None, "evt_1");
    assert!(once.inspect(id).await.unwrap().is_some());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_sender_that_gives_up_and_redelivers_causes_one_run() {
    let work = Work::held();
    let (app, once) = app(&work);
    let (address, deliver) = (serve(&app).await, || delivery("t=1", r#"{"id": "evt_1"}"#));
    let first = deliver().spawn(address);
    work.started(1).await;
    first.abort();
    assert!(first.await.is_err());
    deliver().to(address).await.assert_problem(409, "idempotency_in_progress");
    work.open();
    once.drain().await;
    deliver().to(address).await.assert_replay("run 1");
    assert_eq!(work.runs(), 1);
}

#[tokio::test]
async fn each_handler_has_its_own_keys_and_compares_its_request() {
    let (app, _) = app(&Work::default());
    let form =
        |body: &str| post("/form").header("content-type", "application/x-www-form-urlencoded").body(body.to_owned());
    delivery("t=1", r#"{"id": "é"}"#).to(&app).await.assert_ran("run 1");
    form("id=%C3%A9&amount=1").to(&app).await.assert_ran("run 2");
    form("id=%C3%A9&amount=1").to(&app).await.assert_replay("run 2");
    for other in [form("id=%C3%A9&amount=2"), form("id=%C3%A9&amount=1").header("cookie", "session=b")] {
        other.to(&app).await.assert_problem(422, "idempotency_key_conflict");
    }
    for bad in ["id=".to_owned(), format!("id={}", "x".repeat(256))] {
        form(&bad).to(&app).await.assert_problem(400, "invalid_idempotency_key");
    }
}

#[tokio::test]
async fn a_get_is_guarded_too() {
    let (app, _) = app(&Work::default());
    let visit = |uri| post(uri).method("GET").to(&app);
    visit("/callback/a?id=1").await.assert_ran("run 1");
    visit("/callback/a?id=1").await.assert_replay("run 1");
    visit("/callback/b?id=1").await.assert_ran("run 2");
}
