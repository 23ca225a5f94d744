//! What a request costs, in counts that no machine's speed changes. A change that lowers one lowers it here too.
//!
//! Allocations are those of the caller's thread, beyond what the bare route makes. Round trips are all that reach the
//! server, with a pool's pings.

use std::cell::Cell;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::{Json, Router, routing};
use once::{IdempotencyLayer, Once, idempotent};
use once_tests::{Kind, Opened, Server};
use sqlx::{MySqlConnection, PgConnection, SqliteConnection};
use tokio::runtime::{Builder, Runtime};
use tower::Service;

/// A count is the median of the batches' averages, so that rare work does not show: opening a connection, or moka's upkeep.
const BATCHES: usize = 15;
const BATCH_LEN: usize = 8;

/// Allocations, SHA-256 digests and round trips.
type Cost = [i64; 3];
/// The costs of a first call, a replay, and a request without a key.
type Costs = [Cost; 3];

#[test]
fn in_memory() {
    let bench = Bench::new(None);
    // While the store is nearly empty, many a key makes one of its shards grow.
    bench.cost_of_batch(&mut attribute(), &new_keys(3000));
    RUNS.take();
    assert_eq!(bench.costs(attribute()), [[18, 2, 0], [0, 2, 0], [2, 0, 0]]);
    assert_eq!(bench.costs(layer(&bench.once)), [[24, 2, 0], [1, 2, 0], [5, 0, 0]]);
}

#[test]
fn on_sqlite() {
    let bench = Bench::new(Some(Kind::Sqlite));
    assert_near(bench.costs(attribute()), [[70, 2, 0], [21, 2, 0], [2, 0, 0]]);
    assert_near(bench.costs(route(in_sqlite)), [[79, 2, 0], [19, 2, 0], [34, 1, 0]]);
}

#[test]
#[ignore = "needs a server: run scripts/test-all"]
fn on_redis() {
    assert_near(Bench::new(Some(Kind::Redis)).costs(attribute()), [[39, 2, 2], [16, 2, 1], [2, 0, 0]]);
}

#[test]
#[ignore = "needs a server: run scripts/test-all"]
fn on_postgres() {
    let bench = Bench::new(Some(Kind::Postgres));
    assert_near(bench.costs(attribute()), [[61, 2, 2], [29, 2, 1], [2, 0, 0]]);
    assert_near(bench.costs(route(in_postgres)), [[75, 3, 6], [61, 3, 6], [51, 1, 5]]);
}

#[test]
#[ignore = "needs a server: run scripts/test-all"]
fn on_mysql() {
    let bench = Bench::new(Some(Kind::MySql));
    assert_near(bench.costs(attribute()), [[119, 2, 3], [76, 2, 1], [2, 0, 0]]);
    assert_near(bench.costs(route(in_mysql)), [[203, 2, 10], [149, 2, 6], [93, 1, 8]]);
}

/// A driver's allocations depend a little on how its replies arrive, so they may be a tenth off, or four.
#[track_caller]
fn assert_near(mut costs: Costs, pinned: Costs) {
    for (cost, pinned) in costs.iter_mut().zip(pinned) {
        if (cost[0] - pinned[0]).abs() <= (pinned[0] / 10).max(4) {
            cost[0] = pinned[0];
        }
    }
    assert_eq!(costs, pinned);
}

thread_local! {
    static RUNS: Cell<usize> = const { Cell::new(0) };
}

async fn charge(Json(amount): Json<u32>) -> Json<u32> {
    RUNS.set(RUNS.get() + 1);
    Json(amount)
}

#[idempotent]
async fn annotated(amount: Json<u32>) -> Json<u32> {
    charge(amount).await
}

#[idempotent(transaction = _tx)]
async fn in_postgres(_tx: &mut PgConnection, amount: Json<u32>) -> Json<u32> {
    charge(amount).await
}

#[idempotent(transaction = _tx)]
async fn in_mysql(_tx: &mut MySqlConnection, amount: Json<u32>) -> Json<u32> {
    charge(amount).await
}

#[idempotent(transaction = _tx)]
async fn in_sqlite(_tx: &mut SqliteConnection, amount: Json<u32>) -> Json<u32> {
    charge(amount).await
}

fn route<T: 'static>(handler: impl axum::handler::Handler<T, ()>) -> Router {
    Router::new().route("/charges", routing::post(handler))
}

fn attribute() -> Router {
    route(annotated)
}

fn layer(once: &Once) -> Router {
    route(charge).layer(IdempotencyLayer::new(once.clone()))
}

struct Bench {
    once: Once,
    server: Option<Server>,
    /// Runs requests on the test's thread.
    client: Runtime,
    /// Runs the server's proxy on another.
    _proxy: Runtime,
}

impl Bench {
    fn new(kind: Option<Kind>) -> Self {
        let client = Builder::new_current_thread().enable_all().build().unwrap();
        let _proxy = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let server = kind.map(|kind| _proxy.block_on(Server::start_for_faults(kind)));
        let builder = server
            .as_ref()
            .map_or_else(Once::builder, |server| client.block_on(Opened::new(&server.url(), 1)).builder());
        Self { once: builder.auto_sweep(Duration::ZERO).build().unwrap(), server, client, _proxy }
    }

    fn costs(&self, router: Router) -> Costs {
        let count = BATCHES * BATCH_LEN;
        let keys = new_keys(count);
        let no_keys = vec![None; count];
        let [bare, ..] = self.cost(&route(charge), &keys, count);
        [(&keys, count), (&keys, 0), (&no_keys, count)].map(|(keys, runs)| {
            let [allocations, digests, round_trips] = self.cost(&router, keys, runs);
            [allocations - bare, digests, round_trips]
        })
    }

    fn cost(&self, router: &Router, keys: &[Option<String>], runs: usize) -> Cost {
        let mut router = router.clone().with_state(());
        let mut batches: Vec<_> = keys.chunks(BATCH_LEN).map(|keys| self.cost_of_batch(&mut router, keys)).collect();
        assert_eq!(RUNS.take(), runs);
        [0, 1, 2].map(|at| {
            batches.sort_by_key(|batch| batch[at]);
            (batches[BATCHES / 2][at] as f64 / BATCH_LEN as f64).round() as i64
        })
    }

    fn cost_of_batch(&self, router: &mut Router, keys: &[Option<String>]) -> Cost {
        let requests: Vec<_> = keys.iter().map(|key| request(key.as_deref())).collect();
        let proxies = self.server.iter().flat_map(|server| &server.proxies);
        let round_trips = || proxies.clone().map(|proxy| proxy.round_trips() as u64).sum::<u64>();
        let digests_before = once::__private::digests_on_this_thread();
        let round_trips_before = round_trips();
        let send_all = self.once.task_scope(async {
            for request in requests {
                assert_eq!(router.call(request).await.unwrap().status(), 200);
            }
        });
        let allocations = allocation_counter::measure(|| self.client.block_on(send_all)).count_total;
        let digests = once::__private::digests_on_this_thread() - digests_before;
        [allocations, digests, round_trips() - round_trips_before].map(|count| count as i64)
    }
}

fn new_keys(count: usize) -> Vec<Option<String>> {
    (0..count).map(|_| Some(uuid::Uuid::new_v4().to_string())).collect()
}

fn request(key: Option<&str>) -> Request {
    let mut request = Request::post("/charges")
        .header("content-type", "application/json")
        .header("authorization", "Bearer 0123456789abcdef")
        .header("x-tenant-id", "17");
    if let Some(key) = key {
        request = request.header("idempotency-key", key);
    }
    request.body(Body::from("100")).unwrap()
}
