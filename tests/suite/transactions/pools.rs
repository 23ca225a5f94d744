//! Transactions share the application's pool, whatever state it is in.

use std::time::Duration;

use futures_util::future::join_all;
use once_tests::{Kind, Opened, Server, Sql, Work, on_stores, post, with_sql};

use super::bank::{Bank, pay, router};

on_stores! {
    leases_go_on_while_handlers_fill_the_pool: postgres, other_drivers;
    a_transaction_never_commits_what_the_application_left_open: postgres, other_drivers;
    connections_that_the_server_closed_are_replaced: postgres, other_drivers;
}

async fn leases_go_on_while_handlers_fill_the_pool(kind: Kind) {
    const LEASE: Duration = Duration::from_secs(2);
    let bank = Bank::with(kind, 2, |builder| builder.lease(LEASE)).await;
    bank.send(pay()).await.assert_ran("run 1");
    bank.work.hold();
    let slow = [post("/").key("a"), post("/lease").key("b")].map(|call| call.spawn(&bank.app));
    bank.work.started(3).await;
    let _last_connection = bank.store.take_connection().await;
    tokio::time::sleep(LEASE * 3 / 2).await;

    let without_gate = router(kind, &bank.once, &Work::default());
    post("/lease").key("c").to(&without_gate).await.assert_ran("run 1");
    bank.send(pay()).await.assert_replay("run 1");
    let branch = bank.branch_on(Kind::Postgres, |builder| builder).await;
    assert_eq!(post("/lease").key("b").to(&branch).await.status, 409);
    bank.work.open();
    assert!(join_all(slow).await.into_iter().all(|answer| answer.unwrap().status == 200));
}

async fn a_transaction_never_commits_what_the_application_left_open(kind: Kind) {
    const LEFT_OPEN: &str = "BEGIN; INSERT INTO orders VALUES (0)";
    let server = Server::start(kind).await;
    Sql::connect(&server.url()).await.run("CREATE TABLE orders (amount INTEGER NOT NULL)").await;
    let store = Opened::unmigrated(&server.url(), 1).await;
    store.run_on_pool(LEFT_OPEN).await;
    with_sql!(store, |store, _| store.migrate().await.unwrap());
    let bank = Bank::on(server, store, |builder| builder).await;
    for (run, path) in (1..).zip(["/", "/serializable", "/lease"]) {
        bank.store.run_on_pool(LEFT_OPEN).await;
        bank.send(post(path).key(path)).await.assert_ran(&format!("run {run}"));
        bank.store.run_on_pool(LEFT_OPEN).await;
        bank.send(post(path).key(path)).await.assert_replay(&format!("run {run}"));
    }
    assert_eq!((bank.amounts().await, bank.rows().await), (vec![1, 1], (2, 3)));
}

async fn connections_that_the_server_closed_are_replaced(kind: Kind) {
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 2).await;
    let bank = Bank::on(server, store, |builder| builder).await;
    for key in ["a", "b"] {
        for path in ["/lease", "/"] {
            assert_eq!(bank.send(post(path).key(format!("{path}{key}"))).await.status, 200);
        }
        let others = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
        bank.sql.run(&format!("SELECT pg_terminate_backend(pid, 5000) {others}")).await;
    }
    assert_eq!(bank.work.runs(), 4);
}
