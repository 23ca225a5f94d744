//! Streaming calls under the layer, and bodies that a tonic peer would not send.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use once::{IdempotencyLayer, Once};
use tonic::{Code, Status};
use tower::{Layer, ServiceExt, service_fn};

use crate::Runs;
use crate::payments::{Client, Receipts, Service, assert_refused, charge, keyed, receipt};

const NOT_REPLAYABLE: &str = "idempotency_response_not_replayable";

async fn soon<F: Future>(call: F) -> F::Output {
    tokio::time::timeout(Duration::from_secs(5), call).await.expect("the call was waited for")
}

fn receipts(count: u64) -> Receipts {
    stream::iter(0..count).map(|number| Ok(receipt(number))).boxed()
}

/// The number of messages, and the status.
async fn watch_to_the_end(client: &mut Client) -> (usize, Code) {
    let items: Vec<_> = client.watch(keyed("k", charge(5))).await.unwrap().into_inner().collect().await;
    let code = items.iter().find_map(|item| item.as_ref().err()).map_or(Code::Ok, Status::code);
    (items.iter().flatten().count(), code)
}

#[tokio::test]
async fn streams_without_a_key_pass_through() {
    let (mut client, _) = Service::new().start().await;
    let mut echoes = soon(client.chat(stream::iter([charge(7)]).chain(stream::pending()))).await.unwrap().into_inner();
    assert_eq!(soon(echoes.message()).await.unwrap(), Some(receipt(7)));
    assert_eq!(client.upload(stream::iter([charge(1), charge(2)])).await.unwrap().into_inner(), receipt(2));
}

#[tokio::test]
async fn an_excepted_method_streams_even_with_a_key() {
    let layer = IdempotencyLayer::new(Once::builder().require_key(true).build().unwrap());
    let (mut client, _) = Service::new().start_under(layer.except("/shop.Payments/Chat")).await;
    let call = client.chat(keyed("k", stream::iter([charge(7)]).chain(stream::pending())));
    assert_eq!(soon(call).await.unwrap().into_inner().message().await.unwrap(), Some(receipt(7)));
}

#[tokio::test]
async fn a_second_request_message_is_refused() {
    let (mut client, runs) = Service::new().start_with(Once::builder().max_body(100)).await;
    for count in [2, 100_000] {
        let call = client.upload(keyed("k", stream::repeat(charge(1)).take(count).chain(stream::pending())));
        let status = assert_refused(soon(call).await, Code::InvalidArgument, "invalid_idempotency_key");
        assert!(status.message().contains("streaming"));
    }
    assert_eq!(runs.count(), 0);
}

#[tokio::test]
async fn a_client_that_waits_is_refused_and_its_key_stays_free() {
    let (mut client, runs) = Service::new().start().await;
    for count in [0, 1] {
        let waiting = || keyed("k", stream::repeat(charge(1)).take(count).chain(stream::pending()));
        let mut other = client.clone();
        let (upload, chat) = soon(async { tokio::join!(client.upload(waiting()), other.chat(waiting())) }).await;
        for result in [upload.map(drop), chat.map(drop)] {
            let status = assert_refused(result, Code::Internal, "idempotency_request_unreadable");
            assert!(status.message().contains("streaming"));
        }
    }
    assert_eq!(runs.count(), 0);
    client.pay(keyed("k", charge(1))).await.unwrap();
}

