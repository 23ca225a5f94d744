//! Responses of unknown length.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use once::{Once, OnceBuilder};
use once_tests::{App, Front, Work, on_both_fronts, post, serve};
use tokio::sync::mpsc;

const NOT_REPLAYABLE: &str = "idempotency_response_not_replayable";

on_both_fronts! {
    frames_go_out_as_they_come_and_are_replayed_after_the_end,
    a_stream_whose_client_left_is_finished_for_the_retry,
    a_stream_that_broke_is_not_run_again,
    an_oversize_stream_is_delivered_at_the_clients_pace,
    event_streams_and_upgrades_pass_through_and_are_not_run_again,
    trailers_are_replayed,
    a_slow_body_of_known_length_is_recorded_after_its_client_left,
}

type Chunks = mpsc::UnboundedSender<Result<&'static str, &'static str>>;

/// An app whose one response is what the test sends.
fn fed(front: Front, builder: OnceBuilder) -> (App, Chunks) {
    let (chunks, source) = mpsc::unbounded_channel();
    let source = Arc::new(Mutex::new(Some(source)));
    let app = front.scripted(builder, move |_, _| {
        let mut source = source.lock().unwrap().take().expect("a second run");
        async move { Body::from_stream(stream::poll_fn(move |context| source.poll_recv(context))) }
    });
    (app, chunks)
}

pub(super) async fn next_chunk(response: &mut Response) -> Bytes {
    response.frame().await.unwrap().unwrap().into_data().unwrap()
}

async fn frames_go_out_as_they_come_and_are_replayed_after_the_end(front: Front) {
    let (app, chunks) = fed(front, Once::builder());
    let address = serve(&app.router).await;
    chunks.send(Ok("one,")).unwrap();
    let mut response = post("/").key("k").open(address).await.unwrap();
    assert_eq!(next_chunk(&mut response).await, "one,");
    post("/").key("k").to(address).await.assert_problem(409, "idempotency_in_progress");

    chunks.send(Ok("two")).unwrap();
    drop(chunks);
    assert_eq!(response.collect().await.unwrap().to_bytes(), "two");
    post("/").key("k").to(address).await.assert_replay("one,two");
}

async fn a_stream_whose_client_left_is_finished_for_the_retry(front: Front) {
    let (app, chunks) = fed(front, Once::builder());
    chunks.send(Ok("one,")).unwrap();
    next_chunk(&mut post("/").key("k").open(&app).await.unwrap()).await;
    chunks.send(Ok("two")).unwrap();
    drop(chunks);
    app.once.drain().await;
    post("/").key("k").to(&app).await.assert_replay("one,two");
}

async fn a_stream_that_broke_is_not_run_again(front: Front) {
    let (app, chunks) = fed(front, Once::builder());
    let address = serve(&app.router).await;
    chunks.send(Ok("one,")).unwrap();
    let response = post("/").key("k").open(address).await.unwrap();
    chunks.send(Err("disk failed")).unwrap();
    assert!(response.collect().await.is_err());
    post("/").key("k").to(address).await.assert_problem(500, NOT_REPLAYABLE);
    assert_eq!(app.work.runs(), 1);
}

async fn an_oversize_stream_is_delivered_at_the_clients_pace(front: Front) {
    let produced = Arc::new(AtomicUsize::new(0));
    let counter = produced.clone();
    let app = front.scripted(Once::builder().max_response(10), move |_, _| {
        let counter = counter.clone();
        let count = move |_| Ok::<_, Infallible>(format!("{:04}", counter.fetch_add(1, Ordering::SeqCst)));
        async { Body::from_stream(stream::iter(0..1000).map(count)) }
    });
    let mut response = post("/").key("k").open(&app).await.unwrap();
    for chunk in 0..1000 {
        assert_eq!(produced.load(Ordering::SeqCst), chunk);
        assert_eq!(next_chunk(&mut response).await, format!("{chunk:04}"));
    }
    post("/").key("k").to(&app).await.assert_problem(500, "idempotency_response_too_large");
    assert_eq!(app.work.runs(), 1);
}

async fn event_streams_and_upgrades_pass_through_and_are_not_run_again(front: Front) {
    for (status, media_type) in
        [(StatusCode::OK, "Text/Event-Stream; charset=utf-8"), (StatusCode::SWITCHING_PROTOCOLS, "x/y")]
    {
        let app = front.scripted(Once::builder(), move |_, _| async move {
            let endless = stream::iter([Ok::<_, Infallible>("data: 1\n\n")]).chain(stream::pending());
            (status, [("content-type", media_type)], Body::from_stream(endless))
        });
        let mut response = post("/").key("k").open(&app).await.unwrap();
        assert_eq!(next_chunk(&mut response).await, "data: 1\n\n");
        post("/").key("k").to(&app).await.assert_problem(500, NOT_REPLAYABLE);
        assert_eq!(app.work.runs(), 1);
    }
}

async fn trailers_are_replayed(front: Front) {
    let app = front.scripted(Once::builder(), async |_, _| {
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
        let frames = [Frame::data(Bytes::from("data")), Frame::trailers(trailers)];
        Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))))
    });
    for _ in 0..2 {
        let body = post("/").key("k").open(&app).await.unwrap().collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["x-sum"], "7");
        assert_eq!(body.to_bytes(), "data");
    }
    assert_eq!(app.work.runs(), 1);
}

async fn a_slow_body_of_known_length_is_recorded_after_its_client_left(front: Front) {
    let source = Work::held();
    let slow = source.clone();
    let app = front.scripted(Once::builder(), move |_, _| {
        let slow = slow.clone();
        async {
            (
                [("content-length", "5")],
                Body::from_stream(stream::once(async move { Ok::<_, Infallible>(slow.answer().await) })),
            )
        }
    });
    assert!(post("/").key("k").to(&app).now_or_never().is_none());
    source.open();
    app.once.drain().await;
    post("/").key("k").to(&app).await.assert_replay("run 1");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_its_client_stops_reading_ends_after_the_detached_limit() {
    for front in [Front::Attribute, Front::Layer] {
        let (app, chunks) = fed(front, Once::builder().detached_limit(crate::HOUR));
        let mut response = post("/").key("k").open(&app).await.unwrap();
        // Time spent waiting for the handler is not the client's.
        assert!(tokio::time::timeout(crate::HOUR * 3, next_chunk(&mut response)).await.is_err());
        for chunk in ["one,", "two,", "three"] {
            chunks.send(Ok(chunk)).unwrap();
        }
        for chunk in ["one,", "two,"] {
            assert_eq!(next_chunk(&mut response).await, chunk);
            tokio::time::sleep(crate::HOUR * 3 / 4).await;
            post("/").key("k").to(&app).await.assert_problem(409, "idempotency_in_progress");
        }
        app.once.drain().await;
        post("/").key("k").to(&app).await.assert_problem(500, NOT_REPLAYABLE);
        assert_eq!((next_chunk(&mut response).await, app.work.runs()), ("three".into(), 1));
    }
}
