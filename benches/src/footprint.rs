//! Memory, as Linux counts it for the process.

use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::StatusCode;
use once::store::MemoryStore;
use once::{Once, idempotent};
use tokio::time::MissedTickBehavior;
use uuid::Uuid;

use crate::arms::{App, Arm, layered};
use crate::{median, subprocess, table};

const KEYS: usize = 200_000;
pub const MIB: f64 = (1 << 20) as f64;

pub fn status_bytes(field: &str) -> f64 {
    status_bytes_of(std::process::id(), field)
}

pub fn status_bytes_of(process: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<f64>().ok());
    kib.unwrap() * 1024.0
}

/// Leaves out the program's own pages, which are read in as they are first used.
fn resident() -> f64 {
    status_bytes("RssAnon:")
}

async fn send_new(app: &mut App, requests: usize) {
    for _ in 0..requests {
        assert_eq!(app.send(app.request(Some(Uuid::new_v4()))).await, 1);
    }
}

pub fn per_key() {
    table(&format!("At {KEYS} keys"), &["Arm", "Resident bytes for each key"]);
    for arm in [Arm::Attribute, Arm::Layer, Arm::Idempotent] {
        assert!(subprocess(["fill", &arm.to_string()]).status().unwrap().success());
    }
}

pub async fn fill(arm: Arm) {
    let before = resident();
    let mut app = arm.build(None).await;
    send_new(&mut app, KEYS).await;
    println!("| {arm} | {:.0} |", (resident() - before) / KEYS as f64);
}

pub fn bodies() {
    table("A body that is sent in and echoed back", &["MiB", "ms", "ms for each MiB", "Peak memory, × body"]);
    for mib in ["1", "2", "5", "10"] {
        assert!(subprocess(["upload", mib]).status().unwrap().success());
    }
}

pub async fn upload(mib: usize) {
    #[idempotent(max_body = "10MiB", max_response = "10MiB", ttl = "1ms")]
    async fn echo(body: Bytes) -> (StatusCode, Bytes) {
        (StatusCode::CREATED, body)
    }
    let mut app =
        App::new(axum::Router::new().route("/", axum::routing::post(echo)).layer(DefaultBodyLimit::disable()));
    let (once, body, mut times) = (Once::current().unwrap(), Bytes::from(vec![1; mib << 20]), Vec::new());
    let before = status_bytes("VmHWM:");
    for _ in 0..31 {
        let request =
            Request::post("/").header("idempotency-key", Uuid::new_v4().to_string()).body(Body::from(body.clone()));
        let started = Instant::now();
        app.send(request.unwrap()).await;
        times.push(started.elapsed().as_secs_f64() * 1e3);
        tokio::time::sleep(Duration::from_millis(2)).await;
        assert_eq!(once.sweep().await.unwrap(), 1);
    }
    let (ms, peak) = (median(times), (status_bytes("VmHWM:") - before) / body.len() as f64);
    println!("| {mib} | {ms:.2} | {:.2} | {peak:.1} |", ms / mib as f64);
}

pub async fn soak() {
    const PERIOD: Duration = Duration::from_secs(30);
    const BATCH: usize = 200;

    let (before, store) = (resident(), MemoryStore::new());
    let mut app = layered(Once::builder().store(store.clone()).ttl(Duration::from_secs(10)).build().unwrap());
    table(
        "Steady load, a TTL of 10 s, no sweeper",
        &["Seconds", "New keys a second", "Resident, MiB", "Counted, MiB", "Counted / resident"],
    );
    let (mut ticks, started) = (tokio::time::interval(Duration::from_millis(10)), Instant::now());
    // Catching up after a stall would be a burst, and the allocator keeps what a burst took.
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for elapsed in (1..=10).map(|periods| PERIOD * periods) {
        let mut sent = 0;
        while started.elapsed() < elapsed {
            ticks.tick().await;
            send_new(&mut app, BATCH).await;
            sent += BATCH;
        }
        let (real, counted) = ((resident() - before) / MIB, store.used_bytes() as f64 / MIB);
        let rate = sent as f64 / PERIOD.as_secs_f64();
        println!("| {} | {rate:.0} | {real:.1} | {counted:.1} | {:.2} |", elapsed.as_secs(), counted / real);
    }
}
