//! What only the layer does: exceptions, and stepping aside for annotated handlers.

use std::convert::Infallible;

use axum::extract::{State, WebSocketUpgrade};
use axum::response::sse::Event;
use axum::response::{Response, Sse};
use axum::{Router, routing};
use futures_util::future::join_all;
use futures_util::{SinkExt, Stream, StreamExt, stream};
use once::store::MemoryStore;
use once::{IdempotencyLayer, Once, OnceBuilder, idempotent, no_idempotency};
use once_tests::{Events, Fault, Faulty, Work, post, serve};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use super::attribute::User;
use super::streams::next_chunk;

async fn plain(State(work): State<Work>) -> String {
    work.answer().await
}

#[idempotent(scope = user.0)]
async fn scoped(user: User, State(work): State<Work>) -> String {
    work.answer().await
}

#[no_idempotency]
mod free {
    use super::*;

    pub(super) async fn private(_: User, State(work): State<Work>) -> String {
        work.answer().await
    }

    pub(super) async fn events(State(work): State<Work>) -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
        let data = stream::iter(["first".to_owned()]).chain(stream::once(async move { work.answer().await }));
        Sse::new(data.map(|data| Ok(Event::default().data(data))))
    }

    pub(super) async fn echo(upgrade: WebSocketUpgrade) -> Response {
        upgrade.on_upgrade(async |mut socket| {
            let message = socket.recv().await.unwrap().unwrap();
            socket.send(message).await.unwrap();
        })
    }
}

fn app(builder: OnceBuilder) -> (Router, Work, Events) {
    let (work, events) = (Work::default(), Events::default());
    let layer = IdempotencyLayer::new(builder.observer(events.clone()).build().unwrap());
    let router = Router::new()
        .route("/plain", routing::post(plain))
        .route("/scoped", routing::post(scoped))
        .route("/private", routing::post(free::private))
        .route("/events", routing::post(free::events))
        .route("/echo", routing::get(free::echo))
        .route("/uploads/all", routing::post(plain))
        .nest("/uploads", Router::new().route("/{id}", routing::post(plain)))
        .layer(layer.except("/uploads/{id}"));
    (router.with_state(work.clone()), work, events)
}

#[tokio::test]
async fn an_excepted_route_is_left_alone_and_its_neighbours_are_not() {
    let (app, _, events) = app(Once::builder().require_key(true).max_body(1));
    post("/uploads/7").to(&app).await.assert_ran("run 1");
    post("/uploads/7").key("k").body("large").to(&app).await.assert_ran("run 2");
    post("/uploads/7").key("k").body("large").to(&app).await.assert_ran("run 3");
    assert_eq!(events.count("claim"), 0);
    for path in ["/plain", "/uploads/all"] {
        post(path).to(&app).await.assert_problem(400, "idempotency_key_missing");
    }
}

#[tokio::test]
async fn an_annotated_handler_keeps_its_scope_and_its_authentication() {
    let (app, work, events) = app(Once::builder().credential_headers([""; 0]));
    let call = |token| post("/scoped").key("k").header("authorization", token).to(&app);
    assert_eq!(call("u1.revoked").await.status, 403);
    call("u1.a").await.assert_ran("run 1");
    call("u2.a").await.assert_ran("run 2");
    call("u1.b").await.assert_replay("run 1");
    assert_eq!(call("u1.revoked").await.status, 403);
    assert_eq!((work.runs(), events.count("acquired"), events.count("replayed")), (2, 2, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_who_share_a_key_at_a_routes_first_moment_do_not_meet_in_the_layer() {
    for is_remote in [false, true].repeat(10) {
        let store = Faulty::default();
        let (app, work, _) = app(if is_remote { Once::builder().store(store.clone()) } else { Once::builder() });
        for path in ["/scoped", "/private"] {
            // On the remote store, all fifty are inside the layer before the first claim lands.
            let (arrived, count) = (tokio::sync::watch::Sender::new(0), if is_remote { 50 } else { 0 });
            let counter = arrived.clone();
            store.plan(move |_| (counter.send_modify(|count| *count += 1), Some(Fault::Stall)).1);
            let call = |user| post(path).key("k").header("authorization", format!("u{user}.a")).spawn(&app);
            let calls: Vec<_> = (0..50).map(call).collect();
            arrived.subscribe().wait_for(|arrived| *arrived >= count).await.unwrap();
            store.heal();
            for answer in join_all(calls).await {
                assert_eq!(answer.unwrap().status, 200);
            }
        }
        assert_eq!(work.runs(), 100);
    }
}

#[tokio::test]
async fn an_opted_out_handler_runs_every_time_and_stores_nothing() {
    let store = MemoryStore::new();
    let (app, _, events) = app(Once::builder().store(store.clone()));
    let call = |token| post("/private").key("k").header("authorization", token).to(&app);
    assert_eq!(call("u1.revoked").await.status, 403);
    call("u1.a").await.assert_ran("run 1");
    call("u1.a").await.assert_ran("run 2");
    assert_eq!((store.used_bytes(), events.count("bypassed"), events.count("acquired")), (0, 3, 0));
}

#[tokio::test]
async fn two_opted_out_event_streams_with_one_key_run_side_by_side() {
    let (app, work, _) = app(Once::builder());
    let address = serve(&app).await;
    work.hold();
    let mut streams = Vec::new();
    for _ in 0..2 {
        let mut response = post("/events").key("k").open(address).await.unwrap();
        assert_eq!(next_chunk(&mut response).await, "data: first\n\n");
        streams.push(response);
    }
    work.started(2).await;
    work.open();
    for (run, response) in (1..).zip(&mut streams) {
        assert_eq!(next_chunk(response).await, format!("data: run {run}\n\n"));
    }
}

#[tokio::test]
async fn a_websocket_echoes_under_the_layer() {
    for builder in [Once::builder(), Once::builder().methods([axum::http::Method::GET])] {
        let address = serve(&app(builder).0).await;
        for text in ["one", "two"] {
            let mut request = format!("ws://{address}/echo").into_client_request().unwrap();
            request.headers_mut().insert("idempotency-key", 1.into());
            let (mut socket, _) = tokio_tungstenite::connect_async(request).await.unwrap();
            socket.send(text.into()).await.unwrap();
            assert_eq!(socket.next().await.unwrap().unwrap(), text.into());
        }
    }
}

#[tokio::test]
async fn two_layers_guard_a_route_once() {
    let (once, work) = (Once::builder().build().unwrap(), Work::default());
    let layered = Router::new().route("/", routing::post(plain)).layer(IdempotencyLayer::new(once.clone()));
    let app = layered.layer(IdempotencyLayer::new(once)).with_state(work);
    post("/").key("k").to(&app).await.assert_ran("run 1");
    post("/").key("k").to(&app).await.assert_replay("run 1");
}
