//! Connections that the application or the server has left in a bad state.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use once::store::SqlStore;
use once::{Error, Once};
use once_tests::{Kind, Opened, Server, Sql, Work, on_stores, with_sql};
use sqlx::{AssertSqlSafe, Connection, Executor};

on_stores! {
    a_claim_is_never_written_inside_a_transaction_that_the_application_left_open: postgres, mysql, sqlite;
    a_connection_whose_autocommit_was_turned_off_loses_no_claim: mysql;
    connections_that_the_server_closed_while_idle_are_replaced: postgres, mysql;
    connections_to_a_primary_that_became_read_only_are_replaced: postgres, mysql;
    connections_of_a_role_that_lost_its_privileges_are_replaced: postgres, other_drivers;
    a_lease_is_renewed_while_its_runtime_is_blocked: postgres, other_drivers;
    a_read_only_server_costs_few_connections: postgres, mysql;
}

async fn call(once: &Once, key: &str, work: &Work) -> Result<usize, Error> {
    once.operation("op").execute(key, &(), async || Ok(work.run().await)).await
}

async fn a_claim_is_never_written_inside_a_transaction_that_the_application_left_open(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let (opened, other) = (Opened::new(&server.url(), 1).await, Opened::new(&server.url(), 1).await);
    let [once, other] = [&opened, &other].map(|opened| opened.builder().build().unwrap());
    // A cancelled `begin()` leaves the first state: open on the server, and unknown to sqlx.
    for (run, state) in (1..).zip(["open", "failed", "leaked", "opened during the work"]) {
        let leave_open = async || {
            with_sql!(opened, |_, pool| {
                let mut connection = pool.acquire().await.unwrap();
                if state == "leaked" {
                    return std::mem::forget(connection.begin().await.unwrap());
                }
                connection.execute("BEGIN").await.unwrap();
                if state == "failed" {
                    connection.execute("SELECT * FROM no_such_table").await.unwrap_err();
                }
            });
        };
        if state != "opened during the work" {
            leave_open().await;
        }
        let work_that_leaks = async || {
            if state == "opened during the work" {
                leave_open().await;
            }
            Ok::<_, Error>(work.run().await)
        };
        assert_eq!(once.operation("op").execute(state, &(), work_that_leaks).await.unwrap(), run, "{state}");
        assert_eq!(call(&other, state, &work).await.unwrap(), run, "{state}");
        // `forget` uses the application's pool, as claims do when the store cannot open its own connections.
        let id = once::RecordId::new(once::Namespace::Function("op"), None, state);
        assert!(once.forget(id).await.unwrap() && other.inspect(id).await.unwrap().is_none(), "{state}");
    }
}

async fn a_connection_whose_autocommit_was_turned_off_loses_no_claim(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let (opened, other) = (Opened::new(&server.url(), 1).await, Opened::new(&server.url(), 1).await);
    with_sql!(opened, |_, pool| drop(pool.execute("SET autocommit = 0").await.unwrap()));
    for opened in [opened, other] {
        assert_eq!(call(&opened.builder().build().unwrap(), "k", &work).await.unwrap(), 1);
    }
}

async fn connections_that_the_server_closed_while_idle_are_replaced(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let sql = Sql::connect(&server.url()).await;
    macro_rules! on {
        ($database:ty, $others:literal, $kill:literal) => {{
            let options = sqlx::pool::PoolOptions::<$database>::new().test_before_acquire(false).min_connections(3);
            let store = SqlStore::new(options.connect(&server.url()).await.unwrap());
            store.migrate().await.unwrap();
            let once = Once::builder().store(store).store_timeout(Duration::from_secs(20)).build().unwrap();
            call(&once, "first", &work).await.unwrap();
            let mut admin = sql.0.acquire().await.unwrap();
            for id in sqlx::query_scalar::<_, i64>($others).fetch_all(&mut *admin).await.unwrap() {
                let _ = admin.execute(AssertSqlSafe(format!($kill, id))).await;
            }
            once
        }};
    }
    let once = match kind {
        Kind::MySql => on!(
            sqlx::MySql,
            "SELECT CAST(id AS SIGNED) FROM information_schema.processlist WHERE id <> CONNECTION_ID() AND db = 'once'",
            "KILL {}"
        ),
        _ => on!(
            sqlx::Postgres,
            "SELECT pid::bigint FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND datname IS NOT NULL",
            "SELECT pg_terminate_backend({}, 5000)"
        ),
    };
    assert_eq!(call(&once, "second", &work).await.unwrap(), 2);
}

