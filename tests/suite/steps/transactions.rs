//! `step_in_transaction`: its writes happen exactly once.

use axum::extract::State;
use axum::{Extension, Json, Router, routing};
use futures_util::TryStreamExt;
use once::{Error, Once, idempotent, step_in_transaction};
use once_tests::{AnyStore, Ending, Kind, Opened, Server, Sql, Tx, Work, eventually, on_stores, post, with_tx_type};
use sqlx::PgConnection;

use super::{Effects, Failure, Key, Outcome, assert_misuse, refusal};

on_stores! {
    writes_happen_once_whenever_the_work_dies_or_fails: postgres, pgbouncer, mysql, sqlite, other_drivers;
    a_retry_of_a_request_resumes_after_the_steps_that_committed: postgres, other_drivers;
    recovery_resumes_after_them_while_the_pool_is_busy: postgres, other_drivers;
    an_owner_that_lost_its_key_commits_nothing: postgres, mysql, other_drivers;
    a_step_that_reads_and_spans_a_renewal_commits_under_snapshot_isolation: postgres, mysql;
}

/// A step that inserts an order, and then does `rest`.
pub(crate) async fn order(store: &Opened, name: &str, rest: impl Future<Output = Outcome>) -> Outcome {
    macro_rules! with {
        ($variant:ident, $type:ty) => {
            step_in_transaction(name, async |tx: $type| {
                Tx::$variant(tx).nest(1, Ending::Commit).await.unwrap();
                rest.await
            })
            .await
        };
    }
    with_tx_type!(store.kind(), with)
}

pub(crate) async fn orders_table(server: &Server) -> impl AsyncFn() -> i64 + use<> {
    let sql = Sql::connect(&server.url()).await;
    sql.run("CREATE TABLE orders (amount INTEGER)").await;
    async move || sql.number("SELECT COUNT(*) FROM orders").await
}

async fn writes_happen_once_whenever_the_work_dies_or_fails(kind: Kind) {
    let server = Server::start(kind).await;
    let (store, orders) = (Opened::new(&server.url(), 1).await, orders_table(&server).await);
    let points = once::testing::at_every_crash_point(async |trial| {
        let (key, before) = (Key::new(store.builder().build()), orders().await);
        trial.run(async || key.run(order(&store, "order", async { Ok(7) })).await).await.unwrap();
        assert_eq!(orders().await, before + 1, "{trial}");
    })
    .await;
    assert_eq!(points.len(), 4);

    let (key, effects, before) = (Key::new(store.builder().build()), Effects::default(), orders().await);
    let orders_side_by_side = async || {
        let [one, other] = ["one", "other"].map(|name| order(&store, name, async { effects.add("order") }));
        tokio::try_join!(one, other, effects.step("plain")).map(|(one, other, plain)| one + other + plain)
    };
    key.fail_after(order(&store, "one", async { Err(Failure::Own) })).await;
    key.fail_after(orders_side_by_side()).await;
    assert_eq!((key.run(orders_side_by_side()).await.unwrap(), orders().await), (6, before + 2));
}

/// Three orders, and then a plain step. The second order fails if its run is the second of `work`.
async fn three_orders(store: Opened, work: Work) -> Outcome {
    for name in ["first", "second", "third"] {
        let rest = async { Some(work.run().await).filter(|run| *run != 2).ok_or(Failure::Own) };
        order(&store, name, rest).await?;
    }
    once::step("last", async |_| Ok(7)).await
}

async fn a_retry_of_a_request_resumes_after_the_steps_that_committed(kind: Kind) {
    #[idempotent]
    async fn checkout(State((store, work)): State<(Opened, Work)>) -> Outcome<String> {
        Ok(three_orders(store, work).await?.to_string())
    }
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 1).await;
    let orders = orders_table(&server).await;
    let once = store.builder().build().unwrap();
    let work = Work::default();
    let app = Router::new().route("/", routing::post(checkout)).layer(Extension(once.clone()));
    let app = app.with_state((store, work.clone()));
    assert_eq!(post("/").key("k").to(&app).await.status, 502);
    assert_eq!((orders().await, work.runs()), (1, 2));
    assert_eq!(once.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), 1);

    post("/").key("k").to(&app).await.assert_ran("7");
    post("/").key("k").to(&app).await.assert_replay("7");
    assert_eq!((orders().await, work.runs()), (3, 4));
    assert_eq!(Sql::connect(&server.url()).await.number("SELECT COUNT(*) FROM once_records_journal").await, 0);

    post("/").to(&app).await.assert_ran("7");
    assert_eq!(orders().await, 6);
}

