//! What is particular to the SQL stores.

use futures_util::future::join_all;
use once::store::{SqliteStore, Store};
use once::{Error, Once};
use once_tests::{Kind, Logs, Opened, Server, Sql, Work, on_stores, with_sql};

on_stores! {
    no_record_is_in_the_statement_log: postgres, pgbouncer, mysql;
    a_server_without_autocommit_is_refused: mysql;
    many_instances_can_migrate_at_once: postgres, pgbouncer, mysql, sqlite;
    a_store_checks_and_creates_a_table_of_its_own: postgres, other_drivers;
    the_schema_text_makes_a_working_table_of_any_valid_name: postgres, mysql, sqlite;
    a_million_expired_rows_are_swept_in_batches_while_claims_go_on: postgres, mysql;
    a_record_over_the_packet_limit_is_never_run_again: mysql;
}

async fn call(once: &Once, key: &str, work: &Work) -> usize {
    once.operation("op").execute(key, &(), async || Ok::<_, Error>(work.run().await)).await.unwrap()
}

async fn many_instances_can_migrate_at_once(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let opened = Opened::unmigrated(&server.url(), 8).await;
    with_sql!(opened, |store, _| join_all((0..16).map(|_| store.migrate())).await.into_iter().for_each(Result::unwrap));
    let once = opened.builder().build().unwrap();
    call(&once, "k", &work).await;
    with_sql!(opened, |store, _| store.migrate().await.unwrap());
    assert_eq!((call(&once, "k", &work).await, work.runs()), (1, 1));
}

async fn a_store_checks_and_creates_a_table_of_its_own(kind: Kind) {
    let server = Server::start(kind).await;
    with_sql!(Opened::unmigrated(&server.url(), 2).await, |store, _| {
        let store = store.table("keys").unwrap();
        let is_missing = async || format!("{:?}", store.check().await.unwrap()).contains("is missing");
        assert!(is_missing().await && store.schema().contains("keys_journal"));
        tokio::try_join!(store.migrate(), store.migrate()).unwrap();
        assert!(!is_missing().await);
    });
    assert_eq!(Sql::connect(&server.url()).await.number("SELECT COUNT(*) FROM keys, keys_journal").await, 0);
}

async fn the_schema_text_makes_a_working_table_of_any_valid_name(kind: Kind) {
    let server = Server::start(kind).await;
    let (opened, sql, work) =
        (Opened::unmigrated(&server.url(), 2).await, Sql::connect(&server.url()).await, Work::default());
    sql.run("CREATE TABLE taken (id INTEGER)").await;
    with_sql!(opened, |store, _| {
        for name in ["", "1st", "Upper", "a b", "a\"; DROP TABLE taken; --", "a.b", "é", &"x".repeat(49)] {
            assert_eq!(store.clone().table(name).unwrap_err().setting(), "table");
        }
        assert!(store.clone().table("taken").unwrap().migrate().await.is_err());
        for (run, name) in (1..).zip(["order", "found", "excluded", &"x".repeat(48)]) {
            let store = store.clone().table(name).unwrap();
            sql.run(&store.schema()).await;
            let once = Once::builder().store(store).build().unwrap();
            assert_eq!([call(&once, "k", &work).await, call(&once, "k", &work).await], [run, run]);
        }
    });
}

