//! Empty jobs on PostgreSQL beside River, with a pool of 16 and 64 workers. The arms take turns within each round.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use once::recovery::Background;
use once::store::PostgresStore;
use once::{Error, Once};
use riverqueue::migrate::PostgresMigrator;
use riverqueue::{Client, JobArgs, QueueConfig, WorkContext, WorkOutcome, Workers};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, PgPool};
use tokio::task::JoinSet;

use crate::executor::{ROUNDS, run, start};
use crate::{median, spread, table};

const JOBS: usize = 12_800;
const CALLERS: usize = 64;
const WORKERS: usize = 64;

static RUNS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum Load {
    /// Callers save jobs while the workers run.
    HandedIn,
    /// Every job is saved before the workers start.
    Backlog,
}

pub async fn beside_river() {
    let (_server, pool) = start().await;
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    PostgresMigrator::new(pool.clone()).migrate_up().await.unwrap();
    let columns = ["Load", "River, a second", "once, a second", "× River"];
    table(&format!("{JOBS} empty jobs, until all are finished: medians of {ROUNDS} rounds"), &columns);
    for (load, label) in [(Load::HandedIn, "64 callers hand them in"), (Load::Backlog, "A backlog")] {
        let mut rounds = [[0.0; 2]; ROUNDS];
        for (round, rates) in rounds.iter_mut().enumerate() {
            for at in [round % 2, 1 - round % 2] {
                run(&pool, "TRUNCATE once_records, river_job; CHECKPOINT").await;
                rates[at] = if at == 0 { on_river(&pool, load).await } else { on_once(&pool, &store, load).await };
                assert_eq!(RUNS.swap(0, Relaxed), JOBS, "each job runs once");
            }
        }
        let [river, once] = [0, 1].map(|at| median(rounds.map(|rates| rates[at])));
        println!("| {label} | {river:.0} | {once:.0} | {} |", spread(rounds.map(|[river, once]| once / river)));
    }
}

async fn on_once(pool: &PgPool, store: &PostgresStore, load: Load) -> f64 {
    let instance = |workers| {
        let once = Once::builder().store(store.clone()).build().unwrap();
        let work = async |_: usize| {
            RUNS.fetch_add(1, Relaxed);
            Ok::<_, Error>(())
        };
        let jobs = once.operation("empty").background(work).unwrap();
        once.recovery().only(["empty"]).concurrency(workers).start().unwrap();
        (once, jobs)
    };
    let save = |jobs: Background<usize, ()>, number| async move { drop(jobs.job(&number, number).await.unwrap()) };
    if load == Load::Backlog {
        let (once, jobs) = instance(0);
        hand_in(jobs, save).await;
        once.shutdown().await;
    }
    let started = Instant::now();
    let (once, jobs) = instance(WORKERS);
    if load == Load::HandedIn {
        hand_in(jobs, save).await;
    }
    let rate = rate_when_none_is_left(pool, "once_records WHERE record IS NULL", started).await;
    once.shutdown().await;
    rate
}

#[derive(Clone, Debug, Deserialize, JobArgs, Serialize)]
#[river(kind = "empty")]
struct Empty {
    number: usize,
}

async fn on_river(pool: &PgPool, load: Load) -> f64 {
    let work = async |_: WorkContext, _: riverqueue::Job<Empty>| {
        RUNS.fetch_add(1, Relaxed);
        Ok::<_, riverqueue::BoxError>(WorkOutcome::Complete)
    };
    let mut workers = Workers::new();
    workers.add_fn(work).unwrap();
    let client = Client::builder(pool.clone())
        .workers(workers)
        .queue("default", QueueConfig::new(WORKERS))
        .fetch_cooldown(Duration::from_millis(1))
        .build()
        .unwrap();
    let save = |client: Client, number| async move { drop(client.insert(Empty { number }).await.unwrap()) };
    if load == Load::Backlog {
        hand_in(client.clone(), save).await;
    }
    let started = Instant::now();
    let mut running = client.start().unwrap();
    if load == Load::HandedIn {
        hand_in(client, save).await;
    }
    let rate = rate_when_none_is_left(pool, "river_job WHERE state <> 'completed'", started).await;
    running.stop().await.unwrap();
    rate
}

async fn hand_in<C: Clone + Send + 'static, F: Future<Output = ()> + Send + 'static>(
    client: C,
    save: fn(C, usize) -> F,
) {
    let caller = |first| {
        let client = client.clone();
        async move {
            for number in (first..JOBS).step_by(CALLERS) {
                save(client.clone(), number).await;
            }
        }
    };
    (0..CALLERS).map(caller).collect::<JoinSet<_>>().join_all().await;
}

/// The database is asked only once every job has run, so that asking slows neither arm.
async fn rate_when_none_is_left(pool: &PgPool, unfinished: &str, started: Instant) -> f64 {
    let select = format!("SELECT 1 FROM {unfinished} LIMIT 1");
    while RUNS.load(Relaxed) < JOBS
        || sqlx::query(AssertSqlSafe(&*select)).fetch_optional(pool).await.unwrap().is_some()
    {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    JOBS as f64 / started.elapsed().as_secs_f64()
}
