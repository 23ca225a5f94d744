//! Requests through `Router::call`. The arms take turns within each round.

use std::time::Instant;

use tokio::runtime::Runtime;
use uuid::Uuid;

use crate::arms::{App, Arm, layered};
use crate::workload::MORE_HEADERS;
use crate::{median, one_thread, spread, table, two_workers};

const ROUNDS: usize = 51;
const REQUESTS: usize = 2000;
const ARMS: [Arm; 5] = [Arm::Bare, Arm::Attribute, Arm::Layer, Arm::Idempotent, Arm::AxumIdempotent];
const PEER: usize = 3;

fn new_keys() -> Vec<Option<Uuid>> {
    (0..REQUESTS).map(|_| Some(Uuid::new_v4())).collect()
}

/// Microseconds for each request, which are built before the clock starts.
fn time(runtime: &Runtime, tasks: usize, app: &App, keys: &[Option<Uuid>], expected_runs: usize) -> f64 {
    let batch = |keys: &[_]| (app.clone(), keys.iter().map(|key| app.request(*key)).collect::<Vec<_>>());
    let batches: Vec<_> = keys.chunks(keys.len() / tasks).map(batch).collect();
    let started = Instant::now();
    let runs = runtime.block_on(async {
        let send_all = |(mut app, requests): (App, Vec<_>)| async move {
            let mut runs = 0;
            for request in requests {
                runs += app.send(request).await;
            }
            runs
        };
        batches.into_iter().map(send_all).collect::<tokio::task::JoinSet<_>>().join_all().await.iter().sum::<usize>()
    });
    let elapsed = started.elapsed();
    // A peer that spawns its handler may run it on the other worker, so that one is asked too.
    assert_eq!(runs + leftover_runs(runtime), expected_runs);
    elapsed.as_secs_f64() * 1e6 / keys.len() as f64
}

fn leftover_runs(runtime: &Runtime) -> usize {
    let workers = runtime.metrics().num_workers();
    let together = std::sync::Arc::new(std::sync::Barrier::new(workers));
    let ask = |_| {
        let together = together.clone();
        runtime.spawn(async move { (together.wait(), crate::workload::take_runs()).1 })
    };
    (0..workers).map(ask).collect::<Vec<_>>().into_iter().map(|task| runtime.block_on(task).unwrap()).sum()
}

pub fn requests() {
    let cases = [
        ("one thread", one_thread(), 1, &[][..]),
        ("one thread, 12 headers", one_thread(), 1, &MORE_HEADERS),
        ("two workers, 16 tasks", two_workers(), 16, &[]),
    ];
    for (title, runtime, tasks, more_headers) in cases {
        let build = |arm: Arm| {
            let mut app = runtime.block_on(arm.build(None));
            app.more_headers = more_headers;
            app
        };
        let mut apps = ARMS.map(build);
        let mut rounds = vec![[[0.0; ARMS.len()]; 3]; ROUNDS];
        for (round, [first, replay, keyless]) in rounds.iter_mut().enumerate() {
            // Its cost grows with the keys in a session, so it gets a new one, and fewer keys.
            apps[4] = build(Arm::AxumIdempotent);
            let keys = new_keys();
            for arm in (0..ARMS.len()).map(|turn| (turn + round) % ARMS.len()) {
                let keys = if ARMS[arm] == Arm::AxumIdempotent { &keys[..160] } else { &keys };
                first[arm] = time(&runtime, tasks, &apps[arm], keys, keys.len());
                replay[arm] = time(&runtime, tasks, &apps[arm], keys, if arm == 0 { keys.len() } else { 0 });
                keyless[arm] = time(&runtime, tasks, &apps[arm], &vec![None; keys.len()], keys.len());
            }
        }
        let columns =
            ["Arm", "First call, µs", "× bare", "Added, × peer's", "Replay, µs", "× peer's", "No key, × bare"];
        table(&format!("In process, {title}: medians of {ROUNDS} rounds"), &columns);
        for (arm, name) in ARMS.iter().enumerate() {
            let each = rounds.iter().map(|[first, replay, keyless]| {
                let added = (first[arm] - first[0]) / (first[PEER] - first[0]);
                [
                    first[arm],
                    first[arm] / first[0],
                    added,
                    replay[arm],
                    replay[arm] / replay[PEER],
                    keyless[arm] / keyless[0],
                ]
            });
            let cells = (0..6).map(|column| match (column, each.clone().map(|row| row[column])) {
                (0 | 3, micros) => format!("{:.1}", median(micros)),
                (_, ratios) => spread(ratios),
            });
            println!("| {name} | {} |", cells.collect::<Vec<_>>().join(" | "));
        }
    }
}

pub fn scale() {
    let runtime = one_thread();
    let mut stores = [100_000, 1_000_000].map(|size| {
        let app = layered(once::Once::builder().build().unwrap());
        let stored: Vec<_> = (0..size / REQUESTS).map(|_| new_keys()).collect();
        for keys in &stored {
            time(&runtime, 1, &app, keys, REQUESTS);
        }
        (app, stored.into_iter())
    });
    let mut round = || {
        stores.each_mut().map(|(app, stored)| {
            [time(&runtime, 1, app, &new_keys()[..500], 500), time(&runtime, 1, app, &stored.next().unwrap(), 0)]
        })
    };
    let rounds: Vec<_> = (0..41).map(|_| round()).collect();
    table("A million keys against 100,000", &["Request", "Ratio"]);
    for (kind, name) in ["first call", "replay of an old key"].iter().enumerate() {
        println!("| {name} | {} |", spread(rounds.iter().map(|[small, large]| large[kind] / small[kind])));
    }
}
