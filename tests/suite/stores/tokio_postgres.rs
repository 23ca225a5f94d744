//! What is particular to the tokio-postgres store.

use deadpool_postgres::{GenericClient, Hook, HookError, Manager, Pool};
use once::store::{TokioPostgresStore, TokioPostgresTransaction};
use once::testing::check_store;
use once::{BoxError, Once, idempotent, step_in_transaction};
use once_tests::{Kind, Opened, Server, Sql, on_stores, post};

use crate::transactions::bank::{Bank, pay};

on_stores! {
    work_may_take_either_librarys_transaction_shared_or_not: tokio_postgres;
    the_executor_lends_its_transaction: tokio_postgres;
    it_works_behind_a_pooler_without_prepared_statements: tokio_postgres;
    leases_use_the_search_path_that_a_hook_of_the_pool_sets: tokio_postgres;
}

const INSERT: &str = "INSERT INTO orders VALUES (1)";

async fn insert(client: &impl GenericClient) -> Result<u64, BoxError> {
    Ok(client.execute(&client.prepare_cached(INSERT).await?, &[]).await?)
}

#[idempotent(once = once, key = "k", skip(once), transaction = tx)]
async fn deadpool_nested(once: &Once, tx: &mut deadpool_postgres::Transaction<'_>) -> Result<(), BoxError> {
    let nested = tx.transaction().await?;
    insert(&nested).await?;
    Ok(nested.commit().await?)
}

#[idempotent(once = once, key = "k", skip(once), transaction = tx)]
async fn shared(once: &Once, tx: &tokio_postgres::Transaction<'_>) -> Result<u64, BoxError> {
    Ok(tx.execute(INSERT, &[]).await?)
}

#[idempotent(once = once, key = "k", skip(once))]
async fn steps(once: &Once) -> Result<u64, BoxError> {
    step_in_transaction("a", async |tx: &deadpool_postgres::Transaction<'_>| insert(tx).await).await?;
    step_in_transaction("b", async |tx: &mut deadpool_postgres::Transaction<'_>| insert(tx).await).await?;
    step_in_transaction("c", async |tx: &tokio_postgres::Transaction<'_>| Ok(tx.execute(INSERT, &[]).await?)).await
}

async fn work_may_take_either_librarys_transaction_shared_or_not(kind: Kind) {
    let bank = Bank::open(kind).await;
    for _first_call_and_replay in 0..2 {
        let once = Opened::new(&bank.server.url(), 1).await.builder().build().unwrap();
        let all = async move { tokio::try_join!(deadpool_nested(&once), shared(&once), steps(&once)) };
        // Spawned, to show that the futures are `Send`.
        tokio::spawn(all).await.unwrap().unwrap();
        assert_eq!(bank.rows().await, (5, 3));
    }
}

async fn the_executor_lends_its_transaction(kind: Kind) {
    let bank = Bank::open(kind).await;
    for _first_call_and_replay in 0..2 {
        let work = async |tx: &mut TokioPostgresTransaction| {
            insert(&tx.transaction().await?).await?;
            Ok::<_, BoxError>(tx.execute(INSERT, &[]).await?)
        };
        bank.once.operation("order").execute_in_transaction("k", &(), work).await.unwrap();
        assert_eq!(bank.rows().await, (1, 1));
    }
}

async fn it_works_behind_a_pooler_without_prepared_statements(kind: Kind) {
    let server = Server::start(Kind::PgBouncer).await;
    let Opened::TokioPostgres(store, pool) = Opened::unmigrated(&server.url_for(kind), 4).await else { unreachable!() };
    let store = store.prepared_statements(false);
    store.migrate().await.unwrap();
    check_store(store.clone()).await.unwrap();
    let bank = Bank::on(server, Opened::TokioPostgres(store, pool), |builder| builder).await;
    bank.send(pay()).await.assert_ran("run 1");
    bank.send(pay()).await.assert_replay("run 1");
}

async fn leases_use_the_search_path_that_a_hook_of_the_pool_sets(kind: Kind) {
    let server = Server::start(kind).await;
    Opened::new(&server.url(), 1).await;
    Sql::connect(&server.url()).await.run("CREATE SCHEMA shop").await;
    let hook = Hook::async_fn(|client, _| {
        Box::pin(async { client.batch_execute("SET search_path = shop").await.map_err(HookError::Backend) })
    });
    let manager = Manager::new(server.url_for(Kind::Postgres).parse().unwrap(), tokio_postgres::NoTls);
    let pool = Pool::builder(manager).post_create(hook).build().unwrap();
    let store = TokioPostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    let bank = Bank::on(server, Opened::TokioPostgres(store, pool), |builder| builder).await;
    bank.send(post("/lease").key("k")).await.assert_ran("run 1");
    assert_eq!((bank.sql.number("SELECT COUNT(*) FROM shop.once_records").await, bank.rows().await), (1, (0, 0)));
}
