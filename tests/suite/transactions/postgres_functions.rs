//! The functions that lock and complete a transaction's key on PostgreSQL.

use once::{Error, Once};
use once_tests::{Kind, Opened, Server, Sql, Work, eventually, on_stores, post, with_sql};
use sqlx::{Executor, PgConnection};

use super::bank::{Bank, pay};

on_stores! {
    without_the_functions_a_transaction_names_its_fix_and_a_lease_works: postgres, pgbouncer, other_drivers;
    a_user_who_may_not_create_them_still_migrates_and_uses_leases: postgres;
    work_may_take_a_role_that_cannot_call_them: postgres, other_drivers;
    row_level_security_binds_the_work_and_not_its_record: postgres, pgbouncer, other_drivers;
    a_key_stays_locked_between_a_failed_statement_and_its_stored_no: postgres, pgbouncer, other_drivers;
    work_that_stores_no_error_has_no_savepoint_and_the_same_rules: postgres, pgbouncer;
    a_plan_from_an_empty_table_does_not_scan_a_full_one: postgres;
}

const DROP_FUNCTIONS: &str = "DROP FUNCTION once_records_lock_v1, once_records_complete_v1";

async fn without_the_functions_a_transaction_names_its_fix_and_a_lease_works(kind: Kind) {
    let bank = Bank::open(kind).await;
    // The first time from a cold start, and then after they have been used.
    for (key, runs) in [("a", 0), ("b", 2)] {
        bank.sql.run(DROP_FUNCTIONS).await;
        let refused = bank.send(post("/").key(key)).await;
        assert_eq!((refused.status, bank.work.runs()), (500, runs), "{}", refused.text());
        bank.send(post("/lease").key(format!("lease {key}"))).await.assert_ran(&format!("run {}", runs + 1));
        with_sql!(&bank.store, |store, _| store.migrate().await.unwrap());
        bank.send(post("/").key(key)).await.assert_ran(&format!("run {}", runs + 2));
    }
    if kind == Kind::Postgres {
        bank.sql.run(DROP_FUNCTIONS).await;
        let error = call(&bank.once, "c", "SELECT 1", &bank.work).await.unwrap_err();
        assert!(format!("{error:?}").contains("`migrate()`"), "{error:?}");
    }
}

async fn a_user_who_may_not_create_them_still_migrates_and_uses_leases(kind: Kind) {
    for setup in [DROP_FUNCTIONS, "REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC"] {
        let Bank { server, sql, work, .. } = Bank::open(kind).await;
        sql.run(&format!("CREATE ROLE app; GRANT ALL ON ALL TABLES IN SCHEMA public TO app; {setup}")).await;
        let once = Opened::new(&format!("{}?options[role]=app", server.url()), 1).await.builder().build().unwrap();
        let error = call(&once, "k", "SELECT 1", &work).await.unwrap_err();
        assert!(format!("{error:?}").contains("may create functions"), "{error:?}");
        let lease = once.operation("op").execute("k", &(), async || Ok::<_, Error>(work.run().await)).await;
        assert_eq!(lease.unwrap(), 1);
    }
}

async fn work_may_take_a_role_that_cannot_call_them(kind: Kind) {
    for revoke in ["USAGE ON SCHEMA public", "EXECUTE ON ALL FUNCTIONS IN SCHEMA public"] {
        let bank = Bank::open(kind).await;
        bank.sql.run(&format!("CREATE ROLE tenant; REVOKE {revoke} FROM PUBLIC")).await;
        let call = || pay().header("x-sql", "SET LOCAL ROLE tenant");
        bank.send(call()).await.assert_ran("run 1");
        bank.send(call()).await.assert_replay("run 1");
        assert_eq!(bank.rows().await, (1, 1));
    }
}

async fn row_level_security_binds_the_work_and_not_its_record(kind: Kind) {
    let bank = Bank::open(kind).await;
    bank.sql
        .run(
            "CREATE ROLE tenant; GRANT ALL ON orders, once_records TO tenant; INSERT INTO orders VALUES (7), (8);
             ALTER TABLE orders ENABLE ROW LEVEL SECURITY; ALTER TABLE once_records ENABLE ROW LEVEL SECURITY;
             CREATE POLICY own ON orders TO tenant USING (amount = 7)",
        )
        .await;
    let call = || pay().header("x-sql", "SET LOCAL ROLE tenant").header("x-sql", "DELETE FROM orders");
    bank.send(call()).await.assert_ran("run 1");
    bank.send(call()).await.assert_replay("run 1");
    assert_eq!(bank.amounts().await, [1, 8]);
}

async fn a_key_stays_locked_between_a_failed_statement_and_its_stored_no(kind: Kind) {
    let bank = Bank::open(kind).await;
    let branch = bank.branch(|builder| builder).await;
    let call = || pay().header("x-sql-first", "SELECT 1 / 0").header("x-status", "402");
    bank.work.hold();
    let first = call().spawn(&bank.app);
    bank.work.started(1).await;
    assert_eq!(call().to(&branch).await.status, 409);
    bank.work.open();
    assert_eq!(first.await.unwrap().status, 402);
    call().to(&branch).await.assert_replay("run 1");
    assert_eq!(bank.rows().await, (0, 1));
}

/// Inserts an order, and then sends `sql`, whose error it ignores.
async fn call(once: &Once, key: &str, sql: &'static str, work: &Work) -> Result<usize, Error> {
    let work = async |tx: &mut PgConnection| {
        tx.execute("INSERT INTO orders VALUES (1)").await.unwrap();
        let _ = tx.execute(sql).await;
        Ok(work.run().await)
    };
    once.operation("op").execute_in_transaction(key, &(), work).await
}

async fn work_that_stores_no_error_has_no_savepoint_and_the_same_rules(kind: Kind) {
    let bank = Bank::open(kind).await;
    bank.sql.run("CREATE ROLE tenant").await;
    let call = async |key, sql| call(&bank.once, key, sql, &bank.work).await;
    for sql in ["SELECT 1 / 0", "ROLLBACK", "RELEASE once_work"] {
        let result = call("k", sql).await;
        assert!(matches!(result, Err(Error::Commit(_))), "{sql}: {result:?}");
        assert_eq!(bank.rows().await, (0, 0), "{sql}");
    }
    for _ in 0..2 {
        assert_eq!(call("k", "SET LOCAL ROLE tenant; SET LOCAL search_path = ''").await.unwrap(), 4);
    }
    assert_eq!(bank.rows().await, (1, 1));
    bank.no_transaction_stays_open().await;
}

async fn a_plan_from_an_empty_table_does_not_scan_a_full_one(kind: Kind) {
    let server = Server::start(kind).await;
    let Opened::Postgres(store, pool) = Opened::new(&server.url(), 1).await else { unreachable!() };
    let sql = Sql::connect(&server.url()).await;
    sql.run("CREATE TABLE orders (amount INTEGER); ALTER TABLE once_records SET (autovacuum_enabled = off)").await;
    sql.run("VACUUM ANALYZE once_records").await;
    let once = Once::builder().store(store).auto_sweep(std::time::Duration::ZERO).build().unwrap();
    let work = Work::default();
    for key in 0..100 {
        call(&once, &key.to_string(), "SELECT 1", &work).await.unwrap();
    }
    // A session reports its counts when it ends.
    pool.close().await;
    let count = async |name| {
        sql.number(&format!("SELECT {name} FROM pg_stat_user_tables WHERE relname = 'once_records'")).await
    };
    eventually("the counts are in", async || (count("n_tup_ins").await == 100).then_some(())).await;
    assert_eq!(count("seq_tup_read").await, 0);
}
