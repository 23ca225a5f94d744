//! A SQL store sweeps itself.

use std::time::Duration;

use once::Error;
use once_tests::{Events, Kind, Opened, Server, Sql, eventually, on_stores};

use crate::millis;

on_stores! {
    a_table_is_swept_after_each_spell_of_use_unless_that_is_off: postgres, mysql, sqlite;
    a_table_is_swept_within_a_minute_by_default: postgres;
}

async fn use_briefly(once: &once::Once) {
    let operation = once.operation("op").ttl(millis(1));
    operation.execute(&uuid::Uuid::new_v4(), &(), async || Ok::<_, Error>(())).await.unwrap();
}

async fn rows(sql: &Sql) -> i64 {
    sql.number("SELECT COUNT(*) FROM once_records").await
}

async fn a_table_is_swept_after_each_spell_of_use_unless_that_is_off(kind: Kind) {
    let (server, unswept) = (Server::start(kind).await, Events::default());
    let (store, sql) = (Opened::new(&server.url(), 2).await, Sql::connect(&server.url()).await);
    let off = store.builder().auto_sweep(Duration::ZERO).observer(unswept.clone()).build().unwrap();
    let on = store.builder().auto_sweep(millis(50)).build().unwrap();
    for _ in 0..2 {
        use_briefly(&off).await;
        let is_swept = async || {
            on.operation("op").execute("stays", &(), async || Ok::<_, Error>(())).await.unwrap();
            (rows(&sql).await == 1).then_some(())
        };
        eventually("only the live row is left", is_swept).await;
    }
    assert_eq!(unswept.count("sweep"), 0);
}

async fn a_table_is_swept_within_a_minute_by_default(kind: Kind) {
    let (server, events) = (Server::start(kind).await, Events::default());
    let once = Opened::new(&server.url(), 2).await.builder().observer(events.clone()).build().unwrap();
    use_briefly(&once).await;
    events.seen("sweep", 1).await;
    assert_eq!(rows(&Sql::connect(&server.url()).await).await, 0);
}
