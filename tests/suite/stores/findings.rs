//! What `check` says of a SQL store's index and binary log.

use once::store::Store;
use once_tests::{Kind, Opened, Server, Sql, on_stores, with_sql};

on_stores! {
    a_missing_due_index_is_reported_until_it_is_migrated: postgres, pgbouncer, mysql, sqlite;
    an_unusable_due_index_is_reported_until_it_is_migrated: postgres, mysql;
    a_binary_log_of_statements_is_reported: mysql;
}

async fn codes(store: &Opened) -> Vec<&'static str> {
    with_sql!(store, |store, _| store.check().await.unwrap()).iter().map(|finding| finding.code).collect()
}

async fn is_reported_until_it_is_migrated(kind: Kind, damage: &str) {
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 1).await;
    Sql::connect(&server.url()).await.run(damage).await;
    assert_eq!(codes(&store).await, ["due_index"]);
    with_sql!(store, |store, _| store.migrate().await.unwrap());
    assert_eq!(codes(&store).await, [""; 0]);
}

async fn a_missing_due_index_is_reported_until_it_is_migrated(kind: Kind) {
    let table = if kind == Kind::MySql { "ON once_records" } else { "" };
    is_reported_until_it_is_migrated(kind, &format!("DROP INDEX once_records_due {table}")).await;
}

async fn an_unusable_due_index_is_reported_until_it_is_migrated(kind: Kind) {
    let damage = match kind {
        Kind::MySql => "ALTER TABLE once_records ALTER INDEX once_records_due /*!80000 INVISIBLE */ /*M! IGNORED */",
        _ => "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'once_records_due'::regclass",
    };
    is_reported_until_it_is_migrated(kind, damage).await;
}

async fn a_binary_log_of_statements_is_reported(_: Kind) {
    let server = Server::start_mysql("--log-bin=binlog --server-id=1 --sync-binlog=1").await;
    let sql = Sql::connect(&server.url()).await;
    for (format, expected) in [("STATEMENT", &["binlog_format"][..]), ("MIXED", &[]), ("ROW", &[])] {
        sql.run(&format!("SET GLOBAL binlog_format = {format}")).await;
        assert_eq!(codes(&Opened::new(&server.url(), 1).await).await, expected, "{format}");
    }
    let server = Server::start_mysql("--skip-log-bin --binlog-format=STATEMENT").await;
    assert_eq!(codes(&Opened::new(&server.url(), 1).await).await, [""; 0]);
}
