//! The commit rules.

use futures_util::future::join_all;
use once::{Error, Isolation, OnInterrupt, Once, idempotent};
use once_tests::{Kind, Work, eventually, on_stores, post};
use sqlx::{Executor, MySqlConnection, PgConnection, SqliteConnection};

use super::bank::{Bank, pay, router};
use crate::functions::PayError;
use crate::{HOUR, millis};

const UNAVAILABLE: &str = "idempotency_store_unavailable";

on_stores! {
    success_commits_the_writes_and_the_record_on_a_pool_of_one: postgres, pgbouncer, mysql, sqlite, other_drivers;
    a_stored_4xx_keeps_only_the_record_even_after_a_failed_statement: postgres, pgbouncer, mysql, sqlite, other_drivers;
    a_redirect_commits_its_writes_and_so_keeps_its_record: sqlite, other_drivers;
    anything_else_rolls_both_back: postgres, pgbouncer, mysql, sqlite, other_drivers;
    without_a_key_the_handler_still_gets_its_transaction: postgres, pgbouncer, mysql, sqlite, other_drivers;
    a_nested_transaction_is_a_savepoint: postgres, pgbouncer, mysql, sqlite, other_drivers;
    a_leaked_nested_transaction_is_never_a_success: postgres, pgbouncer, mysql, sqlite;
    a_transaction_that_ended_midway_is_never_a_success: postgres, mysql, sqlite, other_drivers;
    a_failed_statement_that_the_handler_ignores_is_never_a_success: postgres, other_drivers;
    a_deferred_constraint_that_fails_at_commit_is_a_503: postgres, pgbouncer, sqlite, other_drivers;
    a_serialization_failure_is_a_503_and_the_retry_runs: postgres, other_drivers;
    a_commit_whose_reply_is_lost_is_a_503_and_the_retry_replays: postgres, pgbouncer, mysql, other_drivers;
    duplicates_get_409_at_once_and_concurrent_replays_all_succeed: postgres, pgbouncer, mysql, sqlite;
    waiters_on_any_instance_get_the_one_result: postgres, pgbouncer, mysql, sqlite;
    an_expired_key_runs_again: postgres, pgbouncer, mysql, sqlite;
    a_client_that_leaves_does_not_undo_the_work: postgres, mysql, sqlite;
    a_stream_commits_and_is_not_replayable: postgres, mysql, sqlite;
    the_primary_key_is_the_last_guard: postgres, mysql;
    serializable_keys_do_not_fail_each_other: postgres, pgbouncer;
    the_server_is_told_to_notice_a_vanished_host_within_a_lease: postgres;
    isolation_sets_the_level: postgres, mysql;
    functions_and_the_executor_follow_the_same_rules: sqlite;
}

async fn success_commits_the_writes_and_the_record_on_a_pool_of_one(kind: Kind) {
    let bank = Bank::open(kind).await;
    bank.send(pay()).await.assert_ran("run 1");
    bank.send(pay()).await.assert_replay("run 1");
    bank.send(pay().body("other")).await.assert_problem(422, "idempotency_key_conflict");
    assert_eq!(bank.rows().await, (1, 1));
}

async fn a_stored_4xx_keeps_only_the_record_even_after_a_failed_statement(kind: Kind) {
    let bank = Bank::open(kind).await;
    let first = bank.send(pay().header("x-sql", "INSERT INTO orders VALUES (NULL)").header("x-status", "409")).await;
    assert_eq!((first.status, first.text()), (409, "run 1"));
    let replay = bank.send(pay()).await;
    replay.assert_replay("run 1");
    assert_eq!(replay.status, 409);
    assert_eq!(bank.rows().await, (0, 1));
}

async fn a_redirect_commits_its_writes_and_so_keeps_its_record(kind: Kind) {
    let bank = Bank::open(kind).await;
    assert_eq!(bank.send(pay().header("x-status", "307")).await.status, 307);
    let replay = bank.send(pay()).await;
    replay.assert_replay("run 1");
    assert_eq!(replay.status, 307);
    assert_eq!(bank.rows().await, (1, 1));
}

async fn anything_else_rolls_both_back(kind: Kind) {
    let bank = Bank::open(kind).await;
    for status in [500, 429] {
        assert_eq!(bank.send(pay().header("x-status", status.to_string())).await.status, status);
    }
    assert!(pay().header("x-then", "panic").spawn(&bank.app).await.is_err());
    assert_eq!((bank.rows().await, bank.events.count("interrupted")), ((0, 0), 1));
    let retry = async || Some(bank.send(pay()).await).filter(|answer| answer.status != 409);
    eventually("the server has seen the connection close", retry).await.assert_ran("run 4");
    assert_eq!(bank.rows().await, (1, 1));
}

