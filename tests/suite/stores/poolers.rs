//! PgBouncer, where it behaves unlike the server behind it.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use once::{Error, Once};
use once_tests::{Kind, Opened, Server, Sql, Work, eventually, on_stores};
use sqlx::{Executor, PgConnection};

use crate::transactions::bank::{Bank, pay};

on_stores! {
    a_lease_holds_when_a_session_pooler_has_one_connection: other_drivers;
    // The names of SeaORM's statements would collide on the one server connection. Its errors are sqlx's.
    connections_that_a_pooler_closed_while_idle_are_replaced: postgres, diesel, diesel_bb8, tokio_postgres;
}

const POOL: u32 = 3;
const LEASE: Duration = Duration::from_secs(3);

async fn call(once: &Once, key: usize, work: &Work) -> Result<usize, Error> {
    once.operation("op").lease(LEASE).execute(&key, &(), async || Ok(work.run().await)).await
}

/// In session mode, with a server connection for each of the application's, and `spare` more.
async fn session_mode(spare: u32) -> (Server, Once, sqlx::PgPool) {
    let server = Server::start_pgbouncer(&format!("pool_mode = session\ndefault_pool_size = {}", POOL + spare)).await;
    let opened = Opened::new(&server.url(), POOL).await;
    let Opened::Postgres(_, pool) = opened.clone() else { unreachable!() };
    for mut connection in try_join_all((0..POOL).map(|_| pool.acquire())).await.unwrap() {
        sqlx::raw_sql("SELECT 1").execute(&mut *connection).await.unwrap();
    }
    (server, opened.builder().build().unwrap(), pool)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server: run scripts/test-all"]
async fn calls_use_the_pool_when_a_session_pooler_has_no_connection_to_spare() {
    let ((_server, once, _), work) = (session_mode(0).await, Work::default());
    for key in 0..20 {
        assert_eq!(call(&once, key, &work).await.unwrap(), key + 1);
    }
    for result in join_all((0..40).map(|key| call(&once, key, &work))).await {
        result.unwrap();
    }
    assert_eq!(work.runs(), 40);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_lease_is_renewed_when_a_session_pooler_has_no_connection_for_renewals() {
    let case = async |(spare, handlers)| {
        let ((server, once, pool), work, second_run) = (session_mode(spare).await, Work::held(), Work::default());
        let other = Opened::new(&server.url().replace("pooled", "roomy"), 1).await.builder().build().unwrap();
        let retry = async {
            work.started(1).await;
            let _busy = try_join_all((0..handlers).map(|_| pool.acquire())).await.unwrap();
            tokio::time::sleep(LEASE * 2).await;
            let retry = call(&other, 0, &second_run).await;
            assert_eq!(second_run.runs(), 0, "{spare} to spare, {handlers} in use");
            assert!(matches!(retry, Err(Error::InProgress)));
            work.open();
        };
        assert_eq!(tokio::join!(call(&once, 0, &work), retry).0.unwrap(), 1);
        assert_eq!((call(&other, 0, &work).await.unwrap(), work.runs()), (1, 1));
    };
    for settings in [(1, 0), (1, POOL), (0, 0)] {
        case(settings).await;
    }
}

async fn a_lease_holds_when_a_session_pooler_has_one_connection(kind: Kind) {
    let server = Server::start_pgbouncer("pool_mode = session\ndefault_pool_size = 1").await;
    let once = Opened::new(&server.url_for(kind), 1).await.builder().build().unwrap();
    let other = Opened::new(&server.url().replace("pooled", "roomy"), 1).await.builder().build().unwrap();
    let slow = Work::held();
    let meanwhile = async {
        slow.started(1).await;
        let work = Work::default();
        for key in 1..=8 {
            assert_eq!(call(&once, key, &work).await.unwrap(), key);
        }
        tokio::time::sleep(LEASE * 3 / 2).await;
        assert!(matches!(call(&other, 0, &work).await, Err(Error::InProgress)));
        assert_eq!(work.runs(), 8);
        slow.open();
    };
    assert_eq!(tokio::join!(call(&once, 0, &slow), meanwhile).0.unwrap(), 1);
}

async fn connections_that_a_pooler_closed_while_idle_are_replaced(kind: Kind) {
    // The other drivers prepare statements, which are only on the server connection that prepared them.
    let size = if kind == Kind::Postgres { 4 } else { 1 };
    let server = Server::start_pgbouncer(&format!("default_pool_size = {size}\nclient_idle_timeout = 1")).await;
    let store = Opened::new(&server.url_for(kind), 1).await;
    let bank = Bank::on(server, store, |builder| builder).await;
    for result in join_all((0..8).map(|key| call(&bank.once, key, &bank.work))).await {
        result.unwrap();
    }
    bank.server.pooler_has_no_clients().await;
    assert_eq!((call(&bank.once, 8, &bank.work).await.unwrap(), bank.work.runs()), (9, 9));
    bank.send(pay()).await.assert_ran("run 10");
}

/// A slow transaction looks for its record on a second connection, which the pooler cannot serve until the first is free.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_transaction_that_is_slow_to_begin_does_not_wait_for_its_own_server_connection() {
    let (server, work) = (Server::start_pgbouncer("default_pool_size = 1").await, Work::default());
    let once = Opened::new(&server.url(), 1).await.builder().build().unwrap();
    let outside = Sql::connect(&server.url().replace("pooled", "roomy")).await;
    for _first_call_and_replay in 0..2 {
        let mut lock = outside.0.begin().await.unwrap();
        lock.execute("LOCK TABLE once_records").await.unwrap();
        let unlock = async {
            let slow = "SELECT COUNT(*) FROM pg_locks WHERE waitstart < now() - interval '0.5 s'";
            eventually("the call is slow", async || (outside.number(slow).await > 0).then_some(())).await;
            lock.rollback().await.unwrap();
        };
        let operation = once.operation("op");
        let call = operation.execute_in_transaction(&"k", &(), async |_: &mut PgConnection| Ok(work.run().await));
        let (result, ()): (Result<usize, Error>, _) = tokio::join!(call, unlock);
        assert_eq!((result.unwrap(), work.runs()), (1, 1));
    }
}
