//! A store that is busy or stalled. `scripts/load-test` runs these at full size.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use once::store::MemoryStore;
use once::{Error, OnInterrupt, Once, Operation};
use once_tests::{Fault, Faulty, Kind, Opened, Proxy, Server, Work, eventually, on_stores};
use tokio::task::JoinSet;

use crate::{HOUR, millis};

on_stores! {
    long_work_keeps_its_leases_on_few_connections: redis, postgres, pgbouncer, mysql, sqlite;
    a_stall_strands_no_key_and_opens_few_connections: redis, cluster, postgres, mysql;
    steady_traffic_is_served_again_after_a_stall: postgres;
    stalled_transactions_open_few_connections: postgres, mysql;
    transactions_that_call_a_guarded_function_do_not_starve_their_pool: postgres, mysql;
    finished_keys_replay_while_slow_transactions_fill_the_pool: postgres, mysql;
}

fn sized(full: usize) -> usize {
    if std::env::var_os("ONCE_TEST_FULL_SIZE").is_some() { full } else { full / 10 }
}

fn connections(server: &Server) -> usize {
    server.proxies.iter().map(Proxy::connections).sum()
}

/// How often each key has run.
#[derive(Clone)]
struct Runs(Arc<[AtomicUsize]>);

impl Runs {
    fn of(keys: usize) -> Self {
        Self((0..keys).map(|_| AtomicUsize::new(0)).collect())
    }

    fn call(&self, operation: &Operation, key: usize, work: &Work) -> impl Future<Output = Result<(), Error>> + use<> {
        let (runs, operation, work) = (self.clone(), operation.clone(), work.clone());
        async move {
            let work = async || {
                runs.0[key].fetch_add(1, SeqCst);
                work.pass().await;
                Ok(())
            };
            operation.execute(&key, &(), work).await
        }
    }

    /// Retries as a client would, and fails the test on any other error.
    fn settle(&self, operation: &Operation, key: usize, work: &Work) -> impl Future<Output = ()> + use<> {
        let (runs, operation, work) = (self.clone(), operation.clone(), work.clone());
        async move {
            for _ in 0..240 {
                match runs.call(&operation, key, &work).await {
                    Err(error) if error.is_retryable() => tokio::time::sleep(millis(250)).await,
                    result => return result.unwrap(),
                }
            }
            panic!("key {key} is stranded");
        }
    }

    fn count(&self, times: usize) -> usize {
        self.0.iter().filter(|runs| runs.load(SeqCst) == times).count()
    }
}

async fn long_work_keeps_its_leases_on_few_connections(kind: Kind) {
    let (server, keys, lease) = (Server::start_for_faults(kind).await, sized(10_000), millis(3000));
    let open = async || Opened::new(&server.url(), 10).await.builder().lease(lease).build().unwrap().operation("op");
    let (owner, other, runs, held) = (open().await, open().await, Runs::of(keys), Work::held());
    let running: JoinSet<_> = (0..keys).map(|key| runs.settle(&owner, key, &held)).collect();
    eventually("all have begun", async || (runs.count(0) == 0).then_some(())).await;
    for _ in 0..3 {
        tokio::time::sleep(lease).await;
        let retries = join_all((0..keys).step_by(10).map(|key| runs.call(&other, key, &Work::default()))).await;
        assert!(retries.iter().all(|retry| matches!(retry, Err(Error::InProgress))));
    }
    held.open();
    running.join_all().await;
    (0..keys).map(|key| runs.settle(&other, key, &held)).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(runs.count(1), keys);
    assert!(connections(&server) < 50, "{}", connections(&server));
}

async fn a_stall_strands_no_key_and_opens_few_connections(kind: Kind) {
    // More than the engine sends to Redis at a time, at either size.
    let (server, keys) = (Server::start_for_faults(kind).await, sized(6000).max(1500));
    let builder = Opened::new(&server.url(), 10).await.builder().store_timeout(millis(2000));
    let once = builder.on_interrupt(OnInterrupt::Hold).lease(HOUR).build().unwrap();
    let (operation, runs, work) = (once.operation("op"), Runs::of(keys + 1), Work::default());
    runs.settle(&operation, keys, &work).await;

    server.proxies.iter().for_each(Proxy::stall);
    let refused = (0..keys).map(|key| runs.call(&operation, key, &work)).collect::<JoinSet<_>>().join_all().await;
    assert!(refused.iter().all(|result| matches!(result, Err(Error::Store(_)))) && runs.count(0) == keys);
    server.proxies.iter().for_each(Proxy::heal);
    // The lease is an hour, so a claim that was not released would never let its retry through.
    (0..keys).map(|key| runs.settle(&operation, key, &work)).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(runs.count(1), keys + 1);
    // A Cluster's connection is the application's, and reconnects by its own rules.
    assert!(kind == Kind::Cluster || connections(&server) < 50, "{}", connections(&server));
}

