//! What an operator's features cost: listing a large store, and encryption.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt};
use once::store::{PostgresStore, RedisStore, Store};
use once::{Error, Keyring, Once};
use once_rig::{Kind, Server};

use crate::executor::{run, start};
use crate::{median, table};

const FINISHED: u32 = 1_000_000;
const UNFINISHED: usize = 100;

pub async fn listing() {
    table("100 unfinished keys among a million of 200 bytes, median of 5", &["Store", "Milliseconds"]);
    let (postgres, pool) = start().await;
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    let hash = "sha256(int4send(n))";
    let row = format!("{hash}, {hash}, substr({hash}, 1, 16), 0, 9000000000000 + n, repeat('x', 200)::bytea");
    run(&pool, &format!("INSERT INTO once_records SELECT {row} FROM generate_series(1, {FINISHED}) n; ANALYZE")).await;
    list("PostgreSQL", store).await;
    drop(postgres);

    let redis = Server::start(Kind::Redis).await;
    redis.tell_redis("CONFIG SET appendonly no").await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let operation = Once::builder().store(store.clone()).build().unwrap().operation("work");
    let finish =
        async |key: u32| _ = operation.execute(&key, &(), async || Ok::<_, Error>("x".repeat(200))).await.unwrap();
    futures_util::stream::iter(0..FINISHED).for_each_concurrent(256, finish).await;
    store.migrate().await.unwrap();
    list("Redis", store).await;
}

async fn list(name: &str, store: impl Store) {
    let once = Once::builder().store(store).build().unwrap();
    let operation = once.operation("unfinished");
    for key in 0..UNFINISHED {
        let fails = || once::step("charge", async |_| Err::<(), _>(Error::InvalidScope));
        operation.execute(&key, &(), fails).await.unwrap_err();
    }
    let mut rounds = [0.0; 5];
    for millis in &mut rounds {
        let started = Instant::now();
        assert_eq!(once.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), UNFINISHED);
        *millis = started.elapsed().as_secs_f64() * 1e3;
    }
    println!("| {name} | {:.0} |", median(rounds));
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
