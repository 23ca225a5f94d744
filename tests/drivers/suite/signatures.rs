//! The other types that work may name, and the executor.

use deadpool_postgres::GenericClient;
use diesel_async::{AsyncPgConnection, SimpleAsyncConnection};
use once::store::TokioPostgresTransaction;
use once::{BoxError, Once, idempotent, step_in_transaction};
use once_driver_tests::{Database, Driver, Failure};
use sea_orm::{ConnectionTrait, DatabaseTransaction};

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

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn tokio_postgres_lends_either_librarys_transaction_shared_or_not() {
    let database = Database::start().await;
    for _ in 0..2 {
        let once = database.app(Driver::TokioPostgres, 1).await.once;
        let all = async move { tokio::try_join!(deadpool_nested(&once), shared(&once), steps(&once)) };
        tokio::spawn(all).await.unwrap().unwrap();
        assert_eq!(database.orders().await.len(), 5);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn the_executor_lends_each_transaction() {
    let database = Database::start().await;
    let operation = async |driver| database.app(driver, 1).await.once.operation("order");
    for _ in 0..2 {
        let sea_orm =
            async |tx: &mut DatabaseTransaction| Ok::<_, BoxError>(tx.execute_unprepared(INSERT).await.map(drop)?);
        operation(Driver::SeaOrm).await.execute_in_transaction("a", &(), sea_orm).await.unwrap();
        let diesel = async |tx: &mut AsyncPgConnection| Ok::<_, BoxError>(tx.batch_execute(INSERT).await?);
        operation(Driver::Diesel).await.execute_in_transaction("b", &(), diesel).await.unwrap();
        let tokio_postgres = async |tx: &mut TokioPostgresTransaction| {
            insert(&tx.transaction().await?).await?;
            Ok::<_, BoxError>(tx.execute(INSERT, &[]).await?)
        };
        operation(Driver::TokioPostgres).await.execute_in_transaction("c", &(), tokio_postgres).await.unwrap();
        assert_eq!(database.orders().await.len(), 3);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_store_of_another_driver_is_a_configuration_error() {
    let database = Database::start().await;
    let mut app = database.app(Driver::Diesel, 1).await;
    app.once = database.app(Driver::SeaOrm, 1).await.once;
    assert!(matches!(app.call("k", "").await, Err(Failure::Refused(once::Error::Config(_)))));
}
