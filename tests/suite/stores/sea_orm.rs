//! What is particular to the SeaORM store.

use axum::extract::State;
use axum::{Extension, Router, routing};
use once::store::SeaOrmStore;
use once::{BoxError, Error, Once, idempotent, step_in_transaction};
use once_tests::{Kind, Opened, Work, on_stores, post};
use sea_orm::{ConnectionTrait, DatabaseConnection, DatabaseTransaction, TransactionTrait};

use crate::steps::{Failure, Outcome};
use crate::transactions::bank::{Bank, NEEDS_NO_TRANSACTION, pay};

on_stores! {
    the_executor_lends_its_transaction: sea_orm;
    work_that_goes_on_after_a_failed_nested_begin_does_not_run_again: sea_orm;
    a_transaction_that_outlives_the_work_is_never_a_success: sea_orm;
    it_never_nests_in_a_transaction_that_sqlx_still_counts: sea_orm;
}

const INSERT: &str = "INSERT INTO orders VALUES (1)";

#[tokio::test]
async fn another_database_is_a_configuration_error() {
    let store = SeaOrmStore::new(DatabaseConnection::default());
    assert!(store.migrate().await.is_err());
    assert!(Once::builder().store(store).build().unwrap_err().to_string().contains("PostgreSQL"));
}

async fn the_executor_lends_its_transaction(kind: Kind) {
    let bank = Bank::open(kind).await;
    for _first_call_and_replay in 0..2 {
        let work =
            async |tx: &mut DatabaseTransaction| Ok::<_, BoxError>(tx.execute_unprepared(INSERT).await.map(drop)?);
        bank.once.operation("order").execute_in_transaction("k", &(), work).await.unwrap();
        assert_eq!(bank.rows().await, (1, 1));
    }
}

/// SeaORM rolls back the whole transaction when a nested `begin` fails, so later statements commit by themselves.
async fn work_that_goes_on_after_a_failed_nested_begin_does_not_run_again(kind: Kind) {
    async fn fail_to_nest(tx: &DatabaseTransaction, work: &Work, then: &str) -> Outcome<()> {
        work.run().await;
        tx.execute_unprepared(INSERT).await.unwrap();
        tx.execute_unprepared("SELECT 1 / 0").await.unwrap_err();
        tx.begin().await.unwrap_err();
        if then.contains("write") {
            // The first statement gets the rollback's error.
            let _ = tx.execute_unprepared("SELECT 1").await;
            tx.execute_unprepared("INSERT INTO orders VALUES (2)").await.unwrap();
        }
        if then.contains("fail") { Err(Failure::Own) } else { Ok(()) }
    }
    #[idempotent(transaction = tx)]
    async fn whole(State(work): State<Work>, tx: &DatabaseTransaction, then: String) -> Outcome<()> {
        fail_to_nest(tx, &work, &then).await
    }
    #[idempotent]
    async fn in_a_step(State(work): State<Work>, then: String) -> Outcome<()> {
        step_in_transaction("order", async |tx: &DatabaseTransaction| fail_to_nest(tx, &work, &then).await).await
    }
    let bank = Bank::open(kind).await;
    let app = Router::new().route("/whole", routing::post(whole)).route("/step", routing::post(in_a_step));
    let app = app.layer(Extension(bank.once.clone())).with_state(bank.work.clone());
    for path in ["/whole", "/step"] {
        for (then, runs, amounts) in [("fail", 2, vec![]), ("write", 1, vec![2]), ("write and fail", 1, vec![2])] {
            let key = format!("{path} {then}");
            let before = bank.work.runs();
            for _ in 0..2 {
                assert!(post(path).key(&key).body(then).to(&app).await.status >= 500, "{key}");
            }
            assert_eq!((bank.work.runs() - before, bank.amounts().await), (runs, amounts), "{key}");
            bank.sql.run("DELETE FROM orders").await;
        }
    }
    bank.send(pay()).await;
    assert_eq!(bank.amounts().await, [1], "the pool is still usable");
    bank.sql.no_transaction_stays_open().await;
}

/// SeaORM's nested transactions have no lifetime, and it does not tell how many are open.
async fn a_transaction_that_outlives_the_work_is_never_a_success(kind: Kind) {
    let bank = Bank::open(kind).await;
    for succeeds in [true, false] {
        let mut escaped = None;
        let work = async |tx: &mut DatabaseTransaction| {
            tx.execute_unprepared(INSERT).await.unwrap();
            escaped = Some(tx.begin().await.unwrap());
            if succeeds { Ok(()) } else { Err(Failure::Own) }
        };
        let result = bank.once.operation("escape").execute_in_transaction("k", &(), work).await;
        assert_eq!(matches!(result, Err(Failure::Once(Error::Commit(_)))), succeeds);
        bank.once.drain().await;
        let _ = escaped.unwrap().commit().await;
        bank.store.run_on_pool(NEEDS_NO_TRANSACTION).await;
        assert_eq!(bank.rows().await, (0, 0));
    }
}

/// SeaORM's `begin` then makes a savepoint, whose commit would commit nothing.
async fn it_never_nests_in_a_transaction_that_sqlx_still_counts(kind: Kind) {
    let bank = Bank::open(kind).await;
    let Opened::SeaOrm(_, pool) = &bank.store else { unreachable!() };
    let mut connection = pool.get_postgres_connection_pool().acquire().await.unwrap();
    std::mem::forget(sqlx::Connection::begin(&mut *connection).await.unwrap());
    drop(connection);
    bank.send(pay()).await.assert_ran("run 1");
    assert_eq!(bank.rows().await, (1, 1));
}
