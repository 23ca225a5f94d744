//! Beside the middleware of tower-http.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderName, HeaderValue, Method, header};
use axum::{Router, routing};
use once::{IdempotencyLayer, Once};
use once_tests::{Call, Front, on_both_fronts, post};
use tower_http::compression::CompressionLayer;
use tower_http::cors::CorsLayer;
use tower_http::limit::RequestBodyLimitLayer;

on_both_fronts! {
    a_chunked_body_that_an_outer_limit_cuts_is_a_413,
    a_browser_may_send_the_key_and_read_a_409_and_a_replay,
}

async fn a_chunked_body_that_an_outer_limit_cuts_is_a_413(front: Front) {
    let app = front.app(Once::builder());
    let router = app.router.layer(RequestBodyLimitLayer::new(4));
    let chunked = Body::from_stream(futures_util::stream::iter(["123", "45"].map(Ok::<_, Infallible>)));
    post("/").key("k").body(chunked).to(&router).await.assert_problem(413, "idempotency_request_too_large");
    post("/").key("k").body("1234").to(&router).await.assert_ran("run 1");
}

/// The settings are those of the manual.
async fn a_browser_may_send_the_key_and_read_a_409_and_a_replay(front: Front) {
    const ORIGIN: &str = "https://shop.example";
    let cors = CorsLayer::new()
        .allow_origin(HeaderValue::from_static(ORIGIN))
        .allow_methods([Method::POST])
        .allow_headers([header::CONTENT_TYPE, HeaderName::from_static("idempotency-key")])
        .expose_headers([header::RETRY_AFTER, HeaderName::from_static("idempotency-replayed")]);
    let app = front.app(Once::builder().require_key(true));
    let (router, call) = (app.router.layer(cors), || post("/").header("origin", ORIGIN));
    let preflight = call().method("OPTIONS").header("access-control-request-method", "POST").to(&router).await;
    assert_eq!(preflight.status, 200);
    assert_eq!(preflight.headers["access-control-allow-headers"], "content-type,idempotency-key");

    app.work.hold();
    let first = call().key("k").spawn(&router);
    app.work.started(1).await;
    let busy = call().key("k").to(&router).await;
    app.work.open();
    first.await.unwrap();
    let retry = call().key("k").to(&router).await;
    assert_eq!((busy.status, retry.replayed(), app.work.runs()), (409, true, 1));
    for answer in [busy, retry] {
        assert_eq!(answer.headers["access-control-allow-origin"], ORIGIN);
        assert_eq!(answer.headers["access-control-expose-headers"], "retry-after,idempotency-replayed");
    }
}

#[tokio::test]
async fn a_retry_can_read_its_replay_on_either_side_of_compression() {
    let (text, layer) = ("text ".repeat(100), || IdempotencyLayer::new(Once::builder().build().unwrap()));
    let routes = Router::new().route("/", routing::post(async || "text ".repeat(100)));
    let inside = routes.clone().layer(CompressionLayer::new()).layer(layer());
    let outside = routes.layer(layer()).layer(CompressionLayer::new());
    for (app, is_compressed) in [(&inside, false), (&outside, true)] {
        let accepting = async |call: Call| call.header("accept-encoding", "gzip").to(app).await.body != text;
        assert_eq!((accepting(post("/").key("a")).await, accepting(post("/")).await), (is_compressed, true));
        post("/").key("a").to(app).await.assert_replay(&text);
    }
}
