//! What is particular to the Diesel store.

use diesel_async::{AsyncPgConnection, SimpleAsyncConnection};
use once::{BoxError, Error, Once, idempotent};
use once_tests::{Kind, on_stores};

use crate::transactions::bank::Bank;

on_stores! {
    the_executor_lends_its_connection: diesel;
    a_store_of_another_driver_is_a_configuration_error: sea_orm;
}

async fn the_executor_lends_its_connection(kind: Kind) {
    let bank = Bank::open(kind).await;
    for _first_call_and_replay in 0..2 {
        let work = async |tx: &mut AsyncPgConnection| {
            Ok::<_, BoxError>(tx.batch_execute("INSERT INTO orders VALUES (1)").await?)
        };
        bank.once.operation("order").execute_in_transaction("k", &(), work).await.unwrap();
        assert_eq!(bank.rows().await, (1, 1));
    }
}

async fn a_store_of_another_driver_is_a_configuration_error(kind: Kind) {
    #[idempotent(once = once, key = "k", skip(once), transaction = _tx)]
    async fn order(once: &Once, _tx: &mut AsyncPgConnection) -> Result<(), Error> {
        Ok(())
    }
    let bank = Bank::open(kind).await;
    assert!(matches!(order(&bank.once).await, Err(Error::Config(_))));
}