#[tokio::test]
async fn a_server_stream_is_delivered_whole_and_never_replayed() {
    let (mut client, runs) = Service::watching(|| receipts(50_000)).start().await;
    assert_eq!(watch_to_the_end(&mut client).await, (50_000, Code::Ok));
    assert_refused(client.watch(keyed("k", charge(5))).await, Code::Internal, NOT_REPLAYABLE);
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn a_server_stream_that_waits_is_passed_on() {
    let none: fn() -> Receipts = || stream::pending().boxed();
    let one: fn() -> Receipts = || receipts(1).chain(stream::pending()).boxed();
    for (count, watch) in [none, one].into_iter().enumerate() {
        let (mut client, runs) = Service::watching(watch).start().await;
        let open = soon(client.watch(keyed("k", charge(5)))).await.unwrap().into_inner();
        assert_eq!(soon(open.take(count).count()).await, count);
        assert_refused(client.watch(keyed("k", charge(5))).await, Code::Internal, NOT_REPLAYABLE);
        assert_eq!(runs.count(), 1);
    }
}

#[tokio::test]
async fn a_status_in_the_trailers_decides() {
    let declined: fn() -> Receipts = || receipts(1).chain(stream::iter([Err(Status::not_found("gone"))])).boxed();
    let failed: fn() -> Receipts = || receipts(1).chain(stream::iter([Err(Status::unavailable("later"))])).boxed();
    for (watch, code, expected_runs) in [(declined, Code::NotFound, 1), (failed, Code::Unavailable, 2)] {
        let (mut client, runs) = Service::watching(watch).start().await;
        assert_eq!(watch_to_the_end(&mut client).await, (1, code));
        assert_eq!(watch_to_the_end(&mut client).await, (1, code));
        assert_eq!(runs.count(), expected_runs);
    }
}

const MESSAGE: &[u8] = &[0, 0, 0, 0, 2, 8, 1];

/// A body that gives `data` a byte at a time, each after `pause`, and then `status` as a trailer.
fn trickle(data: &'static [u8], pause: Duration, status: Option<u16>) -> Body {
    let trailers = status.map(|status| [("grpc-status".parse().unwrap(), status.into())].into_iter().collect());
    let frames = data.chunks(1).map(|byte| Frame::data(Bytes::from_static(byte))).chain(trailers.map(Frame::trailers));
    let slowly = move |frame| tokio::time::sleep(pause).map(|()| Ok::<_, Infallible>(frame));
    Body::new(StreamBody::new(stream::iter(frames).then(slowly)))
}

/// Sends a request twice. Returns the number of runs, and the name of the retry's rejection.
async fn twice(kind: &str, request: fn() -> Body, response: fn() -> Body) -> (u64, Option<String>) {
    let runs = Runs::default();
    let counted = runs.clone();
    let inner = service_fn(move |_| {
        counted.next();
        std::future::ready(http::Response::builder().header("content-type", "application/grpc").body(response()))
    });
    let service = IdempotencyLayer::new(Once::builder().build().unwrap()).layer(inner);
    let mut code = None;
    for _ in 0..2 {
        let head =
            http::Request::post("/shop.Payments/Pay").header("content-type", kind).header("idempotency-key", "k");
        let response = service.clone().oneshot(head.body(request()).unwrap()).await.unwrap();
        code = response.headers().get("idempotency-code").map(|code| code.to_str().unwrap().to_owned());
        response.into_body().collect().await.unwrap();
    }
    (runs.count(), code)
}

#[tokio::test(start_paused = true)]
async fn a_slow_message_is_waited_for_until_it_stalls() {
    let response = || trickle(MESSAGE, Duration::from_millis(100), Some(0));
    let slow = || trickle(MESSAGE, Duration::from_millis(900), None);
    assert_eq!(twice("application/grpc+proto", slow, response).await, (1, None));

    let stalled = || Body::from_stream(stream::iter([Ok::<_, Infallible>(&MESSAGE[..6])]).chain(stream::pending()));
    assert_eq!(twice("application/grpc", stalled, response).await, (0, Some("idempotency_request_unreadable".into())));
}

#[tokio::test]
async fn a_response_that_is_cut_short_is_not_replayed() {
    let no_status: fn() -> Body = || trickle(MESSAGE, Duration::ZERO, None);
    let half_a_message: fn() -> Body = || trickle(&MESSAGE[..6], Duration::ZERO, Some(0));
    for response in [no_status, half_a_message] {
        assert_eq!(twice("application/grpc", || MESSAGE.into(), response).await, (1, Some(NOT_REPLAYABLE.into())));
    }
}

#[tokio::test]
async fn other_content_types_are_plain_http() {
    for kind in ["application/grpc-web", "application/json"] {
        let unavailable = || trickle(MESSAGE, Duration::ZERO, Some(14));
        assert_eq!(twice(kind, || MESSAGE.repeat(2).into(), unavailable).await, (1, None));
    }
}