async fn recovery_resumes_after_them_while_the_pool_is_busy(kind: Kind) {
    let server = Server::start(kind).await;
    let orders = orders_table(&server).await;
    let work = Work::default();
    let instance = async || {
        let store = Opened::new(&server.url(), 1).await;
        let once = store.builder().build().unwrap();
        let state = (store.clone(), work.clone());
        let job = once.operation("orders").recover(move |(): ()| three_orders(state.0.clone(), state.1.clone()));
        (store, once, job.unwrap())
    };
    let (_, first, job) = instance().await;
    first.recovery().only(["orders"]).concurrency(0).start().unwrap();
    assert!(matches!(job.execute("k", ()).await, Err(Failure::Own)));
    assert_eq!((orders().await, work.runs()), (1, 2));

    let (store, heir, _job) = instance().await;
    let busy = store.take_connection().await;
    heir.recovery().only(["orders"]).start().unwrap();
    let attempts = async || heir.unfinished().try_next().await.unwrap().and_then(|key| key.attempts);
    eventually("recovery has the key", async || (attempts().await == Some(2)).then_some(())).await;
    drop(busy);
    eventually("the key is finished", async || attempts().await.is_none().then_some(())).await;
    assert_eq!((orders().await, work.runs()), (3, 4));
    assert_eq!((job.execute("k", ()).await.unwrap(), work.runs()), (7, 4));
    assert_eq!(Sql::connect(&server.url()).await.number("SELECT COUNT(input) FROM once_records").await, 0);
    heir.shutdown().await;
}

