//! One awkward call must not cost the others in its batch. The contract suite has the cases that need no second session.

use futures_util::FutureExt;
use futures_util::future::join_all;
use once::{Error, Namespace, OnInterrupt, RecordId};
use once_tests::{Events, Kind, Opened, Server, Sql, Work, eventually, on_stores};
use sqlx::{AssertSqlSafe, Executor};

use crate::{HOUR, millis};

on_stores! {
    a_row_that_another_session_has_locked_holds_up_no_other_key: postgres, mysql;
    a_row_that_another_session_is_inserting_holds_up_no_other_claim: postgres;
    a_record_that_the_server_refuses_fails_no_other: postgres, pgbouncer;
    a_cancelled_caller_leaves_no_claim: postgres, pgbouncer, mysql, sqlite;
    a_plan_made_for_an_empty_table_does_not_outlast_it: postgres;
    a_journal_that_shrinks_and_grows_again_prepares_no_more_statements: postgres;
    calls_at_one_moment_share_statements: postgres, other_drivers;
    leases_use_the_applications_pool_when_the_server_allows_no_more_connections: postgres;
}

fn id_literal(kind: Kind, key: usize) -> String {
    let id = RecordId::new(Namespace::Function("op"), None, &key.to_string());
    if kind == Kind::MySql { format!("X'{id}'") } else { format!("'\\x{id}'") }
}

async fn a_row_that_another_session_has_locked_holds_up_no_other_key(kind: Kind) {
    let (server, work, lease) = (Server::start(kind).await, Work::held(), millis(1500));
    let open = async || Opened::new(&server.url(), 2).await.builder().lease(lease).build().unwrap().operation("op");
    let (owner, other, sql) = (open().await, open().await, Sql::connect(&server.url()).await);
    let call = async |key: usize| owner.execute(&key, &(), async || Ok::<_, Error>(work.run().await)).await;
    let rest = async {
        let lock = async {
            work.started(20).await;
            let mut session = sql.0.begin().await.unwrap();
            let lock = format!("SELECT 1 FROM once_records WHERE id = {} FOR UPDATE", id_literal(kind, 0));
            session.execute(AssertSqlSafe(lock)).await.unwrap();
            tokio::time::sleep(lease * 2).await;
            let retries =
                join_all((1..20).map(async |key: usize| other.execute(&key, &(), async || Ok(0)).await)).await;
            work.open();
            assert!(retries.iter().all(|retry| matches!(retry, Err(Error::InProgress))));
            session
        };
        let (results, session) = tokio::join!(join_all((1..20).map(call)), lock);
        assert_eq!(sql.number("SELECT COUNT(record) FROM once_records").await, results.len() as i64);
        session.rollback().await.unwrap();
    };
    let (first, ()) = tokio::join!(call(0), rest);
    assert_eq!((first.unwrap(), work.runs()), (call(0).await.unwrap(), 20));
}

async fn a_row_that_another_session_is_inserting_holds_up_no_other_claim(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let operation = Opened::new(&server.url(), 2).await.builder().build().unwrap().operation("op");
    let mut session = Sql::connect(&server.url()).await.0.begin().await.unwrap();
    let insert = format!("INSERT INTO once_records VALUES ({}, '', '', 0, 0)", id_literal(kind, 7));
    session.execute(AssertSqlSafe(insert)).await.unwrap();
    let results =
        join_all((0..20).map(async |key: usize| operation.execute(&key, &(), async || Ok(work.run().await)).await))
            .await;
    assert!(matches!(results[7], Err(Error::InProgress)) && work.runs() == 19, "{results:?}");
}

async fn a_record_that_the_server_refuses_fails_no_other(kind: Kind) {
    let (server, work, events) = (Server::start(kind).await, Work::held(), Events::default());
    let once = Opened::new(&server.url(), 2).await.builder().observer(events.clone()).build().unwrap();
    let (operation, sql) = (once.operation("op"), Sql::connect(&server.url()).await);
    sql.run("ALTER TABLE once_records ADD CONSTRAINT small CHECK (length(record) NOT BETWEEN 1000 AND 2000)").await;
    let work = &work;
    let call = async |key: usize| {
        let len = [1500, 1 << 20].get(key).copied().unwrap_or(1);
        operation.execute(&key, &(), async move || Ok::<_, Error>((work.run().await, "x".repeat(len)).1)).await
    };
    tokio::join!(join_all((0..20).rev().map(call)), async { (work.started(20).await, work.open()) });
    assert_eq!(
        (sql.number("SELECT COUNT(record) FROM once_records").await, events.count("completion_failed")),
        (19, 1)
    );
    sql.run("ALTER TABLE once_records DROP CONSTRAINT small").await;
    once.drain().await;
    assert_eq!((call(0).await.unwrap().len(), work.runs()), (1500, 20));
}