async fn steady_traffic_is_served_again_after_a_stall(kind: Kind) {
    const TICK: Duration = millis(10);
    const STALL: std::ops::Range<usize> = 100..600;
    const TICKS: usize = STALL.end + 400;
    let (server, per_tick) = (Server::start_for_faults(kind).await, sized(100));
    let operation =
        Opened::new(&server.url(), 10).await.builder().store_timeout(millis(2000)).build().unwrap().operation("op");
    let (runs, work, mut calls, mut ticks) =
        (Runs::of(TICKS * per_tick), Work::default(), Vec::new(), tokio::time::interval(TICK));
    for tick in 0..TICKS {
        ticks.tick().await;
        match tick {
            _ if tick == STALL.start => server.proxies[0].stall(),
            _ if tick == STALL.end => server.proxies[0].heal(),
            _ => {}
        }
        calls.extend((0..per_tick).map(|at| tokio::spawn(runs.call(&operation, tick * per_tick + at, &work))));
    }
    let served: Vec<_> = join_all(calls).await.into_iter().map(|result| result.unwrap().is_ok()).collect();
    assert!(served[(STALL.end + 300) * per_tick..].iter().all(|served| *served));
    let refused = (0..served.len()).filter(|key| !served[*key]);
    refused.map(|key| runs.settle(&operation, key, &work)).collect::<JoinSet<_>>().join_all().await;
    assert_eq!((runs.count(1), served.contains(&false)), (served.len(), true));
    assert!(connections(&server) < 50, "{}", connections(&server));
}

/// Runs `work` in a transaction of either server's kind.
async fn in_transaction(
    kind: Kind,
    operation: &Operation,
    key: usize,
    work: impl Future<Output = Result<usize, Error>>,
) -> Result<usize, Error> {
    match kind {
        Kind::MySql => {
            operation.execute_in_transaction(&key, &(), async |_: &mut sqlx::MySqlConnection| work.await).await
        }
        _ => operation.execute_in_transaction(&key, &(), async |_: &mut sqlx::PgConnection| work.await).await,
    }
}

async fn stalled_transactions_open_few_connections(kind: Kind) {
    let (server, work) = (Server::start_for_faults(kind).await, Work::default());
    let operation =
        Opened::new(&server.url(), 5).await.builder().store_timeout(millis(500)).build().unwrap().operation("op");
    let call = async |key| in_transaction(kind, &operation, key, async { Ok(work.run().await) }).await;
    server.proxies[0].stall();
    let staggered = async |key| (tokio::time::sleep(millis(key as u64 * 5)).await, call(key).await).1;
    assert!(join_all((0..300).map(staggered)).await.iter().all(|result| matches!(result, Err(Error::Store(_)))));
    server.proxies[0].heal();
    for key in 0..20 {
        assert_eq!(eventually("the key runs", async || call(key).await.ok()).await, key + 1);
    }
    assert!(connections(&server) < 50, "{}", connections(&server));
}

async fn transactions_that_call_a_guarded_function_do_not_starve_their_pool(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let once = Opened::new(&server.url(), 5).await.builder().build().unwrap();
    let (outer, inner) = (once.operation("outer"), once.operation("inner"));
    let call =
        async |key| in_transaction(kind, &outer, key, inner.execute(&key, &(), async || Ok(work.run().await))).await;
    assert!(join_all((0..50).map(call)).await.iter().all(Result::is_ok));
    assert_eq!(work.runs(), 50);
}

async fn finished_keys_replay_while_slow_transactions_fill_the_pool(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let operation = Opened::new(&server.url(), 2).await.builder().build().unwrap().operation("op");
    let call = |key| in_transaction(kind, &operation, key, async { Ok(work.run().await) });
    call(0).await.unwrap();
    work.hold();
    let replays = async {
        work.started(3).await;
        (join_all([0; 20].map(call)).await, work.open()).0
    };
    let (slow, replays) = tokio::join!(join_all([1, 2].map(call)), replays);
    assert!(slow.iter().all(Result::is_ok) && replays.iter().all(|replay| matches!(replay, Ok(1))));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_custom_store_gets_a_bounded_number_of_claims_and_none_whose_caller_left() {
    let (store, sent, keys) = (Faulty::default(), Arc::new(AtomicUsize::new(0)), 1000);
    let once = Once::builder()
        .store(store.clone())
        .store_timeout(millis(200))
        .on_interrupt(OnInterrupt::Hold)
        .build()
        .unwrap();
    let (operation, runs, work, counter) = (once.operation("op"), Runs::of(keys), Work::default(), sent.clone());
    store.plan(move |_| (counter.fetch_add(1, SeqCst), Some(Fault::Stall)).1);
    assert!(join_all((0..keys).map(|key| runs.call(&operation, key, &work))).await.iter().all(Result::is_err));
    assert_eq!(sent.load(SeqCst), 256);
    store.heal();
    once.drain().await;
    assert_eq!(store.inner.used_bytes(), 0);
    join_all((0..keys).map(|key| runs.settle(&operation, key, &work))).await;
    assert_eq!(runs.count(1), keys);
}

#[tokio::test]
async fn results_of_running_work_pass_the_memory_budget_by_at_most_their_size() {
    const RESULT: usize = 900 << 10;
    let (store, keys, work) = (MemoryStore::builder().max_bytes(64 << 20).build(), sized(1000), Work::held());
    let operation = Once::builder().store(store.clone()).build().unwrap().operation("op");
    let call = async |key: usize| {
        operation.execute(&key, &(), async || Ok::<_, Error>((work.run().await, "x".repeat(RESULT)).1)).await
    };
    tokio::join!(join_all((0..keys).map(call)), async { (work.started(keys).await, work.open()) });
    assert!((keys * RESULT..keys * (RESULT + 600)).contains(&(store.used_bytes() as usize)));
    assert!(matches!((call(keys).await, call(0).await), (Err(Error::Store(_)), Ok(_))) && work.runs() == keys);
}
