//! The layer on a hyper server that has no router.

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use once::{IdempotencyLayer, Once};
use once_rig::post;
use tower::{Layer, service_fn};

use crate::{Runs, listen};

#[tokio::test]
async fn the_layer_guards_a_bare_service() {
    let ((listener, address), runs) = (listen().await, Runs::default());
    let counted = runs.clone();
    let echo = service_fn(move |request: http::Request<axum::body::Body>| {
        let run = counted.next();
        async move {
            let status = if request.uri().path() == "/down" { 503 } else { 200 };
            let body = request.into_body().collect().await.unwrap().to_bytes();
            let body = Full::new(Bytes::from(format!("{run}: {}", body.escape_ascii())));
            Ok::<_, Infallible>(http::Response::builder().status(status).body(body).unwrap())
        }
    });
    let service = TowerToHyperService::new(IdempotencyLayer::new(Once::builder().build().unwrap()).layer(echo));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service.clone()));
        }
    });

    post("/charges").key("k").body("5").to(address).await.assert_ran("1: 5");
    post("/charges").key("k").body("5").to(address).await.assert_replay("1: 5");
    post("/charges").key("k").body("6").to(address).await.assert_problem(422, "idempotency_key_conflict");
    post("/refunds").key("k").body("5").to(address).await.assert_problem(422, "idempotency_key_conflict");
    post("/charges").body("5").to(address).await.assert_ran("2: 5");
    for run in 3..=4 {
        assert_eq!(post("/down").key("other").to(address).await.status, 503);
        assert_eq!(runs.count(), run);
    }
}
