//! Two instances finish abandoned keys of three steps on PostgreSQL, while each serves a live caller.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use once::BoxError;
use sqlx::{AssertSqlSafe, PgPool};
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;

use crate::executor::{ROUNDS, arm, instance_on, rate, run, start};
use crate::footprint::{MIB, status_bytes};
use crate::steps::{counted_steps, steps};
use crate::{median, subprocess, table};

const NAME: &str = "checkout";

pub async fn clear() {
    let (server, pool) = start().await;
    let columns =
        ["Abandoned keys", "Finished a second", "× first calls", "Peak MiB of an instance", "Live call, p99 in ms"];
    table("Two instances, beside 64 callers that make first calls", &columns);
    let once = instance_on(&pool, "first_calls").await;
    let work = once.operation(NAME).recover(counted_steps).unwrap();
    once.recovery().only([NAME]).start().unwrap();
    let first_calls = arm(work, |work, key| async move { work.execute(&key, 100).await });
    for keys in [10_000, 100_000] {
        let (table, mut rates) = (format!("backlog_{keys}"), Vec::new());
        for _ in 0..ROUNDS {
            rates.push(rate(&first_calls, 64).await);
        }
        let abandoned_at = abandon(&pool, &table, keys).await;
        let (url, started) = (server.url(), Instant::now());
        let start =
            |()| subprocess(["recover", &url, &table]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let instances = [(); 2].map(start);
        let any_left = format!(
            "SELECT 1 FROM {table} WHERE record IS NULL AND started_at = {abandoned_at} ORDER BY lease_until LIMIT 1"
        );
        while sqlx::query(AssertSqlSafe(&*any_left)).fetch_optional(&pool).await.unwrap().is_some() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let finished = keys as f64 / started.elapsed().as_secs_f64();
        // Closing its input tells an instance to report.
        let [one, other]: [[f64; 3]; 2] =
            instances.map(|instance| serde_json::from_slice(&instance.wait_with_output().unwrap().stdout).unwrap());
        assert_eq!(one[0] + other[0], keys as f64, "each key runs once");
        let [memory, p99] = [1, 2].map(|at| one[at].max(other[at]));
        println!("| {keys} | {finished:.0} | {:.2} | {memory:.1} | {p99:.0} |", finished / median(rates));
    }
}

/// Copies the row of one running key, as if each copy's process had died. Returns when they began.
async fn abandon(pool: &PgPool, table: &str, keys: usize) -> i64 {
    let (once, begun) = (instance_on(pool, table).await, Arc::new(Notify::new()));
    let begin = begun.clone();
    let never_ends = move |_: u64| {
        begin.notify_one();
        std::future::pending::<Result<(), BoxError>>()
    };
    let work = once.operation(NAME).recover(never_ends).unwrap();
    once.recovery().only([NAME]).concurrency(0).start().unwrap();
    let copy = async {
        begun.notified().await;
        let row = "fingerprint, owner, started_at - 1000 - n / 10, expires_at, NULL::bytea, started_at, status, input";
        let copies = format!("SELECT sha256(int4send(n)), {row} FROM first, generate_series(1, {keys}) n");
        run(pool, &format!("WITH first AS (DELETE FROM {table} RETURNING *) INSERT INTO {table} {copies}")).await;
    };
    tokio::select! { _ = work.execute("first", 100) => unreachable!(), () = copy => {} }
    sqlx::query_scalar(AssertSqlSafe(format!("SELECT min(started_at) FROM {table}"))).fetch_one(pool).await.unwrap()
}

/// One instance. It prints how many keys it finished, its peak memory, and its live caller's p99.
pub async fn recover(url: &str, table: &str) {
    static RECOVERED: AtomicUsize = AtomicUsize::new(0);
    let once = instance_on(&PgPool::connect(url).await.unwrap(), table).await;
    let work = async |_: u64| steps(3).await.map(|()| _ = RECOVERED.fetch_add(1, Relaxed));
    let _registered = once.operation(NAME).recover(work).unwrap();
    once.recovery().only([NAME]).start().unwrap();
    let (live, mut millis) = (once.operation("live"), Vec::new());
    let serve = async {
        loop {
            let started = Instant::now();
            live.execute(&uuid::Uuid::new_v4(), &100, || steps(3)).await.unwrap();
            millis.push(started.elapsed().as_secs_f64() * 1e3);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let mut input = tokio::io::stdin();
    tokio::select! { _ = input.read_u8() => {}, () = serve => {} }
    millis.sort_by(f64::total_cmp);
    println!("{:?}", [RECOVERED.load(Relaxed) as f64, status_bytes("VmHWM:") / MIB, millis[millis.len() * 99 / 100]]);
}
