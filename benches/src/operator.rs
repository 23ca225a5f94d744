//! What an operator's features cost: listing a large store, and encryption.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use once::store::{Listing, PostgresStore, RedisStore, Store};
use once::{Error, Keyring, Once};
use once_rig::{Kind, Server};
use tokio::sync::Semaphore;

use crate::executor::{run, start};
use crate::{median, table};

const FINISHED: u32 = 1_000_000;
const UNFINISHED: usize = 100;
const RUNNING: usize = 100_000;

pub async fn listing() {
    let columns =
        ["Store", "Listing, ms", "Search for due keys, ms", "With a million finished", "And 100,000 not yet due"];
    table("100 unfinished keys among a million of 200 bytes, median of 9", &columns);
    let (postgres, pool) = start().await;
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    let hash = "sha256(int4send(n))";
    let row = format!("{hash}, {hash}, substr({hash}, 1, 16), 0, 9000000000000 + n, repeat('x', 200)::bytea");
    let fill = format!("INSERT INTO once_records SELECT {row} FROM generate_series(1, {FINISHED}) n; ANALYZE");
    list("PostgreSQL", store, async |_| run(&pool, &fill).await).await;
    drop(postgres);

    let redis = Server::start(Kind::Redis).await;
    redis.tell_redis("CONFIG SET appendonly no").await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    store.migrate().await.unwrap();
    let fill = async |once: &Once| {
        let operation = once.operation("work");
        let finish =
            async |key: u32| _ = operation.execute(&key, &(), async || Ok::<_, Error>("x".repeat(200))).await.unwrap();
        futures_util::stream::iter(0..FINISHED).for_each_concurrent(256, finish).await;
    };
    list("Redis", store, fill).await;
}

async fn millis(call: impl AsyncFn()) -> f64 {
    let mut rounds = [0.0; 9];
    for millis in &mut rounds {
        let started = Instant::now();
        call().await;
        *millis = started.elapsed().as_secs_f64() * 1e3;
    }
    median(rounds)
}

async fn list(name: &str, store: impl Store + Clone, fill: impl AsyncFnOnce(&Once)) {
    let once = Once::builder().store(store.clone()).store_timeout(Duration::from_secs(30)).build().unwrap();
    let operation = once.operation("unfinished").lease(Duration::from_secs(3600));
    for key in 0..UNFINISHED {
        let fails = || once::step("charge", async |_| Err::<(), _>(Error::InvalidScope));
        operation.execute(&key, &(), fails).await.unwrap_err();
    }
    let mut due = Listing::default();
    due.only_due = true;
    let search = async || assert_eq!(store.unfinished(&due).await.unwrap().keys.len(), UNFINISHED);
    let alone = millis(&search).await;
    fill(&once).await;
    let list = async || assert_eq!(once.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), UNFINISHED);
    let (listing, among_finished) = (millis(list).await, millis(&search).await);

    // Redis would not index plain work before its first renewal.
    let operation = operation.on_interrupt(once::OnInterrupt::Hold);
    let claims = Arc::new(Semaphore::new(256));
    for key in UNFINISHED..UNFINISHED + RUNNING {
        let (operation, claim) = (operation.clone(), claims.clone().acquire_owned().await);
        let never_ends = move || {
            drop(claim);
            std::future::pending::<Result<(), Error>>()
        };
        tokio::spawn(async move { operation.execute(&key, &(), never_ends).await.unwrap() });
    }
    drop(claims.acquire_many(256).await);
    println!("| {name} | {listing:.1} | {alone:.2} | {among_finished:.2} | {:.2} |", millis(&search).await);
}

pub async fn encryption() {
    const ROUNDS: usize = 31;
    let columns = ["Result", "First call, µs", "Sealed, µs", "Replay, µs", "Sealed, µs"];
    table(&format!("The executor in memory, medians of {ROUNDS} rounds"), &columns);
    for (name, size, calls) in [("200 bytes", 200, 1000), ("1 MiB", 1 << 20, 4)] {
        let (value, mut rounds) = ("x".repeat(size), [[0.0; 4]; ROUNDS]);
        for micros in &mut rounds {
            for (arm, builder) in
                [Once::builder(), Once::builder().encryption(Keyring::new([7; 32]))].into_iter().enumerate()
            {
                let operation = builder.build().unwrap().operation("work");
                for is_replay in [false, true] {
                    let started = Instant::now();
                    for key in 0..calls {
                        let execution = operation.attempt(&key, &(), async || Ok::<_, Error>(value.clone())).await;
                        assert!(execution.result.is_ok() && execution.replayed == is_replay);
                    }
                    micros[2 * usize::from(is_replay) + arm] = started.elapsed().as_secs_f64() * 1e6 / f64::from(calls);
                }
            }
        }
        let cells = [0, 1, 2, 3].map(|at| format!("{:.1}", median(rounds.map(|micros| micros[at]))));
        println!("| {name} | {} |", cells.join(" | "));
    }
}
