//! What comparing by content costs. A replay is timed, since it runs no handler.

use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::{Router, routing};
use once::{Compare, IdempotencyLayer, Once};
use tower::Service;

use crate::workload::BODY;
use crate::{median, table};

const ROUNDS: usize = 31;

pub async fn replays() {
    let mebibyte = format!("[{}]", vec![BODY.as_str(); 1020].join(","));
    let nested = "[".repeat(124) + &mebibyte + &"]".repeat(124);
    table(&format!("A replay, medians of {ROUNDS} rounds"), &["JSON", "Bytes, µs", "Content, µs", "Ratio"]);
    for (name, body, requests) in
        [("1 KiB", BODY.clone(), 2000), ("1 MiB", mebibyte, 4), ("1 MiB, 128 deep", nested, 4)]
    {
        let body = Bytes::from(body);
        let mut apps = [Compare::Bytes, Compare::Content].map(|compare| {
            let layer = IdempotencyLayer::new(Once::builder().compare(compare).build().unwrap());
            Router::new().route("/", routing::post(async || ())).layer(layer).with_state::<()>(())
        });
        let mut rounds = [[0.0; 2]; ROUNDS];
        for (round, micros) in rounds.iter_mut().enumerate() {
            for (app, micros) in apps.iter_mut().zip(micros) {
                let started = Instant::now();
                for sent in 0..requests {
                    let request =
                        Request::post("/").header("idempotency-key", "k").header("content-type", "application/json");
                    let response = app.call(request.body(Body::from(body.clone())).unwrap()).await.unwrap();
                    assert_eq!(response.headers().contains_key("idempotency-replayed"), round + sent > 0);
                }
                *micros = started.elapsed().as_secs_f64() * 1e6 / f64::from(requests as u32);
            }
        }
        let [bytes, content] = [0, 1].map(|arm| median(rounds.map(|round| round[arm])));
        println!(
            "| {name} | {bytes:.1} | {content:.1} | {:.1} |",
            median(rounds.map(|[bytes, content]| content / bytes))
        );
    }
}
