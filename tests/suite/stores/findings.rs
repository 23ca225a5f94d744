//! What `check` says of a SQL store's index and binary log.

use once::store::Store;
use once_tests::{Kind, Opened, Server, Sql, on_stores, with_sql};

on_stores! {
    a_binary_log_of_statements_is_reported: mysql;
}

async fn codes(store: &Opened) -> Vec<&'static str> {
    with_sql!(store, |store, _| store.check().await.unwrap()).iter().map(|finding| finding.code).collect()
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