async fn without_a_key_the_handler_still_gets_its_transaction(kind: Kind) {
    let bank = Bank::open(kind).await;
    for status in [200, 200, 404, 500] {
        assert_eq!(bank.send(post("/").header("x-status", status.to_string())).await.status, status);
    }
    assert_eq!(bank.rows().await, (2, 0));
}

async fn a_nested_transaction_is_a_savepoint(kind: Kind) {
    let bank = Bank::open(kind).await;
    let cases: [(&[&str], u16, &[i64]); 5] = [
        (&["commit nested"], 500, &[]),
        (&["commit nested"], 402, &[]),
        (&["drop nested"], 200, &[1]),
        (&["commit nested"], 200, &[1, 1, 2]),
        (&["drop nested", "commit nested"], 200, &[1, 1, 1, 2, 2]),
    ];
    for (key, (endings, status, amounts)) in cases.into_iter().enumerate() {
        let call = post("/").key(key.to_string()).header("x-status", status.to_string());
        let call = endings.iter().fold(call, |call, ending| call.header("x-then", ending));
        assert_eq!(bank.send(call).await.status, status, "{endings:?}");
        assert_eq!(bank.amounts().await, amounts, "{endings:?}");
    }
}

async fn a_leaked_nested_transaction_is_never_a_success(kind: Kind) {
    let bank = Bank::open(kind).await;
    assert_eq!((bank.send(pay().header("x-then", "leak nested")).await.status, bank.rows().await), (503, (0, 0)));
    post("/").key("next").to(&bank.app).await.assert_ran("run 2");
    assert_eq!(bank.rows().await, (1, 1));
}

#[tokio::test]
async fn sqlite_finishes_a_queued_rollback_before_the_commit() {
    let bank = Bank::open(Kind::Sqlite).await;
    bank.send(pay().header("x-then", "drop busy nested")).await.assert_ran("run 1");
    assert_eq!(bank.rows().await, (1, 1));
}

async fn a_transaction_that_ended_midway_is_never_a_success(kind: Kind) {
    let bank = Bank::open(kind).await;
    // As a deadlock does on MySQL, and a full disk on SQLite. PostgreSQL never does so by itself.
    let later_write = if kind.server() == Kind::Postgres { "SELECT 1" } else { "INSERT INTO orders VALUES (3)" };
    for call in [pay(), post("/")] {
        bank.send(call.header("x-sql", "ROLLBACK").header("x-sql", later_write)).await.assert_problem(503, UNAVAILABLE);
    }
    assert_eq!(bank.rows().await, (0, 0));
    bank.no_transaction_stays_open().await;
    bank.send(pay()).await.assert_ran("run 3");
}

async fn a_failed_statement_that_the_handler_ignores_is_never_a_success(kind: Kind) {
    let bank = Bank::open(kind).await;
    for call in [pay(), post("/")] {
        bank.send(call.header("x-sql", "SELECT 1 / 0")).await.assert_problem(503, UNAVAILABLE);
    }
    assert_eq!(bank.rows().await, (0, 0));
    bank.no_transaction_stays_open().await;
    bank.send(pay()).await.assert_ran("run 3");
}

async fn a_deferred_constraint_that_fails_at_commit_is_a_503(kind: Kind) {
    let bank = Bank::open(kind).await;
    bank.sql
        .run("CREATE TABLE tree (id INTEGER PRIMARY KEY, parent INTEGER REFERENCES tree DEFERRABLE INITIALLY DEFERRED)")
        .await;
    bank.send(pay().header("x-sql", "INSERT INTO tree VALUES (1, 2)")).await.assert_problem(503, UNAVAILABLE);
    assert_eq!((bank.rows().await, bank.events.count("completion_failed")), ((0, 0), 1));
    bank.no_transaction_stays_open().await;
    bank.send(pay()).await.assert_ran("run 2");
}

async fn a_serialization_failure_is_a_503_and_the_retry_runs(kind: Kind) {
    let bank = Bank::with(kind, 2, |builder| builder).await;
    let call = |key| post("/serializable").key(key).header("x-sql", "SELECT SUM(amount) FROM orders");
    bank.work.hold();
    let both = ["a", "b"].map(|key| call(key).spawn(&bank.app));
    bank.work.started(2).await;
    bank.work.open();
    let mut statuses: Vec<_> = join_all(both).await.into_iter().map(|answer| answer.unwrap().status).collect();
    statuses.sort_unstable();
    assert_eq!((statuses, bank.rows().await), (vec![200, 503], (1, 1)));
    bank.no_transaction_stays_open().await;
    for key in ["a", "b"] {
        assert_eq!(bank.send(call(key)).await.status, 200);
    }
    assert_eq!((bank.work.runs(), bank.rows().await), (3, (2, 2)));
}

