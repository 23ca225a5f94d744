//! Each driver builds the index of unfinished keys beside other sessions.

use once::store::Store;
use once_driver_tests::{Database, Driver, Pool, on_each_driver, with_store};
use once_rig::eventually;
use sqlx::{Connection, Executor, PgConnection};

on_each_driver! {
    mends_an_invalid_index_behind_an_old_snapshot_and_keeps_the_pools_timeouts,
}

async fn mends_an_invalid_index_behind_an_old_snapshot_and_keeps_the_pools_timeouts(driver: Driver) {
    let database = Database::start().await;
    with_store!(database.pool(driver, 1).await, |store| store.migrate().await.unwrap());
    database.run("UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'once_records_due'::regclass").await;
    let mut report = PgConnection::connect(&database.server.url()).await.unwrap();
    report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    let timeouts = "?options=-cstatement_timeout%3D2s%20-cidle_in_transaction_session_timeout%3D2s";
    let pool = Pool::open(driver, &(database.server.url() + timeouts), 1).await;

    let meanwhile = async {
        let slow = "SELECT count(*) FROM pg_stat_activity \
            WHERE query LIKE 'CREATE INDEX%' AND query_start < now() - interval '2.5 s'";
        eventually("the build has outlasted them", async || (database.number(slow).await > 0).then_some(())).await;
        report.execute("COMMIT").await.unwrap();
    };
    with_store!(pool, |store| {
        tokio::join!(async { store.migrate().await.unwrap() }, meanwhile);
        assert_eq!(store.check().await.unwrap(), []);
    });
    pool.run("SELECT 1 / (current_setting('statement_timeout') = '2s')::int").await;
}
