//! `transaction` beside PostgreSQL's roles, schemas and locks.

use once::{Error, Isolation, Once};
use once_tests::{Kind, Opened, Server, Sql, Work, eventually, on_stores};
use sqlx::PgConnection;

use super::bank::{Bank, pay};
use crate::millis;

on_stores! {
    work_may_set_its_own_role_and_search_path: postgres, pgbouncer, other_drivers;
    tables_in_two_schemas_do_not_share_locks: postgres;
    a_client_that_dies_in_a_long_statement_frees_its_key: postgres;
    every_transaction_on_a_connection_is_watched_by_its_own_lease: postgres;
}

async fn work_may_set_its_own_role_and_search_path(kind: Kind) {
    let bank = Bank::open(kind).await;
    // The trigger runs at the commit, and must still see the work's settings.
    bank.sql
        .run(
            "CREATE ROLE tenant; CREATE SCHEMA tenant AUTHORIZATION tenant; SET LOCAL ROLE tenant;
             CREATE TABLE tenant.notes (n INTEGER); CREATE TABLE tenant.audit (who TEXT);
             CREATE FUNCTION tenant.log() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN INSERT INTO audit VALUES (current_user); RETURN NULL; END';
             CREATE CONSTRAINT TRIGGER log AFTER INSERT ON tenant.notes INITIALLY DEFERRED
                 FOR EACH ROW EXECUTE FUNCTION tenant.log()",
        )
        .await;
    let settings = ["SET LOCAL ROLE tenant; INSERT INTO tenant.notes VALUES (1)", "SET LOCAL search_path = tenant"];
    for (key, (path, sql)) in
        ["/", "/serializable"].into_iter().flat_map(|path| settings.map(|sql| (path, sql))).enumerate()
    {
        let (call, run) =
            (|| once_tests::post(path).key(key.to_string()).header("x-sql", sql), format!("run {}", key + 1));
        bank.send(call()).await.assert_ran(&run);
        bank.send(call()).await.assert_replay(&run);
    }
    assert_eq!(bank.sql.number("SELECT COUNT(*) FROM tenant.audit WHERE who = 'tenant'").await, 2);
    bank.send(pay()).await.assert_ran("run 5");
    assert_eq!(bank.rows().await, (5, 5));
}

async fn call(once: &Once, isolation: Isolation, work: &Work) -> Result<usize, Error> {
    let operation = once.operation("op").isolation(isolation);
    operation
        .execute_in_transaction(&format!("{isolation:?}"), &(), async |_: &mut PgConnection| Ok(work.run().await))
        .await
}

async fn tables_in_two_schemas_do_not_share_locks(kind: Kind) {
    let server = Server::start(kind).await;
    Sql::connect(&server.url()).await.run("CREATE SCHEMA a; CREATE SCHEMA b").await;
    let open = async |schema| {
        Opened::new(&format!("{}?options[search_path]={schema}", server.url()), 1).await.builder().build().unwrap()
    };
    let (a, also_a, b) = (open("a").await, open("a").await, open("b").await);
    for isolation in [Isolation::ReadCommitted, Isolation::Serializable] {
        let (held, free) = (Work::held(), Work::default());
        let others = async {
            held.started(1).await;
            let results = (call(&also_a, isolation, &free).await, call(&b, isolation, &free).await);
            held.open();
            results
        };
        let results = tokio::join!(call(&a, isolation, &held), others);
        assert!(matches!(results, (Ok(1), (Err(Error::InProgress), Ok(1)))), "{results:?}");
    }
}

async fn a_client_that_dies_in_a_long_statement_frees_its_key(kind: Kind) {
    let bank = Bank::with(kind, 1, |builder| builder.lease(millis(1000))).await;
    let first = pay().header("x-sql", "SELECT pg_sleep(3600)").spawn(&bank.app);
    let sleeping = "SELECT COUNT(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    eventually("the statement has begun", async || (bank.sql.number(sleeping).await == 1).then_some(())).await;
    bank.server.proxies[0].cut();
    assert_eq!(first.await.unwrap().status, 503);
    bank.server.proxies[0].heal();
    let retry = async || Some(bank.send(pay()).await).filter(|answer| answer.status != 409);
    eventually("the server has ended the statement", retry).await.assert_ran("run 2");
}

async fn every_transaction_on_a_connection_is_watched_by_its_own_lease(kind: Kind) {
    const SETTINGS: &str = "SELECT concat_ws(' ', current_setting('tcp_keepalives_idle'), \
        current_setting('client_connection_check_interval'), current_setting('tcp_user_timeout'))";
    let server = Server::start(kind).await;
    let Opened::Postgres(store, pool) = Opened::new(&server.url(), 1).await else { unreachable!() };
    let once = Once::builder().store(store).build().unwrap();
    // A rollback undoes the settings of the transaction that made them.
    let calls = [(8, false), (8, true), (8, true), (8, true), (40, false), (8, true), (40, true), (40, true)];
    for (key, (lease, commits)) in calls.into_iter().enumerate() {
        let work = async |tx: &mut PgConnection| {
            let settings: String = sqlx::query_scalar(SETTINGS).fetch_one(tx).await.unwrap();
            assert_eq!(settings, format!("{} 1s {lease}000", lease / 4), "call {key}");
            if commits { Ok(()) } else { Err(Error::InvalidScope) }
        };
        let result = once.operation("op").lease(millis(lease * 1000)).execute_in_transaction(&key, &(), work).await;
        assert_eq!(result.is_ok(), commits);
    }
    let outside: String = sqlx::query_scalar(SETTINGS).fetch_one(&pool).await.unwrap();
    assert_eq!(outside, "10 1s 0");
}