async fn a_commit_whose_reply_is_lost_is_a_503_and_the_retry_replays(kind: Kind) {
    let bank = Bank::open(kind).await;
    // The trap is set while the work runs, so that only the work's own commit can meet it.
    bank.work.hold();
    let first = pay().spawn(&bank.app);
    bank.work.started(1).await;
    bank.server.proxies[0].lose_reply_to(b"COMMIT");
    bank.work.open();
    first.await.unwrap().assert_problem(503, UNAVAILABLE);
    bank.once.drain().await;
    bank.send(pay()).await.assert_replay("run 1");
    assert_eq!(bank.rows().await, (1, 1));
}

async fn duplicates_get_409_at_once_and_concurrent_replays_all_succeed(kind: Kind) {
    let bank = Bank::open(kind).await;
    let branch = bank.branch(|builder| builder).await;
    bank.work.hold();
    let first = pay().spawn(&bank.app);
    bank.work.started(1).await;
    // Another instance of SQLite waits for the one writer instead.
    for app in [&bank.app, &branch].into_iter().take(if kind == Kind::Sqlite { 1 } else { 2 }) {
        for call in [pay(), pay().body("other")] {
            call.to(app).await.assert_problem(409, "idempotency_in_progress");
        }
    }
    bank.work.open();
    first.await.unwrap().assert_ran("run 1");
    for answer in join_all([&bank.app, &branch].repeat(50).into_iter().map(|app| pay().spawn(app))).await {
        answer.unwrap().assert_replay("run 1");
    }
}

async fn waiters_on_any_instance_get_the_one_result(kind: Kind) {
    let bank = Bank::with(kind, 1, |builder| builder.wait(HOUR)).await;
    let branch = bank.branch(|builder| builder.wait(HOUR)).await;
    bank.work.hold();
    let first = pay().header("x-status", "500").spawn(&bank.app);
    bank.work.started(1).await;
    let waiters: Vec<_> = [&bank.app, &branch].repeat(10).into_iter().map(|app| pay().spawn(app)).collect();
    bank.events.seen("claim", 21).await;
    bank.work.open();
    assert_eq!(first.await.unwrap().status, 500);
    for answer in join_all(waiters).await {
        assert_eq!(answer.unwrap().text(), "run 2");
    }
    assert_eq!(bank.rows().await, (1, 1));
}

async fn an_expired_key_runs_again(kind: Kind) {
    let bank = Bank::open(kind).await;
    bank.send(pay()).await;
    bank.sql.run("UPDATE once_records SET expires_at = 0").await;
    bank.send(pay().body("other")).await.assert_ran("run 2");
    bank.send(pay().body("other")).await.assert_replay("run 2");
    assert_eq!(bank.rows().await, (2, 1));
}

async fn a_client_that_leaves_does_not_undo_the_work(kind: Kind) {
    let bank = Bank::open(kind).await;
    bank.work.hold();
    let client = pay().spawn(&bank.app);
    bank.work.started(1).await;
    client.abort();
    assert!(client.await.is_err());
    bank.work.open();
    bank.once.drain().await;
    bank.send(pay()).await.assert_replay("run 1");
}

async fn a_stream_commits_and_is_not_replayable(kind: Kind) {
    let bank = Bank::open(kind).await;
    bank.send(pay().header("x-then", "stream")).await.assert_ran("run 1");
    bank.send(pay()).await.assert_problem(500, "idempotency_response_not_replayable");
    assert_eq!(bank.rows().await, (1, 1));
}

async fn the_primary_key_is_the_last_guard(kind: Kind) {
    let bank = Bank::open(kind).await;
    bank.work.hold();
    let first = pay().spawn(&bank.app);
    bank.work.started(1).await;
    // An older deployment, under a lease, knows nothing of the transaction's lock.
    let older = once_tests::Front::Attribute.app(once_tests::Opened::new(&bank.server.url(), 1).await.builder());
    pay().to(&older).await.assert_ran("run 1");
    bank.work.open();
    first.await.unwrap().assert_problem(503, UNAVAILABLE);
    assert_eq!(bank.rows().await, (0, 1));
}

