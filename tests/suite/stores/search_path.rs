//! A PostgreSQL store leaves alone what belongs to another table of the same name.

use once::store::Store;
use once_tests::{Kind, Opened, Server, Sql, on_stores, with_sql};

use super::golden::read;
use crate::steps::{Effects, Key};

on_stores! {
    a_migration_drops_no_index_of_another_schema: postgres;
    a_migration_leaves_the_index_of_a_renamed_table_and_says_so: postgres, sqlite;
    a_table_does_not_share_the_journal_of_another_schema: postgres;
    steps_that_were_saved_in_the_journal_of_another_schema_are_kept: postgres;
    a_new_journal_is_put_beside_its_table: postgres;
}

/// A schema whose name needs quotes, ahead of `public`.
async fn tenant_url(server: &Server, sql: &Sql) -> String {
    sql.run(r#"CREATE SCHEMA "T;a""#).await;
    server.url() + "?options[search_path]=%22T%3Ba%22,public"
}

async fn run_as_tenant(sql: &Sql, statements: &str) {
    sql.run(&format!(r#"BEGIN; SET LOCAL search_path = "T;a"; {statements}; COMMIT"#)).await;
}

async fn a_migration_drops_no_index_of_another_schema(kind: Kind) {
    let server = Server::start(kind).await;
    let sql = Sql::connect(&server.url()).await;
    let url = tenant_url(&server, &sql).await;
    Opened::new(&server.url(), 1).await;
    run_as_tenant(&sql, &(read("v1/postgres.sql") + &read("v2/postgres.sql"))).await;
    let valid = "SELECT COUNT(*) FROM pg_index JOIN pg_class ON oid = indexrelid \
        WHERE relname = 'once_records_due' AND indisvalid";
    Opened::new(&url, 1).await;
    assert_eq!(sql.number(valid).await, 2);
    run_as_tenant(&sql, "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'once_records_due'::regclass").await;
    Opened::new(&url, 1).await;
    assert_eq!(sql.number(valid).await, 2);
}

async fn a_migration_leaves_the_index_of_a_renamed_table_and_says_so(kind: Kind) {
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 1).await;
    let sql = Sql::connect(&server.url()).await;
    sql.run("ALTER TABLE once_records RENAME TO archive").await;
    let error = with_sql!(store, |store, _| store.migrate().await.unwrap_err());
    assert!(format!("{error:?}").contains("once_records_due"), "{error:?}");
    sql.run("DROP INDEX once_records_due").await;
    with_sql!(store, |store, _| store.migrate().await.unwrap());
}

async fn a_table_does_not_share_the_journal_of_another_schema(kind: Kind) {
    let server = Server::start(kind).await;
    let sql = Sql::connect(&server.url()).await;
    let url = tenant_url(&server, &sql).await;
    let effects = Effects::default();
    let key = Key::new(Opened::new(&server.url(), 1).await.builder().build());
    key.fail_after(effects.step("charge")).await;
    run_as_tenant(&sql, &read("v1/postgres.sql")).await;
    // A sweep deletes the entries whose keys are not in its own table.
    with_sql!(Opened::new(&url, 1).await, |store, _| store.sweep().await.unwrap());
    key.run(effects.step("charge")).await.unwrap();
    assert_eq!(effects.all().len(), 1);
}

async fn steps_that_were_saved_in_the_journal_of_another_schema_are_kept(kind: Kind) {
    let server = Server::start(kind).await;
    let sql = Sql::connect(&server.url()).await;
    let url = tenant_url(&server, &sql).await;
    let effects = Effects::default();
    let key = Key::new(Opened::new(&server.url(), 1).await.builder().build());
    key.fail_after(effects.step("charge")).await;
    sql.run(r#"ALTER TABLE once_records SET SCHEMA "T;a""#).await;
    Opened::new(&server.url(), 1).await;

    let tenant = key.on(Opened::new(&url, 1).await.builder().build());
    with_sql!(Opened::new(&server.url(), 1).await, |store, _| store.sweep().await.unwrap());
    tenant.run(effects.step("charge")).await.unwrap();
    assert_eq!(effects.all().len(), 1);
}

async fn a_new_journal_is_put_beside_its_table(kind: Kind) {
    let server = Server::start(kind).await;
    let sql = Sql::connect(&server.url()).await;
    sql.run(&read("v1/postgres.sql")).await;
    Opened::new(&tenant_url(&server, &sql).await, 1).await;
    assert_eq!(sql.number("SELECT COUNT(to_regclass('public.once_records_journal'))").await, 1);
}
