//! What the store takes from the application's pool, and what it gives back.

use std::time::Duration;

use once_driver_tests::{App, Database, Driver, Failure, Pool, on_each_driver};
use once_rig::{Server, eventually};
use sea_orm::{ConnectionTrait, TransactionTrait};

on_each_driver! {
    cancelled_or_panicking_work_leaves_a_pool_of_one_clean,
    a_call_cancelled_at_any_moment_commits_both_or_neither,
    leases_go_on_while_handlers_fill_the_pool,
    a_lease_is_renewed_while_its_runtime_is_blocked,
    a_transaction_that_the_application_left_open_is_never_joined,
    connections_that_the_server_closed_are_replaced,
    connections_that_a_pooler_closed_while_idle_are_replaced,
    connections_of_a_role_that_lost_its_privileges_are_replaced,
    leases_use_the_pool_when_a_session_pooler_has_no_connection_to_spare,
}

/// Fails in a transaction, even in one that has done nothing.
const NEEDS_NO_TRANSACTION: &str = "VACUUM orders";
const LEASE: Duration = Duration::from_secs(2);

async fn call_until_free(app: &App, key: &str, script: &str) -> String {
    eventually("the key is free", async || match app.call(key, script).await {
        Err(Failure::Refused(once::Error::InProgress)) => None,
        result => Some(result.unwrap()),
    })
    .await
}

async fn cancelled_or_panicking_work_leaves_a_pool_of_one_clean(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 1).await;
    for script in ["insert 1 | wait", "insert 1 | sql SELECT pg_sleep(1)| wait", "insert 1 | panic"] {
        let (before, caller) = (app.runs(), app.clone());
        let call = tokio::spawn(async move { caller.call("k", script).await });
        app.started(before + 1).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        call.abort();
        call.await.unwrap_err();
        app.pool.run(NEEDS_NO_TRANSACTION).await;
        database.no_transaction_stays_open().await;
    }
    assert_eq!(call_until_free(&app, "k", "insert 2").await, "4");
    assert_eq!((database.orders().await, database.records().await), (vec![2], 1));
}

async fn a_call_cancelled_at_any_moment_commits_both_or_neither(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 1).await;
    for polls in 0..40 {
        let (key, script) = (polls.to_string(), format!("nested-commit {polls}"));
        let (mut call, mut left) = (Box::pin(app.call(&key, &script)), polls);
        std::future::poll_fn(|context| {
            left -= 1;
            if left < 0 { std::task::Poll::Ready(()) } else { call.as_mut().poll(context).map(drop) }
        })
        .await;
        drop(call);
        app.pool.run(NEEDS_NO_TRANSACTION).await;
        call_until_free(&app, &key, &script).await;
    }
    assert_eq!(database.orders().await, Vec::from_iter(0..40));
}

async fn leases_go_on_while_handlers_fill_the_pool(driver: Driver) {
    let database = Database::start().await;
    let app = App::new(database.pool(driver, 2).await, |once| once.lease(LEASE)).await;
    app.send("/transaction", "done", "").await.assert_ran("1");
    let script = "take-connection | wait";
    let slow = [app.send("/transaction", "a", "wait"), app.send("/lease", "b", script)];
    app.started(3).await;
    tokio::time::sleep(LEASE * 3 / 2).await;

    app.send("/lease", "c", "").await.assert_ran("4");
    app.send("/transaction", "done", "").await.assert_replay("1");
    assert_eq!(database.app(Driver::Sqlx, 1).await.send("/lease", "b", script).await.status, 409);
    app.open();
    assert!(futures_util::future::join_all(slow).await.iter().all(|answer| answer.status == 200));
}

async fn a_lease_is_renewed_while_its_runtime_is_blocked(driver: Driver) {
    let database = Database::start().await;
    let (url, (started, has_started)) = (database.server.url(), tokio::sync::oneshot::channel());
    let (finish, may_finish) = std::sync::mpsc::channel();
    let blocked = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let app = App::new(Pool::open(driver, &url, 1).await, |once| once.lease(LEASE)).await;
            let work = async || {
                started.send(()).unwrap();
                Ok::<u8, once::Error>(may_finish.recv().unwrap())
            };
            app.once.operation("block").execute("k", &(), work).await.unwrap()
        })
    });
    has_started.await.unwrap();
    tokio::time::sleep(LEASE * 3 / 2).await;
    let other = database.app(Driver::Sqlx, 1).await.once.operation("block");
    assert!(matches!(other.execute("k", &(), async || Ok(2_u8)).await, Err(once::Error::InProgress)));
    finish.send(1).unwrap();
    assert_eq!(blocked.join().unwrap(), 1);
}

async fn a_transaction_that_the_application_left_open_is_never_joined(driver: Driver) {
    let database = Database::start().await;
    let pool = database.pool(driver, 1).await;
    let left_open = "BEGIN; INSERT INTO orders VALUES (0)";
    pool.run(left_open).await;
    let app = App::new(pool, |once| once).await;
    for (path, script) in [("/transaction", "insert 1"), ("/serializable", "insert 2"), ("/lease", "")] {
        app.pool.run(left_open).await;
        assert_eq!(app.send(path, path, script).await.status, 200);
    }
    assert_eq!((database.orders().await, database.records().await), (vec![1, 2], 3));
}