async fn sweeps_while_claims_go_on(kind: Kind, digits: u32) {
    let server = Server::start(kind).await;
    // On a slow disk an automatic sweep would start meanwhile, and take some of the rows that are counted here.
    let once = Opened::new(&server.url(), 4).await.builder().auto_sweep(std::time::Duration::ZERO).build().unwrap();
    let sql = Sql::connect(&server.url()).await;
    sql.run(
        "CREATE TABLE digits (d INTEGER); INSERT INTO digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)",
    )
    .await;
    let number = (0..digits).map(|at| format!("d{at}.d * {}", 10_u32.pow(at))).collect::<Vec<_>>().join(" + ");
    let tables = (0..digits).map(|at| format!("digits d{at}")).collect::<Vec<_>>().join(", ");
    let id = if kind == Kind::Postgres { "int4send(n)" } else { "LPAD(n, 9, '0')" };
    let id = if kind == Kind::Sqlite { "CAST(n AS BLOB)" } else { id };
    sql.run(&format!("INSERT INTO once_records (id, fingerprint, owner, lease_until, expires_at, record) SELECT {id}, '', '', 0, n, NULL FROM (SELECT {number} AS n FROM {tables}) numbers ORDER BY n")).await;

    let (work, total, sweeper) = (Work::default(), 10_i64.pow(digits), once.clone());
    let sweep = tokio::spawn(async move { sweeper.sweep().await.unwrap() });
    let mut claims_midway = 0;
    while !sweep.is_finished() {
        call(&once, &work.runs().to_string(), &work).await;
        let oldest = sql.number("SELECT MIN(expires_at) FROM once_records").await;
        claims_midway += usize::from(0 < oldest && oldest < total);
    }
    assert_eq!(sweep.await.unwrap(), total as u64);
    assert_eq!(sql.number("SELECT COUNT(*) FROM once_records").await, work.runs() as i64);
    assert!(claims_midway > 1, "{claims_midway}");
}

async fn a_million_expired_rows_are_swept_in_batches_while_claims_go_on(kind: Kind) {
    sweeps_while_claims_go_on(kind, 6).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: run scripts/test-all"]
async fn sqlite_sweeps_a_million_expired_rows_while_claims_go_on() {
    sweeps_while_claims_go_on(Kind::Sqlite, 6).await;
}

async fn a_record_over_the_packet_limit_is_never_run_again(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    Sql::connect(&server.url()).await.run("SET GLOBAL max_allowed_packet = 1048576").await;
    let operation = Opened::new(&server.url(), 2).await.builder().build().unwrap().operation("op");
    let large = async || Ok::<_, Error>(work.answer().await.repeat(1 << 20));
    assert_eq!(operation.execute("k", &(), large).await.unwrap().len(), 5 << 20);
    assert!(matches!(operation.execute("k", &(), large).await, Err(Error::Codec(_))));
    assert_eq!(work.runs(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_in_memory_sqlite_database_keeps_the_contract() {
    let store = SqliteStore::new(sqlx::SqlitePool::connect("sqlite::memory:").await.unwrap());
    store.migrate().await.unwrap();
    once::testing::check_store(store).await.unwrap();
}

async fn a_server_without_autocommit_is_refused(kind: Kind) {
    let server = Server::start(kind).await;
    Opened::new(&server.url(), 1).await;
    Sql::connect(&server.url()).await.run("SET GLOBAL autocommit = 0").await;
    let operation = Opened::unmigrated(&server.url(), 1).await.builder().build().unwrap().operation("op");
    let refusal = operation.execute("k", &(), async || Ok::<_, Error>(())).await.unwrap_err();
    assert!(format!("{refusal:?}").contains("autocommit"));
}

async fn no_record_is_in_the_statement_log(kind: Kind) {
    let (server, logs) = (Server::start(kind).await, Logs::default());
    let opened = Opened::new(&server.url(), 2).await;
    let operation = opened.builder().build().unwrap().operation("op");
    let secret = || Ok::<_, Error>("secret".to_owned());
    let calls = async {
        for _ in 0..2 {
            operation.execute("lease", &(), async || secret()).await.unwrap();
            match kind {
                Kind::MySql => {
                    operation.execute_in_transaction("tx", &(), async |_: &mut sqlx::MySqlConnection| secret()).await
                }
                _ => operation.execute_in_transaction("tx", &(), async |_: &mut sqlx::PgConnection| secret()).await,
            }
            .unwrap();
        }
    };
    logs.capture(calls).await;
    // Batches run on another thread, so the contract suite makes some here. Its records are bytes 0, 1, 2 and so on.
    with_sql!(opened, |store, _| logs.capture(once::testing::check_store(store)).await.unwrap());
    assert_eq!(logs.count("0001020304050607"), 0);
    assert!(logs.count("once_records") > 0 && logs.count("replayed") == 2);
    assert_eq!((logs.count("secret"), logs.count(&hex::encode("secret"))), (0, 0));
}
