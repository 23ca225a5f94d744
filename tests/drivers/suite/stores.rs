//! Each driver as a store.

use once::Once;
use once::store::{SeaOrmStore, Store, TokioPostgresStore};
use once::testing::check_store;
use once_driver_tests::{App, Database, Driver, Pool, on_each_driver, with_store};
use once_rig::{Kind, Server};

on_each_driver! {
    keeps_the_contract,
    checks_and_creates_its_own_table,
    many_leases_at_once_each_run_once,
}

async fn keeps_the_contract(driver: Driver) {
    let database = Database::start().await;
    with_store!(database.pool(driver, 4).await, |store| {
        store.migrate().await.unwrap();
        check_store(store).await.unwrap();
    });
}

async fn checks_and_creates_its_own_table(driver: Driver) {
    let database = Database::start().await;
    with_store!(database.pool(driver, 2).await, |store| {
        let store = store.table("keys").unwrap();
        let is_missing = async || format!("{:?}", store.check().await.unwrap()).contains("is missing");
        assert!(is_missing().await && store.schema().contains("keys_journal"));
        tokio::try_join!(store.migrate(), store.migrate()).unwrap();
        assert!(!is_missing().await);
    });
    assert_eq!(database.number("SELECT count(*) FROM keys, keys_journal").await, 0);
}

/// A batch that the server refuses is made again as single calls, so the trigger looks for one that it took.
async fn many_leases_at_once_each_run_once(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 2).await;
    database
        .run(
            "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS \
             'BEGIN INSERT INTO orders SELECT count(*) FROM changed; RETURN NULL; END'; \
             CREATE TRIGGER note AFTER INSERT ON once_records REFERENCING NEW TABLE AS changed EXECUTE FUNCTION note()",
        )
        .await;
    let all = || futures_util::future::join_all((0..200).map(|key| app.send("/lease", &key.to_string(), "")));
    for (first, second) in all().await.iter().zip(all().await) {
        second.assert_replay(first.text());
    }
    assert_eq!(app.runs(), 200);
    assert!(database.orders().await.last() > Some(&1), "no claims shared a batch");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn tokio_postgres_works_behind_a_pooler_without_prepared_statements() {
    let database = Database::on(Server::start(Kind::PgBouncer).await).await;
    let Pool::TokioPostgres(pool) = database.pool(Driver::TokioPostgres, 4).await else { unreachable!() };
    let store = TokioPostgresStore::new(pool.clone()).prepared_statements(false);
    store.migrate().await.unwrap();
    check_store(store.clone()).await.unwrap();
    let app = App::on(Pool::TokioPostgres(pool), Once::builder().store(store).build().unwrap());
    app.send("/transaction", "k", "insert 1").await.assert_ran("1");
    app.send("/transaction", "k", "insert 1").await.assert_replay("1");
}

#[tokio::test]
async fn sea_orm_on_another_database_is_a_configuration_error() {
    let store = SeaOrmStore::new(sea_orm::DatabaseConnection::default());
    assert!(store.migrate().await.is_err());
    assert!(Once::builder().store(store).build().unwrap_err().to_string().contains("PostgreSQL"));
}