async fn connections_that_the_server_closed_are_replaced(driver: Driver) {
    let database = Database::start().await;
    let app = database.app(driver, 2).await;
    for key in ["a", "b"] {
        for path in ["/lease", "/transaction"] {
            assert_eq!(app.send(path, &format!("{path}{key}"), "").await.status, 200);
        }
        let others = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
        database.run(&format!("SELECT pg_terminate_backend(pid, 5000) {others}")).await;
    }
    assert_eq!(app.runs(), 4);
}

async fn connections_that_a_pooler_closed_while_idle_are_replaced(driver: Driver) {
    // Its statements' names would collide on the one server connection. The main suite covers sqlx's errors.
    if driver == Driver::SeaOrm {
        return;
    }
    let server = Server::start_pgbouncer("default_pool_size = 1\nclient_idle_timeout = 1").await;
    let app = App::new(Pool::open(driver, &server.url(), 1).await, |once| once).await;
    app.send("/lease", "a", "").await.assert_ran("1");
    server.pooler_has_no_clients().await;
    app.send("/lease", "b", "").await.assert_ran("2");
    app.send("/transaction", "c", "").await.assert_ran("3");
}

async fn connections_of_a_role_that_lost_its_privileges_are_replaced(driver: Driver) {
    let database = Database::start().await;
    database.app(Driver::Sqlx, 1).await;
    let create_role = "CREATE ROLE app LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO app";
    database.run(create_role).await;
    let app = App::new(Pool::open(driver, &database.server.url().replace("once@", "app@"), 1).await, |once| once).await;
    futures_util::future::join_all((0..8).map(|key| app.send("/lease", &key.to_string(), ""))).await;
    // Open sessions keep the old role, and the same URL now logs in as the new one.
    database.run(&format!("ALTER ROLE app RENAME TO retired; DROP OWNED BY retired; {create_role}")).await;
    app.send("/lease", "k", "").await.assert_ran("9");
    app.send("/lease", "k", "").await.assert_replay("9");
}

async fn leases_use_the_pool_when_a_session_pooler_has_no_connection_to_spare(driver: Driver) {
    let server = Server::start_pgbouncer("pool_mode = session\ndefault_pool_size = 1").await;
    let app = App::new(Pool::open(driver, &server.url(), 1).await, |once| once.lease(LEASE)).await;
    let roomy = Pool::open(Driver::Sqlx, &server.url().replace("pooled", "roomy"), 1).await;
    let other = App::new(roomy, |once| once).await;
    let slow = app.send("/lease", "slow", "wait");
    app.started(1).await;
    for run in 2..10 {
        app.send("/lease", &run.to_string(), "").await.assert_ran(&run.to_string());
    }
    tokio::time::sleep(LEASE * 3 / 2).await;
    other.open();
    assert_eq!(other.send("/lease", "slow", "wait").await.status, 409);
    assert_eq!(other.runs(), 0);
    app.open();
    slow.await.assert_ran("1");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn leases_use_the_search_path_that_a_hook_of_the_pool_sets() {
    let database = Database::start().await;
    database.app(Driver::Sqlx, 1).await;
    database.run("CREATE SCHEMA shop").await;
    let hook = deadpool_postgres::Hook::async_fn(|client, _| {
        Box::pin(async {
            client.batch_execute("SET search_path = shop").await.map_err(deadpool_postgres::HookError::Backend)
        })
    });
    let manager = deadpool_postgres::Manager::new(database.server.url().parse().unwrap(), tokio_postgres::NoTls);
    let pool = deadpool_postgres::Pool::builder(manager).post_create(hook).build().unwrap();
    App::new(Pool::TokioPostgres(pool), |once| once).await.send("/lease", "k", "").await.assert_ran("1");
    assert_eq!((database.number("SELECT count(*) FROM shop.once_records").await, database.records().await), (1, 0));
}

/// SeaORM's nested transactions have no lifetime, and it does not tell how many are open.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_sea_orm_transaction_that_outlives_the_work_is_never_a_success() {
    let database = Database::start().await;
    let app = database.app(Driver::SeaOrm, 1).await;
    for succeeds in [true, false] {
        let mut escaped = None;
        let work = async |tx: &mut sea_orm::DatabaseTransaction| {
            tx.execute_unprepared("INSERT INTO orders VALUES (1)").await.unwrap();
            escaped = Some(tx.begin().await.unwrap());
            if succeeds { Ok(()) } else { Err(Failure::Status(500)) }
        };
        let result = app.once.operation("escape").execute_in_transaction("k", &(), work).await;
        assert_eq!(matches!(result, Err(Failure::Refused(once::Error::Commit(_)))), succeeds);
        app.once.drain().await;
        let _ = escaped.unwrap().commit().await;
        app.pool.run(NEEDS_NO_TRANSACTION).await;
        assert_eq!((database.orders().await, database.records().await), (vec![], 0));
    }
}

/// SeaORM's `begin` then makes a savepoint, whose commit would commit nothing.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn sea_orm_never_nests_in_a_transaction_that_sqlx_still_counts() {
    let database = Database::start().await;
    let app = database.app(Driver::SeaOrm, 1).await;
    let Pool::SeaOrm(pool) = &app.pool else { unreachable!() };
    let mut connection = pool.get_postgres_connection_pool().acquire().await.unwrap();
    std::mem::forget(sqlx::Connection::begin(&mut *connection).await.unwrap());
    drop(connection);
    app.send("/transaction", "k", "insert 1").await.assert_ran("1");
    assert_eq!((database.orders().await, database.records().await), (vec![1], 1));
}
