//! What callers get from an instance that is shutting down, and what it waits for.

use axum::{Router, routing};
use futures_util::FutureExt;
use once::{Error, Once};
use once_tests::{Fault, Faulty, Front, Work, on_both_fronts, post, serve};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

on_both_fronts! {
    a_finished_key_still_replays_and_any_other_gets_a_503_that_closes_its_connection,
    a_shutdown_waits_for_a_claim_in_flight_and_for_its_work,
}

async fn a_finished_key_still_replays_and_any_other_gets_a_503_that_closes_its_connection(front: Front) {
    let app = front.app(Once::builder());
    post("/").key("done").to(&app).await.assert_ran("run 1");
    app.work.hold();
    let slow = post("/").key("slow").spawn(&app);
    app.work.started(2).await;
    assert!(app.once.shutdown().now_or_never().is_none());

    post("/").key("done").to(&app).await.assert_replay("run 1");
    post("/").key("done").header("x-user-id", "other").to(&app).await.assert_problem(422, "idempotency_key_conflict");
    let address = serve(&app.router).await;
    for key in ["slow", "new"] {
        let mut connection = tokio::net::TcpStream::connect(address).await.unwrap();
        let request = format!("POST / HTTP/1.1\r\nhost: localhost\r\nidempotency-key: {key}\r\n\r\n");
        connection.write_all(request.as_bytes()).await.unwrap();
        let mut answer = String::new();
        let closed = tokio::time::timeout(once_tests::PATIENCE, connection.read_to_string(&mut answer)).await;
        assert!(closed.is_ok() && answer.starts_with("HTTP/1.1 503"), "{answer}");
    }
    app.work.open();
    slow.await.unwrap().assert_ran("run 2");
    app.once.shutdown().await;
    assert_eq!(app.work.runs(), 2);
}

#[tokio::test]
async fn a_function_still_replays_and_its_refusal_closes_the_connection() {
    let (once, work) = (Once::builder().build().unwrap(), Work::default());
    let (operation, counted) = (once.operation("op"), work.clone());
    let handler =
        async move |key: String| operation.execute(&key, &(), async || Ok::<_, Error>(counted.answer().await)).await;
    let app = Router::new().route("/", routing::post(handler));
    post("/").body("done").to(&app).await.assert_ran("run 1");
    once.shutdown().await;
    post("/").body("done").to(&app).await.assert_ran("run 1");
    let refused = post("/").body("new").to(&app).await;
    assert_eq!((refused.status, refused.headers["connection"].as_bytes(), work.runs()), (503, &b"close"[..], 1));
}

/// The signal comes while the claim is in flight, and the client leaves once the work has begun.
pub(crate) async fn assert_waits(router: &Router, once: &Once, store: &Faulty, work: &Work) {
    work.hold();
    store.fail("claim", Fault::Stall);
    let mut request = Box::pin(post("/").key("k").to(router));
    assert!((&mut request).now_or_never().is_none());
    let mut shutdown = Box::pin(once.shutdown());
    assert!((&mut shutdown).now_or_never().is_none(), "it did not wait for the claim");
    store.heal();
    tokio::select! { _ = request => {} () = work.started(1) => {} }
    assert!((&mut shutdown).now_or_never().is_none(), "it did not wait for the work");
    work.open();
    shutdown.await;
    post("/").key("k").to(router).await.assert_replay("run 1");
}

async fn a_shutdown_waits_for_a_claim_in_flight_and_for_its_work(front: Front) {
    let store = Faulty::default();
    let app = front.app(Once::builder().store(store.clone()).store_timeout(crate::HOUR));
    assert_waits(&app.router, &app.once, &store, &app.work).await;
}