async fn serializable_keys_do_not_fail_each_other(kind: Kind) {
    let bank = Bank::with(kind, 3, |builder| builder).await;
    let (branch, call) = (bank.branch(|builder| builder).await, |key| post("/serializable").key(key));
    // The second round replaces an expired row.
    for (round, keys) in [["a", "b", "c"], ["a", "d", "e"]].into_iter().enumerate() {
        bank.work.hold();
        let all = keys.map(|key| call(key).spawn(&bank.app));
        bank.work.started(round * 3 + 3).await;
        call("a").to(&branch).await.assert_problem(409, "idempotency_in_progress");
        bank.work.open();
        for (key, answer) in keys.into_iter().zip(join_all(all).await) {
            call(key).to(&branch).await.assert_replay(answer.unwrap().text());
        }
        bank.sql.run("UPDATE once_records SET expires_at = 0").await;
    }
    assert_eq!(bank.rows().await, (6, 5));
}

async fn the_server_is_told_to_notice_a_vanished_host_within_a_lease(kind: Kind) {
    let bank = Bank::open(kind).await;
    let seconds = async |tx: &mut PgConnection| {
        let sql = "SELECT current_setting('tcp_keepalives_idle')::int \
                   + current_setting('tcp_keepalives_interval')::int * current_setting('tcp_keepalives_count')::int";
        anyhow::Ok(sqlx::query_scalar::<_, i32>(sql).fetch_one(tx).await?)
    };
    assert_eq!(
        bank.once.operation("op").lease(millis(40_000)).execute_in_transaction("k", &(), seconds).await.unwrap(),
        40
    );
}

async fn isolation_sets_the_level(kind: Kind) {
    let bank = Bank::open(kind).await;
    for (isolation, seen) in [(Isolation::ReadCommitted, 1), (Isolation::RepeatableRead, 0)] {
        let (operation, key) = (bank.once.operation("read").isolation(isolation), format!("{isolation:?}"));
        macro_rules! rows_that_appear {
            ($connection:ty) => {
                operation.execute_in_transaction(&key, &(), async |tx: &mut $connection| {
                    let before = tx.fetch_all("SELECT * FROM orders").await?.len();
                    bank.sql.run("INSERT INTO orders VALUES (1)").await;
                    anyhow::Ok(tx.fetch_all("SELECT * FROM orders").await?.len() - before)
                })
            };
        }
        let appeared = if kind == Kind::MySql {
            rows_that_appear!(MySqlConnection).await
        } else {
            rows_that_appear!(PgConnection).await
        };
        assert_eq!(appeared.unwrap(), seen);
    }
}

async fn functions_and_the_executor_follow_the_same_rules(kind: Kind) {
    #[idempotent(key = key, transaction = tx, skip(work), store_err = |error| *error == PayError::Declined)]
    async fn book(tx: &mut SqliteConnection, work: &Work, key: &str) -> Result<usize, PayError> {
        tx.execute("INSERT INTO orders VALUES (1)").await.unwrap();
        match (key, work.run().await) {
            ("declined", _) => Err(PayError::Declined),
            ("failed", _) => Err(PayError::Other("try again".into())),
            (_, run) => Ok(run),
        }
    }
    let bank = Bank::open(kind).await;
    let (once, work) = (bank.once.clone(), bank.work.clone());
    let calls = async move {
        for key in ["booked", "declined", "failed"] {
            assert_eq!(book(&work, key).await, book(&work, key).await);
        }
        work.hold();
        tokio::select! { _ = book(&work, "cancelled") => panic!("held"), () = work.started(5) => work.open() }
        once.drain().await;

        let operation = once.operation("op");
        let insert = async |tx: &mut SqliteConnection| {
            anyhow::Ok(tx.execute("INSERT INTO orders VALUES (1)").await?.rows_affected())
        };
        assert!(!operation.attempt_in_transaction("k", &(), insert).await.replayed);
        assert!(operation.attempt_in_transaction("k", &(), insert).await.replayed);
    };
    // Spawned, to show that the futures are `Send`.
    tokio::spawn(bank.once.task_scope(calls)).await.unwrap();
    assert_eq!((bank.work.runs(), bank.rows().await), (5, (2, 3)));
}

#[tokio::test]
async fn a_store_of_the_wrong_kind_or_hold_is_a_configuration_error() {
    let (once, work) = (Once::builder().fail_open(true).store_timeout(millis(1)).build().unwrap(), Work::default());
    for call in [pay(), post("/")] {
        call.to(&router(Kind::Sqlite, &once, &work)).await.assert_problem(500, "idempotency_misconfigured");
    }
    for (operation, setting) in
        [(once.operation("op"), "transaction"), (once.operation("op").on_interrupt(OnInterrupt::Hold), "on_interrupt")]
    {
        let result =
            operation.execute_in_transaction("k", &(), async |_: &mut PgConnection| Ok(work.run().await)).await;
        assert!(matches!(result, Err(Error::Config(error)) if error.setting() == setting));
    }
    assert_eq!(work.runs(), 0);
}
