//! SQLite has one writer, so the work's own transaction can block its renewals.

use std::time::Duration;

use futures_util::future::join_all;
use once::store::{SqliteStore, State};
use once::{Error, Namespace, OnInterrupt, Once, RecordId};
use once_tests::{Kind, Opened, Server, Work, eventually};
use sqlx::SqlitePool;

use crate::millis;

/// Holds the write lock for two leases, twice, while `retrying` sends retries.
async fn runs_once_while_holding_the_write_lock(owner: Once, retrying: Once, pool: SqlitePool) {
    let (work, lease) = (Work::default(), millis(1000));
    let first = owner.operation("op").lease(lease);
    let first = first.execute("k", &(), async || {
        let run = work.run().await;
        for _ in 0..2 {
            let transaction = pool.begin_with("BEGIN IMMEDIATE").await.unwrap();
            tokio::time::sleep(lease * 2).await;
            transaction.commit().await.unwrap();
        }
        Ok::<_, Error>(run)
    });
    let retry = async |on_interrupt| {
        work.started(1).await;
        let operation = retrying.operation("op").lease(lease).on_interrupt(on_interrupt);
        let attempt = async || {
            let result = operation.execute("k", &(), async || Ok(work.run().await)).await;
            Some(result).filter(|result| !result.as_ref().is_err_and(Error::is_retryable))
        };
        eventually("the key has settled", attempt).await.unwrap()
    };
    let (first, retries) =
        tokio::join!(first, join_all([OnInterrupt::Retry, OnInterrupt::Hold].repeat(2).into_iter().map(retry)));
    assert_eq!((first.unwrap(), retries, work.runs()), (1, vec![1; 4], 1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn work_that_holds_the_write_lock_past_its_lease_is_not_taken_over_by_another_instance() {
    let server = Server::start(Kind::Sqlite).await;
    let (one, other) = (Opened::new(&server.url(), 4).await, Opened::new(&server.url(), 4).await);
    let Opened::Sqlite(_, pool) = one.clone() else { unreachable!() };
    let [owner, retrying] = [one, other].map(|opened| opened.builder().store_timeout(millis(1000)).build().unwrap());
    runs_once_while_holding_the_write_lock(owner, retrying, pool).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn work_that_holds_the_write_lock_of_an_in_memory_database_is_not_taken_over() {
    let pool = SqlitePool::connect("sqlite::memory:").await.unwrap();
    let store = SqliteStore::new(pool.clone());
    store.migrate().await.unwrap();
    let once = Once::builder().store(store).build().unwrap();
    runs_once_while_holding_the_write_lock(once.clone(), once, pool).await;
}

/// The renewal of `blocked` waits for the write lock, and the next renewals wait for that one.
async fn a_lease_stays_alive_behind_a_blocked_renewal(blocked: Duration, lease: Duration) {
    let (server, work) = (Server::start(Kind::Sqlite).await, Work::held());
    let (one, other) = (Opened::new(&server.url(), 4).await, Opened::new(&server.url(), 4).await);
    let Opened::Sqlite(_, pool) = other.clone() else { unreachable!() };
    let [owner, other] = [one, other].map(|opened| opened.builder().build().unwrap());
    let call = async |once: &Once, key, lease| {
        once.operation("op").lease(lease).execute(key, &(), async || Ok::<_, Error>(work.run().await)).await
    };
    let watch = async {
        work.started(2).await;
        let (_lock, mut lapses) = (pool.begin_with("BEGIN IMMEDIATE").await.unwrap(), 0);
        for _ in 0..400 {
            let key = other.inspect(RecordId::new(Namespace::Function("op"), None, "k")).await.unwrap().unwrap();
            lapses += usize::from(!matches!(key.state, State::Running(_)));
            tokio::time::sleep(millis(10)).await;
        }
        work.open();
        lapses
    };
    let (_, result, lapses) = tokio::join!(call(&owner, "blocked", blocked), call(&owner, "k", lease), watch);
    assert_eq!((lapses, call(&other, "k", lease).await.unwrap(), work.runs()), (0, result.unwrap(), 2));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_lease_stays_alive_while_a_longer_ones_renewal_waits_for_the_write_lock() {
    a_lease_stays_alive_behind_a_blocked_renewal(millis(3150), millis(1000)).await;
}

async fn no_live_key_runs_twice_among_64_callers(lease: Duration) {
    let server = Server::start(Kind::Sqlite).await;
    let (one, other) = (Opened::new(&server.url(), 4).await, Opened::new(&server.url(), 4).await);
    let (instances, work) = ([one, other].map(|opened| opened.builder().build().unwrap()), Work::default());
    let call = async |once: &Once, key: usize| {
        let slow = async || {
            let run = work.run().await;
            tokio::time::sleep(lease * 3).await;
            Ok::<_, Error>(run)
        };
        let attempt = async || once.operation("op").lease(lease).execute(&key, &(), slow).await.ok();
        eventually("the key has settled", attempt).await
    };
    let keys = 2500 / lease.as_millis() as usize;
    let callers = (0..32).map(async |caller| {
        for key in 0..keys {
            join_all(instances.iter().map(|once| call(once, caller * keys + key))).await;
        }
    });
    join_all(callers).await;
    assert_eq!(work.runs(), 32 * keys);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "slow: run scripts/test-all"]
async fn no_live_key_runs_twice_under_a_lease_of_100_ms() {
    no_live_key_runs_twice_among_64_callers(millis(100)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_lease_too_short_to_outlast_a_wait_for_the_write_lock_is_kept_alive() {
    a_lease_stays_alive_behind_a_blocked_renewal(millis(130), millis(100)).await;
}