async fn an_owner_that_lost_its_key_commits_nothing(kind: Kind) {
    let (any, gate) = (AnyStore::start(Some(kind)).await, Work::held());
    let (store, server) = any.shared.as_ref().unwrap();
    let (key, orders) = (Key::new(any.builder().build()), orders_table(server).await);
    let takeover = async {
        gate.started(1).await;
        any.lapse(key.id).await;
        key.on(any.builder().build()).fail_after(order(store, "order", async { Ok(2) })).await;
        gate.open();
    };
    let (paused, ()) = tokio::join!(key.run(order(store, "order", async { Ok(gate.run().await) })), takeover);
    assert!(matches!(refusal(paused), Error::InProgress));
    assert_eq!((key.run(order(store, "order", async { Ok(3) })).await.unwrap(), orders().await), (2, 1));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_commit_whose_reply_is_lost_is_not_made_again() {
    let server = Server::start_for_faults(Kind::Postgres).await;
    let (store, orders) = (Opened::new(&server.url(), 2).await, orders_table(&server).await);
    for retries_in_the_same_attempt in [false, true] {
        let (key, before) = (Key::new(store.builder().build()), orders().await);
        let first = key.run(async {
            let lost = order(&store, "order", async { Ok(1).inspect(|_| server.proxies[0].lose_reply_to(b"COMMIT")) });
            assert!(matches!(refusal(lost.await), Error::Commit(_)));
            if retries_in_the_same_attempt { order(&store, "order", async { Ok(2) }).await } else { Err(Failure::Own) }
        });
        assert_eq!(first.await.ok(), retries_in_the_same_attempt.then_some(1));
        key.once.drain().await;
        assert_eq!((key.run(order(&store, "order", async { Ok(3) })).await.unwrap(), orders().await), (1, before + 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn it_borrows_in_a_handler_may_change_its_role_and_needs_no_key() {
    async fn insert(tx: &mut PgConnection, amount: &i32) -> Outcome<i32> {
        sqlx::query("SET LOCAL ROLE tenant").execute(&mut *tx).await.unwrap();
        Ok(sqlx::query_scalar("INSERT INTO orders VALUES ($1) RETURNING amount")
            .bind(amount)
            .fetch_one(tx)
            .await
            .unwrap())
    }
    #[idempotent(once = once)]
    async fn checkout(State(once): State<Once>, Json(amounts): Json<Vec<i32>>) -> Outcome<String> {
        let mut total = 0;
        for (at, amount) in amounts.iter().enumerate() {
            total += step_in_transaction(at, async |tx: &mut PgConnection| insert(tx, amount).await).await?;
        }
        let last = step_in_transaction("last", async |tx: &mut PgConnection| insert(tx, &amounts[0]).await);
        let (last, ()) = tokio::try_join!(last, once::step("plain", async |_| Ok(())))?;
        Ok((total + last).to_string())
    }
    let server = Server::start(Kind::Postgres).await;
    let (store, orders) = (Opened::new(&server.url(), 1).await, orders_table(&server).await);
    Sql::connect(&server.url()).await.run("CREATE ROLE tenant; GRANT ALL ON orders TO tenant").await;
    let app = Router::new().route("/", routing::post(checkout)).with_state(store.builder().build().unwrap());
    for call in [post("/"), post("/").key("k")] {
        call.json("[1,2]").to(&app).await.assert_ran("4");
    }
    assert_eq!(orders().await, 6);
}

#[tokio::test]
async fn it_names_the_fix_on_another_store_and_under_transaction() {
    let (server, effects) = (Server::start(Kind::Sqlite).await, Effects::default());
    let store = Opened::new(&server.url(), 1).await;
    let in_memory = Key::new(Once::builder().build());
    assert_misuse(in_memory.run(order(&store, "order", async { effects.add("never") })).await, &["SQLite store"]);
    let operation = Key::new(store.builder().build()).operation();
    let inside =
        operation.execute_in_transaction("k", &(), async |_: &mut sqlx::SqliteConnection| effects.step("a").await);
    assert_misuse(inside.await, &["step_in_transaction"]);
    assert!(effects.all().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_step_that_is_tried_again_during_its_own_slow_commit_commits_once() {
    let server = Server::start(Kind::Postgres).await;
    let (store, orders, sql) =
        (Opened::new(&server.url(), 2).await, orders_table(&server).await, Sql::connect(&server.url()).await);
    // Commits wait for a lock that the test holds.
    sql.run(
        "CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER wait AFTER INSERT ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION wait()",
    )
    .await;
    let mut lock = sql.0.begin().await.unwrap();
    sqlx::raw_sql("SELECT pg_advisory_xact_lock(1)::text").execute(&mut *lock).await.unwrap();
    let key = Key::new(store.builder().store_timeout(crate::millis(1200)).build());
    let work = async {
        assert!(matches!(refusal(order(&store, "order", async { Ok(1) }).await), Error::Commit(_)));
        // The second try finds no entry yet, and then its renewal waits for the first try's lock on the key.
        let unblock = async {
            let waiting = "SELECT COUNT(*) FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted";
            let committing = "SELECT COUNT(*) FROM pg_stat_activity WHERE query = 'COMMIT' AND state = 'active'";
            let is_time = async || (sql.number(waiting).await > 0 || sql.number(committing).await == 0).then_some(());
            eventually("the second try waits", is_time).await;
            lock.rollback().await.unwrap();
        };
        match tokio::join!(order(&store, "order", async { Ok(1) }), unblock).0 {
            Err(Failure::Once(Error::Commit(_))) => order(&store, "order", async { Ok(1) }).await,
            result => result,
        }
    };
    assert_eq!((key.run(work).await.unwrap(), orders().await), (1, 1));
}

async fn a_step_that_reads_and_spans_a_renewal_commits_under_snapshot_isolation(kind: Kind) {
    let server = Server::start(kind).await;
    let (sql, orders) = (Sql::connect(&server.url()).await, orders_table(&server).await);
    let settings: &[_] = match kind {
        Kind::MySql => &["/*M! SET GLOBAL innodb_snapshot_isolation = ON */"],
        _ => &[
            "ALTER ROLE once SET default_transaction_isolation = 'repeatable read'",
            "ALTER ROLE once SET default_transaction_isolation = 'serializable'",
        ],
    };
    for (count, setting) in (1..).zip(settings) {
        sql.run(setting).await;
        let (store, events) = (Opened::new(&server.url(), 2).await, once_tests::Events::default());
        let key = Key::new(store.builder().lease(crate::millis(900)).observer(events.clone()).build());
        macro_rules! on {
            ($connection:ty) => {
                key.run(step_in_transaction("order", async |tx: &mut $connection| {
                    sqlx::raw_sql("SELECT COUNT(*) FROM orders; INSERT INTO orders VALUES (1)")
                        .execute(tx)
                        .await
                        .unwrap();
                    events.seen("renew", events.count("renew") + 2).await;
                    Ok(7)
                }))
                .await
            };
        }
        let result = if kind == Kind::MySql { on!(sqlx::MySqlConnection) } else { on!(PgConnection) };
        assert_eq!((result.unwrap(), orders().await), (7, count), "{setting}");
    }
}
