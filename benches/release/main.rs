//! Requests through `Router::call`, served in turn by today's code and by the last release.

mod stores;
#[path = "../src/workload.rs"]
mod workload;

use std::time::Instant;

use axum::extract::Request;
use axum::routing::post;
use axum::{Json, Router};
use tower::Service;
use uuid::Uuid;

use self::workload::{Created, MORE_HEADERS, Order, charge};

const ROUNDS: usize = 101;
const REQUESTS: usize = 2000;

/// The attribute and the layer of one version.
macro_rules! arms {
    ($once:ident) => {{
        #[$once::idempotent(crate = $once)]
        async fn annotated(Json(order): Json<Order>) -> Created {
            charge(order)
        }
        let layer = $once::IdempotencyLayer::new($once::Once::builder().build().unwrap());
        let plain = Router::new().route("/charges", post(async |Json(order)| charge(order)));
        [Router::new().route("/charges", post(annotated)), plain.layer(layer)].map(|router| router.with_state(()))
    }};
}

/// Microseconds for each request, which are built before the clock starts.
async fn time(router: &mut Router, keys: &[Uuid], headers: &[(&'static str, &'static str)], runs: usize) -> f64 {
    let requests: Vec<Request> = keys.iter().map(|key| workload::request(Some(*key), None, headers)).collect();
    let started = Instant::now();
    for request in requests {
        let response = router.call(request).await.unwrap();
        assert_eq!(response.status(), 201);
        assert!(axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap().len() > 150);
    }
    let elapsed = started.elapsed();
    assert_eq!(workload::take_runs(), runs);
    elapsed.as_secs_f64() * 1e6 / keys.len() as f64
}

async fn compare() {
    println!("| Headers | Arm | First call, µs | × release | Replay, µs | × release |\n|---|---|---|---|---|---|");
    let mut versions: [[Router; 2]; 2] = [arms!(today), arms!(released)];
    for headers in [&[][..], &MORE_HEADERS] {
        for (arm, name) in ["attribute", "layer"].into_iter().enumerate() {
            let mut rounds = Vec::new();
            for round in 0..ROUNDS {
                let keys: Vec<_> = (0..REQUESTS).map(|_| Uuid::new_v4()).collect();
                let (mut first, mut replay) = ([0.0; 2], [0.0; 2]);
                for version in [round % 2, 1 - round % 2] {
                    first[version] = time(&mut versions[version][arm], &keys, headers, REQUESTS).await;
                    replay[version] = time(&mut versions[version][arm], &keys, headers, 0).await;
                }
                rounds.push([first[0], first[0] / first[1], replay[0], replay[0] / replay[1]]);
            }
            let medians = [0, 1, 2, 3].map(|column| {
                rounds.sort_by(|one, other| one[column].total_cmp(&other[column]));
                let [low, median, high] = [1, 2, 3].map(|quarters| rounds[ROUNDS * quarters / 4][column]);
                if column % 2 == 0 { format!("{median:.1}") } else { format!("{median:.2} ({low:.2}–{high:.2})") }
            });
            println!("| {} | {name} | {} |", 3 + headers.len(), medians.join(" | "));
        }
    }
}

/// Runs the part that is named, or all.
fn main() {
    let runs = |part| std::env::args().nth(1).is_none_or(|named| named == part);
    if runs("memory") {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(compare());
    }
    let two_workers = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    for (part, kind) in [("redis", servers::Kind::Redis), ("postgres", servers::Kind::Postgres)] {
        if runs(part) {
            two_workers.block_on(stores::beside_the_release(kind));
        }
    }
    if runs("earlier") {
        two_workers.block_on(stores::beside_earlier_releases());
    }
    if runs("awkward") {
        two_workers.block_on(stores::beside_an_awkward_key());
    }
}
