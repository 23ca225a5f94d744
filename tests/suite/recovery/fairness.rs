//! One name's backlog makes no other name wait.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use once::recovery::Background;
use once::{Error, Once, OnceBuilder, idempotent};
use once_tests::{AnyStore, Work, eventually, on_every_store};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::on_a_manual_clock;

on_every_store! {
    a_job_behind_pages_of_another_names_backlog_starts_while_that_is_stuck,
}

/// An instance with two names, whose work goes through these.
fn two_names(builder: OnceBuilder, works: [&Work; 2]) -> (Once, [Background<u32, usize>; 2]) {
    let once = builder.build().unwrap();
    let register = |name, work: Work| {
        once.operation(name).background(move |_| {
            let work = work.clone();
            async move { Ok::<_, Error>(work.run().await) }
        })
    };
    let jobs = [register("bulk", works[0].clone()).unwrap(), register("urgent", works[1].clone()).unwrap()];
    (once, jobs)
}

async fn a_job_behind_pages_of_another_names_backlog_starts_while_that_is_stuck(store: &AnyStore) {
    const BACKLOG: u32 = 1700;
    let (bulk, urgent) = (Work::held(), Work::default());
    let (producer, [save_bulk, save_urgent]) = two_names(store.builder(), [&bulk, &urgent]);
    producer.recovery().only(["bulk", "urgent"]).manual().unwrap();
    let save = async |key| drop(save_bulk.job(&key, key).await.unwrap());
    stream::iter(0..BACKLOG).for_each_concurrent(8, save).await;
    let before_the_start = save_urgent.job("before", 0).await.unwrap();

    let (worker, _) = two_names(store.builder(), [&bulk, &urgent]);
    worker.recovery().only(["bulk", "urgent"]).concurrency(16).allow_loss().start().unwrap();
    before_the_start.result().await.unwrap();
    bulk.started(12).await;
    save_urgent.job("after", 0).await.unwrap().result().await.unwrap();
    assert_eq!((bulk.runs(), urgent.runs()), (12, 2));

    bulk.open();
    for runs in (100..=BACKLOG as usize).step_by(100) {
        bulk.started(runs).await;
    }
    worker.shutdown().await;
    assert_eq!(bulk.runs(), BACKLOG as usize);
}

#[tokio::test(start_paused = true)]
async fn a_job_starts_within_two_seconds_behind_20_000_keys_that_fail_slowly() {
    let (builder, ..) = on_a_manual_clock();
    let started = Arc::new(Mutex::new(Vec::new()));
    let instance = |slots| {
        let (once, started) = (builder().runtime(Handle::current()).build().unwrap(), started.clone());
        let fail_slowly = async |(): ()| {
            sleep(Duration::from_secs(5)).await;
            Err::<(), _>(Error::InvalidScope)
        };
        let note_start = move |(): ()| {
            started.lock().unwrap().push(Instant::now());
            std::future::ready(Ok::<_, Error>(()))
        };
        let jobs = (once.operation("slow").background(fail_slowly), once.operation("other").background(note_start));
        once.recovery().only(["slow", "other"]).concurrency(slots).start().unwrap();
        (jobs.0.unwrap(), jobs.1.unwrap())
    };
    let (slow, other) = instance(0);
    for key in 0..20_000 {
        slow.job(&key, ()).await.unwrap();
    }
    let _worker = instance(64);
    for key in 0..4 {
        sleep(Duration::from_millis(700)).await;
        let saved_at = Instant::now();
        other.job(&key, ()).await.unwrap().result().await.unwrap();
        assert!(started.lock().unwrap()[key] - saved_at <= Duration::from_secs(2));
    }
}

#[derive(Default)]
pub(super) struct Gauge {
    gate: Work,
    running: AtomicUsize,
    most: AtomicUsize,
}

#[idempotent(name = "limited", key = number, background, concurrency = 3, skip(gauge))]
async fn limited(gauge: &Gauge, number: u32) -> Result<(), Error> {
    gauge.most.fetch_max(gauge.running.fetch_add(1, SeqCst) + 1, SeqCst);
    gauge.gate.run().await;
    tokio::task::yield_now().await;
    gauge.running.fetch_sub(1, SeqCst);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn concurrency_limits_a_name_whether_its_jobs_start_at_once_or_are_queued() {
    let (once, gauge) = (Once::builder().build().unwrap(), Arc::new(Gauge::default()));
    gauge.gate.hold();
    once.recovery().only(["limited"]).provide(gauge.clone()).allow_loss().start().unwrap();
    for number in 0..50 {
        once.task_scope(async { limited(number).await }).await.unwrap();
    }
    gauge.gate.started(3).await;
    gauge.gate.open();
    eventually("every job has run", async || (gauge.gate.runs() == 50).then_some(())).await;
    assert_eq!(gauge.most.load(SeqCst), 3);
    let refused = once.operation("none").concurrency(0).background(async |(): ()| Ok::<_, Error>(()));
    assert_eq!(refused.unwrap_err().setting(), "concurrency");
}
