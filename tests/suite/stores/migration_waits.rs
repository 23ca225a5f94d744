//! A migration that must wait for another transaction says so, lets calls through, and finishes.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use once::Error;
use once::store::Store;
use once_tests::{Kind, Logs, Opened, Server, Sql, Work, eventually, on_stores, with_sql};
use sqlx::{Executor, Row};

on_stores! {
    calls_go_on_while_an_index_waits_for_an_open_transaction: mysql;
    instances_take_turns_while_a_column_waits_for_an_open_transaction: postgres, pgbouncer, mysql;
    an_index_outlasts_the_timeouts_and_names_the_snapshot_that_it_waits_for: postgres, pgbouncer;
    an_invalid_index_is_mended_behind_an_old_snapshot_and_the_pool_keeps_its_timeouts: other_drivers;
    a_pooler_keeps_its_timeout_when_an_index_is_too_slow_for_it: pgbouncer;
}

/// A change waits for about a second. This leaves room for a busy machine.
const HELD_UP: Duration = Duration::from_secs(6);

async fn migrate(store: &Opened, logs: &Logs) {
    with_sql!(store, |store, _| logs.capture(store.migrate()).await.unwrap());
    assert_eq!(with_sql!(store, |store, _| store.check().await.unwrap()), []);
}

async fn logged(logs: &Logs, text: &str, times: usize) {
    eventually(&format!("{text:?} is logged"), async || (logs.count(text) >= times).then_some(())).await;
}

async fn waiting_alters(sql: &Sql, kind: Kind) -> i64 {
    let sessions = match kind {
        Kind::MySql => "information_schema.processlist WHERE info LIKE 'ALTER%' AND state LIKE '%metadata lock'",
        _ => "pg_stat_activity WHERE query LIKE 'ALTER%' AND wait_event_type = 'Lock'",
    };
    sql.number(&format!("SELECT COUNT(*) FROM {sessions}")).await
}

/// The test's own sessions take none of the pooler's few connections.
async fn beside_the_pool(server: &Server) -> Sql {
    Sql::connect(&server.url().replace("pooled", "roomy")).await
}

async fn calls_go_on_while_an_index_waits_for_an_open_transaction(kind: Kind) {
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 1).await;
    let sql = Sql::connect(&server.url()).await;
    let logs = Logs::default();
    sql.run("DROP INDEX once_records_due ON once_records").await;
    let mut reader = sql.0.begin().await.unwrap();
    reader.execute("SELECT COUNT(*) FROM once_records").await.unwrap();
    let meanwhile = async {
        let operation = store.builder().store_timeout(HELD_UP).build().unwrap().operation("op");
        let work = Work::default();
        for _first_call_and_replay in 0..2 {
            eventually("it waits", async || (waiting_alters(&sql, kind).await > 0).then_some(())).await;
            operation.execute("k", &(), async || Ok::<_, Error>(work.run().await)).await.unwrap();
        }
        assert_eq!(work.runs(), 1);
        logged(&logs, "will try again", 1).await;
        reader.commit().await.unwrap();
    };
    tokio::join!(migrate(&store, &logs), meanwhile);

    let Opened::MySql(_, pool) = store else { unreachable!() };
    let changed = "SELECT 1 FROM DUAL \
        WHERE @@lock_wait_timeout <> @@global.lock_wait_timeout OR @@wait_timeout <> @@global.wait_timeout";
    assert!(pool.fetch_all(changed).await.unwrap().is_empty());
}

async fn instances_take_turns_while_a_column_waits_for_an_open_transaction(kind: Kind) {
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 3).await;
    let sql = beside_the_pool(&server).await;
    let logs = Logs::default();
    sql.run("ALTER TABLE once_records DROP COLUMN input").await;
    let mut reader = sql.0.begin().await.unwrap();
    reader.execute("SELECT COUNT(*) FROM once_records").await.unwrap();
    let meanwhile = async {
        eventually("it waits", async || (waiting_alters(&sql, kind).await > 0).then_some(())).await;
        // As an instance of an earlier release would.
        tokio::time::timeout(HELD_UP, sql.run("DELETE FROM once_records")).await.expect("the write was held up");
        logged(&logs, "waits for another instance", 2).await;
        logged(&logs, "will try again", 1).await;
        assert!(waiting_alters(&sql, kind).await <= 1);
        reader.commit().await.unwrap();
    };
    tokio::join!(join_all((0..3).map(|_| migrate(&store, &logs))), meanwhile);
}