async fn a_cancelled_caller_leaves_no_claim(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let once =
        Opened::new(&server.url(), 2).await.builder().on_interrupt(OnInterrupt::Hold).lease(HOUR).build().unwrap();
    let operation = once.operation("op");
    let call = async |key: usize| operation.execute(&key, &(), async || Ok::<_, Error>(work.run().await)).await;
    call(100).await.unwrap();
    // Each is polled once, and dropped before it is sent, in flight, or after its reply has come.
    for key in 0..30 {
        let mut cancelled = Box::pin(call(key));
        let _ = (&mut cancelled).now_or_never();
        for _ in 0..key % 3 {
            call(100).await.unwrap();
        }
    }
    once.drain().await;
    assert!(join_all((0..30).map(call)).await.iter().all(Result::is_ok) && work.runs() == 31);
}

/// A counter of `pg_stat_user_tables`, once the store's sessions have ended and so reported theirs.
async fn table_statistic(sql: &Sql, name: &str, rows: usize) -> i64 {
    let others = "FROM pg_stat_activity WHERE query LIKE '%WITH _call%' AND pid <> pg_backend_pid()";
    sql.run(&format!("SELECT pg_terminate_backend(pid, 5000) {others}")).await;
    let read = async |name| sql.number(&format!("SELECT {name} FROM pg_stat_user_tables")).await;
    eventually("the statistics are in", async || (read("n_tup_upd").await >= rows as i64).then_some(())).await;
    read(name).await
}

async fn a_plan_made_for_an_empty_table_does_not_outlast_it(kind: Kind) {
    const ROWS: usize = 30_000;
    let server = Server::start(kind).await;
    let (operation, sql) = (
        Opened::new(&server.url(), 2).await.builder().build().unwrap().operation("op"),
        Sql::connect(&server.url()).await,
    );
    sql.run("ALTER TABLE once_records SET (autovacuum_enabled = off); ANALYZE once_records").await;
    let call = async |key: usize| operation.execute(&key, &(), async || Ok::<_, Error>(())).await;
    // A few at a time, until the server has settled on its plans.
    for key in (0..60).step_by(3) {
        join_all((key..key + 3).map(call)).await;
    }
    for start in (60..ROWS).step_by(100) {
        assert!(join_all((start..start + 100).map(call)).await.iter().all(Result::is_ok));
    }
    let scanned = table_statistic(&sql, "seq_tup_read", ROWS).await;
    assert!(scanned < 40 * ROWS as i64, "{scanned}");
}

async fn a_journal_that_shrinks_and_grows_again_prepares_no_more_statements(kind: Kind) {
    let (server, mut texts) = (Server::start(kind).await, std::collections::HashSet::new());
    let (store, sql) = (Opened::new(&server.url(), 2).await, Sql::connect(&server.url()).await);
    let operation = store.builder().build().unwrap().operation("op");
    let grow = "INSERT INTO once_records_journal SELECT '', '', n, '' FROM generate_series(1, 5000) n";
    for (key, change) in [grow, "TRUNCATE once_records_journal"].repeat(10).into_iter().enumerate() {
        sql.run(change).await;
        operation.execute(&key, &(), || once::step("a", async |_| Ok::<_, Error>(()))).await.unwrap();
        let last = "SELECT query FROM pg_stat_activity WHERE query LIKE 'WITH _call%_gone%'";
        texts.extend(sqlx::query_scalar::<_, String>(last).fetch_all(&sql.0).await.unwrap());
    }
    assert_eq!(texts.len(), 2, "{texts:?}");
}

async fn calls_at_one_moment_share_statements(kind: Kind) {
    let server = Server::start(kind).await;
    let operation = Opened::new(&server.url(), 2).await.builder().build().unwrap().operation("op");
    let sql = Sql::connect(&server.url()).await;
    // A batch that the server refuses is made again as single calls, so the trigger looks for one that it took.
    sql.run(
        "CREATE TABLE batches (claims BIGINT);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO batches SELECT COUNT(*) FROM claimed; RETURN NULL; END';
         CREATE TRIGGER note AFTER INSERT ON once_records REFERENCING NEW TABLE AS claimed EXECUTE FUNCTION note()",
    )
    .await;
    let work = Work::default();
    let call =
        async |key: usize| operation.execute(&key, &(), async || Ok::<_, Error>(work.run().await)).await.unwrap();
    let results = join_all((0..1000).map(call)).await;
    let transactions = "SELECT COUNT(DISTINCT xmin::text) FROM once_records HAVING COUNT(record) = 1000";
    assert!(sql.number(transactions).await < 100);
    assert!(sql.number("SELECT MAX(claims) FROM batches").await > 1, "no claims shared a batch");
    assert_eq!((join_all((0..1000).map(call)).await, work.runs()), (results, 1000));
}

async fn leases_use_the_applications_pool_when_the_server_allows_no_more_connections(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    Sql::connect(&server.url())
        .await
        .run("CREATE ROLE app LOGIN CONNECTION LIMIT 1; GRANT ALL ON SCHEMA public TO app")
        .await;
    let operation =
        Opened::new(&server.url().replace("once@", "app@"), 1).await.builder().build().unwrap().operation("op");
    for _ in 0..2 {
        assert_eq!(operation.execute("k", &(), async || Ok::<_, Error>(work.run().await)).await.unwrap(), 1);
    }
}
