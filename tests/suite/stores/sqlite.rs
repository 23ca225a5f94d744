//! SQLite has one writer, so the work's own transaction can block its renewals.

use futures_util::future::join_all;
use once::store::SqliteStore;
use once::{Error, OnInterrupt, Once};
use once_tests::{Kind, Opened, Server, Work, eventually};
use sqlx::SqlitePool;

use crate::millis;

/// Holds the write lock for three leases, twice, while `retrying` sends retries.
async fn runs_once_while_holding_the_write_lock(owner: Once, retrying: Once, pool: SqlitePool) {
    let (work, lease) = (Work::default(), millis(600));
    let first = owner.operation("op").lease(lease);
    let first = first.execute("k", &(), async || {
        let run = work.run().await;
        for _ in 0..2 {
            let transaction = pool.begin_with("BEGIN IMMEDIATE").await.unwrap();
            tokio::time::sleep(lease * 3).await;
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
