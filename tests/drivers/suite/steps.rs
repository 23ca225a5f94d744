//! `step_in_transaction`, in a handler.

use futures_util::TryStreamExt;
use once_driver_tests::{Database, Driver, on_each_driver};
use once_rig::{eventually, post};

on_each_driver! {
    a_retry_resumes_after_the_steps_that_committed,
    recovery_resumes_after_them_while_the_pool_is_busy,
}

async fn a_retry_resumes_after_the_steps_that_committed(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 1).await;
    let scripts = "nested-commit 1\ninsert 2 | fail-while-shut\ninsert 3";
    assert_eq!(app.send("/steps", "k", scripts).await.status, 500);
    assert_eq!((database.orders().await, app.runs()), (vec![1], 2));
    assert_eq!(app.once.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), 1);

    app.open();
    app.send("/steps", "k", scripts).await.assert_ran("done");
    app.send("/steps", "k", scripts).await.assert_replay("done");
    assert_eq!((database.orders().await, app.runs()), (vec![1, 2, 3], 4));
    assert_eq!(database.number("SELECT count(*) FROM once_records_journal").await, 0);

    post("/steps").body("insert 4").to(&app.router()).await.assert_ran("done");
    assert_eq!(database.orders().await, [1, 2, 3, 4]);
}

async fn recovery_resumes_after_them_while_the_pool_is_busy(driver: Driver) {
    let database = Database::start().await;
    let (first, heir) = (database.app(driver, 1).await, database.app(driver, 1).await);
    first.recovery().concurrency(0).start().unwrap();
    let scripts = "insert 1\ninsert 2 | fail-while-shut\ninsert 3";
    assert_eq!(first.send("/recover", "k", scripts).await.status, 500);

    let busy = heir.pool.take().await;
    heir.open();
    heir.recovery().start().unwrap();
    let attempts = async || heir.once.unfinished().try_next().await.unwrap().and_then(|key| key.attempts);
    eventually("recovery has the key", async || (attempts().await == Some(2)).then_some(())).await;
    drop(busy);
    eventually("the key is finished", async || attempts().await.is_none().then_some(())).await;
    first.send("/recover", "k", scripts).await.assert_replay("done");
    assert_eq!((database.orders().await, first.runs(), heir.runs()), (vec![1, 2, 3], 2, 2));
    assert_eq!(database.number("SELECT count(input) FROM once_records").await, 0);
    heir.once.shutdown().await;
}
