//! What an operator's features cost: listing a large store, and encryption.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use once::store::{Claim, PostgresStore, RedisStore, Store};
use once::{Error, Fingerprint, Keyring, Namespace, Once, RecordId};
use once_rig::{Kind, Server};

use crate::executor::{run, start};
use crate::{median, table};

const FINISHED: u32 = 1_000_000;
const UNFINISHED: usize = 100;
const HOUR: Duration = Duration::from_secs(3600);

fn claim(key: impl ToString) -> Claim {
    Claim::new(RecordId::new(Namespace::Layer, None, &key.to_string()), Fingerprint::from_bytes([0; 32]), HOUR, HOUR)
}

pub async fn listing() {
    table(
        "100 unfinished keys among a million of 200 bytes, median of 5",
        &["Store", "Seconds", "Pages", "Longest page, ms"],
    );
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
    let finish = async |claim| assert!(store.claim(&claim).await.and(store.complete(&claim, &[0; 200]).await).unwrap());
    futures_util::stream::iter((0..FINISHED).map(claim)).for_each_concurrent(256, finish).await;
    list("Redis", store).await;
}

async fn list(name: &str, store: impl Store) {
    for at in 0..UNFINISHED {
        store.claim(&claim(format!("unfinished {at}"))).await.unwrap();
    }
    let (sender, pages) = std::sync::mpsc::channel();
    let observer = move |event: &once::observe::Event| {
        if let once::observe::Event::StoreCall { operation: "unfinished", elapsed, .. } = event {
            sender.send(elapsed.as_secs_f64() * 1e3).unwrap();
        }
    };
    let (once, mut rounds) = (Once::builder().store(store).observer(observer).build().unwrap(), [[0.0; 3]; 5]);
    for round in &mut rounds {
        let started = Instant::now();
        assert_eq!(once.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), UNFINISHED);
        let pages: Vec<_> = pages.try_iter().collect();
        *round = [started.elapsed().as_secs_f64(), pages.len() as f64, pages.into_iter().fold(0.0, f64::max)];
    }
    let [seconds, pages, longest] = [0, 1, 2].map(|at| median(rounds.map(|round| round[at])));
    println!("| {name} | {seconds:.1} | {pages} | {longest:.0} |");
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