/// Sets timeouts of 2 s for every session, and returns a store whose table lacks its index.
async fn with_timeouts(server: &Server, sql: &Sql) -> Opened {
    let store = Opened::new(&server.url(), 4).await;
    sql.run("DROP INDEX once_records_due").await;
    for setting in ["statement_timeout", "idle_in_transaction_session_timeout"] {
        sql.run(&format!("ALTER SYSTEM SET {setting} = '2s'")).await;
    }
    sql.run("SELECT pg_reload_conf()::text").await;
    eventually("the timeouts are set", async || has_timeouts(&store).await.then_some(())).await;
    store
}

/// Asks four connections at once, which are all that the pool or the pooler has.
async fn has_timeouts(store: &Opened) -> bool {
    let Opened::Postgres(_, pool) = store else { unreachable!() };
    let select = "SELECT current_setting('statement_timeout') = '2s' \
        AND current_setting('idle_in_transaction_session_timeout') = '2s'";
    let mut has_timeouts = true;
    for mut transaction in try_join_all((0..4).map(|_| pool.begin())).await.unwrap() {
        has_timeouts &= transaction.fetch_one(select).await.unwrap().get::<bool, _>(0);
        transaction.commit().await.unwrap();
    }
    has_timeouts
}

async fn an_index_outlasts_the_timeouts_and_names_the_snapshot_that_it_waits_for(kind: Kind) {
    let server = Server::start(kind).await;
    let sql = beside_the_pool(&server).await;
    let store = with_timeouts(&server, &sql).await;
    let logs = Logs::default();
    let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; \
        SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0";
    let mut report = sql.0.begin_with(begin).await.unwrap();
    let pid: i32 = report.fetch_one("SELECT pg_backend_pid()").await.unwrap().get(0);
    let meanwhile = async {
        logged(&logs, &format!("process {pid} "), 1).await;
        report.execute("SELECT pg_sleep(2.5)::text").await.unwrap();
        report.commit().await.unwrap();
    };
    tokio::join!(migrate(&store, &logs), meanwhile);
    // Behind a pooler the timeout stays, so the build starts again.
    assert_eq!(logs.count("will try again") > 0, kind == Kind::PgBouncer);
    assert!(has_timeouts(&store).await);
}

async fn an_invalid_index_is_mended_behind_an_old_snapshot_and_the_pool_keeps_its_timeouts(kind: Kind) {
    let server = Server::start(kind).await;
    let sql = Sql::connect(&server.url()).await;
    Opened::new(&server.url(), 1).await;
    sql.run("UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'once_records_due'::regclass").await;
    let mut report = sql.0.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    report.execute("SELECT 1").await.unwrap();
    let timeouts = "?options=-cstatement_timeout%3D2s%20-cidle_in_transaction_session_timeout%3D2s";
    let store = Opened::unmigrated(&(server.url() + timeouts), 1).await;
    let logs = Logs::default();
    let meanwhile = async {
        let slow = "SELECT COUNT(*) FROM pg_stat_activity \
            WHERE query LIKE 'CREATE INDEX%' AND query_start < now() - interval '2.5 s'";
        eventually("the build has outlasted them", async || (sql.number(slow).await > 0).then_some(())).await;
        report.commit().await.unwrap();
    };
    tokio::join!(migrate(&store, &logs), meanwhile);
    store.run_on_pool("SELECT 1 / (current_setting('statement_timeout') = '2s')::int").await;
}

/// This pooler hands out the server connection that was used last, so a client seems to have one of its own.
async fn a_pooler_keeps_its_timeout_when_an_index_is_too_slow_for_it(_: Kind) {
    let server = Server::start_pgbouncer("server_round_robin = 0").await;
    let sql = beside_the_pool(&server).await;
    let store = with_timeouts(&server, &sql).await;
    sql.run(
        "CREATE FUNCTION slow() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(3); END'; \
         CREATE EVENT TRIGGER slow ON ddl_command_start WHEN TAG IN ('CREATE INDEX') EXECUTE FUNCTION slow()",
    )
    .await;
    let error = with_sql!(store, |store, _| store.migrate().await.unwrap_err());
    assert!(format!("{error:?}").contains("direct connection"), "{error:?}");
    assert!(has_timeouts(&store).await);
}
