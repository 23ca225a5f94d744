//! The commit rules of `docs/transactions.md`.

use once_driver_tests::{Database, Driver, on_each_driver};
use once_rig::{Kind, Server, post};

on_each_driver! {
    writes_and_record_commit_by_the_answer,
    a_commit_that_fails_is_a_503_and_leaves_nothing,
    a_commit_whose_reply_is_lost_is_a_503_and_the_retry_replays,
    a_nested_transaction_is_a_savepoint,
    serializable_work_replays_and_a_conflict_is_a_503,
    work_may_set_its_own_role_and_search_path,
}

async fn writes_and_record_commit_by_the_answer(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 1).await;
    app.send("/transaction", "ok", "insert 1").await.assert_ran("1");
    app.send("/transaction", "ok", "insert 1").await.assert_replay("1");
    assert_eq!(app.send("/transaction", "ok", "insert 2").await.status, 422);
    for (key, script, status, is_stored) in [
        ("declined", "insert 3 | failing-sql SELECT 1 / 0 | status 402", 402, true),
        ("redirect", "insert 4 | status 307", 307, true),
        ("failed", "insert 5 | status 500", 500, false),
    ] {
        let before = app.runs();
        let answers = [app.send("/transaction", key, script).await, app.send("/transaction", key, script).await];
        assert_eq!(answers.map(|answer| (answer.status, answer.replayed())), [(status, false), (status, is_stored)]);
        assert_eq!(app.runs() - before, if is_stored { 1 } else { 2 });
    }
    assert_eq!(post("/transaction").body("insert 6").to(&app.router()).await.status, 200);
    assert_eq!((database.orders().await, database.records().await), (vec![1, 4, 6], 3));
}

async fn a_commit_that_fails_is_a_503_and_leaves_nothing(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 1).await;
    database.run("ALTER TABLE orders ADD UNIQUE (amount) DEFERRABLE INITIALLY DEFERRED").await;
    for script in ["insert 1 | insert 1", "insert 1 | failing-sql SELECT 1 / 0", "insert 1 | sql ROLLBACK"] {
        assert_eq!(app.send("/transaction", "k", script).await.status, 503, "{script}");
        assert_eq!((database.orders().await, database.records().await), (vec![], 0));
        app.once.drain().await;
        database.no_transaction_stays_open().await;
    }
    app.send("/transaction", "k", "insert 1").await.assert_ran("4");
}

async fn a_commit_whose_reply_is_lost_is_a_503_and_the_retry_replays(driver: Driver) {
    let database = Database::on(Server::start_for_faults(Kind::Postgres).await).await;
    let app = database.app(driver, 1).await;
    let first = app.send("/transaction", "k", "insert 1 | wait");
    app.started(1).await;
    database.server.proxies[0].lose_reply_to(b"COMMIT");
    app.open();
    assert_eq!(first.await.status, 503);
    app.once.drain().await;
    app.send("/transaction", "k", "insert 1 | wait").await.assert_replay("1");
    assert_eq!((database.orders().await, app.runs()), (vec![1], 1));
}

async fn a_nested_transaction_is_a_savepoint(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 1).await;
    assert_eq!(app.send("/transaction", "a", "nested-commit 1 | status 500").await.status, 500);
    assert_eq!(app.send("/transaction", "b", "nested-commit 2 | status 402").await.status, 402);
    app.send("/transaction", "c", "insert 3 | nested-rollback 4 | nested-commit 5").await.assert_ran("3");
    app.send("/transaction", "d", "insert 6 | nested-rollback 7").await.assert_ran("4");
    assert_eq!(database.orders().await, [3, 5, 6]);
}

async fn serializable_work_replays_and_a_conflict_is_a_503(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 2).await;
    // Each reads what the other writes, which only this level refuses. The lock shows that it has written.
    let script = "sql SELECT count(*) FROM orders | insert 1 | sql SELECT pg_advisory_xact_lock_shared(7) | wait";
    let both = ["a", "b"].map(|key| app.send("/serializable", key, script));
    let writers = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid) = (0, 7)";
    once_rig::eventually("both have written", async || (database.number(writers).await == 2).then_some(())).await;
    app.open();
    let mut statuses: Vec<_> = futures_util::future::join_all(both).await.iter().map(|answer| answer.status).collect();
    statuses.sort();
    assert_eq!(statuses, [200, 503]);
    database.no_transaction_stays_open().await;
    for key in ["a", "b"] {
        assert_eq!(app.send("/serializable", key, script).await.status, 200);
    }
    assert_eq!((database.orders().await, app.runs()), (vec![1, 1], 3));
}

async fn work_may_set_its_own_role_and_search_path(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 1).await;
    database.run("CREATE ROLE tenant; GRANT ALL ON orders TO tenant").await;
    let script = "sql SET LOCAL ROLE tenant | insert 1 | sql SET LOCAL search_path = nowhere";
    app.send("/transaction", "k", script).await.assert_ran("1");
    app.send("/transaction", "k", script).await.assert_replay("1");
    assert_eq!(database.orders().await, [1]);
}

/// SeaORM rolls back the whole transaction when a nested `begin` fails, so later statements commit by themselves.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn work_that_goes_on_after_a_failed_nested_begin_does_not_run_again() {
    const FAILS: &str = "insert 1 | failing-sql SELECT 1 / 0 | failing-nested";
    let database = Database::start().await;
    let app = database.app(Driver::SeaOrm, 1).await;
    for path in ["/transaction", "/steps"] {
        for (ending, goes_on) in [("status 500", false), ("insert 2", true), ("insert 2 | status 500", true)] {
            let script = format!("{FAILS} | {} {ending}", if goes_on { "ignored-sql SELECT 1 |" } else { "" });
            let (key, runs) = (format!("{path} {ending}"), app.runs());
            for _ in 0..2 {
                assert!(app.send(path, &key, &script).await.status >= 500, "{key}");
            }
            let expected = if goes_on { (1, vec![2]) } else { (2, vec![]) };
            assert_eq!((app.runs() - runs, database.orders().await), expected, "{key}");
            database.run("DELETE FROM orders").await;
        }
    }
    app.send("/transaction", "the pool is still usable", "insert 3").await;
    assert_eq!(database.orders().await, [3]);
    database.no_transaction_stays_open().await;
}