async fn connections_to_a_primary_that_became_read_only_are_replaced(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    Opened::new(&server.url(), 1).await;
    macro_rules! on {
        ($database:ty, $demote:literal) => {{
            // Only the first connection is read-only, as if the address now led to another server.
            let is_first = std::sync::atomic::AtomicBool::new(true);
            let options = sqlx::pool::PoolOptions::<$database>::new().after_connect(move |connection, _| {
                let sql = if is_first.swap(false, std::sync::atomic::Ordering::SeqCst) { $demote } else { "SELECT 1" };
                Box::pin(async move { connection.execute(sql).await.map(drop) })
            });
            Once::builder().store(SqlStore::new(options.connect_lazy(&server.url()).unwrap()))
        }};
    }
    let builder = match kind {
        Kind::MySql => on!(sqlx::MySql, "SET SESSION TRANSACTION READ ONLY"),
        _ => on!(sqlx::Postgres, "SET default_transaction_read_only = on"),
    };
    assert_eq!(call(&builder.store_timeout(Duration::from_secs(20)).build().unwrap(), "k", &work).await.unwrap(), 1);
}

async fn connections_of_a_role_that_lost_its_privileges_are_replaced(kind: Kind) {
    let server = Server::start(kind).await;
    Opened::new(&server.url(), 1).await;
    let sql = Sql::connect(&server.url()).await;
    let create_role = "CREATE ROLE app LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO app";
    sql.run(create_role).await;
    let once = Opened::new(&server.url().replace("once@", "app@"), 1).await.builder().build().unwrap();
    let work = Work::default();
    join_all((0..8).map(async |key| call(&once, &key.to_string(), &work).await.unwrap())).await;
    // Open sessions keep the old role, and the same URL now logs in as the new one.
    sql.run(&format!("ALTER ROLE app RENAME TO retired; DROP OWNED BY retired; {create_role}")).await;
    for _first_call_and_replay in 0..2 {
        assert_eq!(call(&once, "k", &work).await.unwrap(), 9);
    }
}

async fn a_lease_is_renewed_while_its_runtime_is_blocked(kind: Kind) {
    const LEASE: Duration = Duration::from_secs(2);
    let server = Server::start(kind).await;
    let url = server.url();
    let (started, has_started) = tokio::sync::oneshot::channel();
    let (finish, may_finish) = std::sync::mpsc::channel();
    let blocked = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let once = Opened::new(&url, 1).await.builder().lease(LEASE).build().unwrap();
            let work = async || {
                started.send(()).unwrap();
                Ok::<usize, Error>(may_finish.recv().unwrap())
            };
            once.operation("op").execute("k", &(), work).await.unwrap()
        })
    });
    has_started.await.unwrap();
    tokio::time::sleep(LEASE * 3 / 2).await;
    let other = Opened::new(&server.url_for(Kind::Postgres), 1).await.builder().build().unwrap();
    assert!(matches!(call(&other, "k", &Work::default()).await, Err(Error::InProgress)));
    finish.send(7).unwrap();
    assert_eq!(blocked.join().unwrap(), 7);
}

async fn a_read_only_server_costs_few_connections(kind: Kind) {
    let (server, work) = (Server::start_for_faults(kind).await, Work::held());
    let (events, proxy) = (once_tests::Events::default(), &server.proxies[0]);
    let once = Opened::new(&server.url(), 1).await.builder().observer(events.clone()).build().unwrap();
    // These apply to new sessions only.
    let set_access = async |access: &str| {
        let sql = match kind {
            Kind::MySql => format!("SET GLOBAL TRANSACTION READ {access}"),
            _ => format!(
                "BEGIN READ WRITE; ALTER DATABASE postgres SET default_transaction_read_only = {}; COMMIT",
                access == "ONLY"
            ),
        };
        Sql::connect(&server.url()).await.run(&sql).await;
    };
    let demote = async {
        work.started(1).await;
        set_access("ONLY").await;
        proxy.cut();
        tokio::time::sleep(Duration::from_millis(200)).await;
        proxy.heal();
        let (before, started) = (proxy.connections(), Instant::now());
        work.open();
        move || (proxy.connections() - before, 5 + 2 * started.elapsed().as_secs() as usize)
    };
    // Its completion is retried in the background from now on.
    let (first, opened_and_allowed) = tokio::join!(call(&once, "first", &work), demote);
    assert_eq!(first.unwrap(), 1);
    for (calls, pause) in [(0, 0), (0, 5), (10, 0)] {
        for _ in 0..calls {
            call(&once, "second", &work).await.unwrap_err();
        }
        tokio::time::sleep(Duration::from_secs(pause)).await;
        let (opened, allowed) = opened_and_allowed();
        assert!(opened <= allowed, "{opened} connections after {calls} calls and {pause} s");
    }

    set_access("WRITE").await;
    once.drain().await;
    let results = [call(&once, "first", &work).await.unwrap(), call(&once, "second", &work).await.unwrap()];
    // A claim that the server refused needs no release.
    assert_eq!((results, work.runs(), events.count("release")), ([1, 2], 2, 0));
}
