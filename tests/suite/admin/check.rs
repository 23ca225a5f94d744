//! `check` names what could lose a record, and stops naming it once it is fixed.

use once::Once;
use once::store::{MemoryStore, RedisStore, SqliteStore};
use once_tests::{Kind, Opened, Server, Sql, eventually, on_stores, with_sql};

async fn codes(once: once::OnceBuilder) -> Vec<&'static str> {
    once.build().unwrap().check().await.unwrap().iter().map(|finding| finding.code).collect()
}

on_stores! {
    missing_tables_are_named: postgres, mysql, sqlite;
    redis_eviction_and_persistence: redis, cluster;
}

async fn missing_tables_are_named(kind: Kind) {
    let server = Server::start(kind).await;
    let store = Opened::unmigrated(&server.url(), 1).await;
    let tables =
        async || codes(store.builder()).await.into_iter().filter(|code| code.ends_with("table")).collect::<Vec<_>>();
    assert_eq!(tables().await, ["table"]);
    with_sql!(Opened::unmigrated(&server.url(), 1).await, |store, _| store.migrate().await.unwrap());
    Sql::connect(&server.url()).await.run("DROP TABLE once_records_journal").await;
    assert_eq!(tables().await, ["table"]);
    with_sql!(store, |store, _| store.migrate().await.unwrap());
    assert!(tables().await.is_empty());
}

async fn redis_eviction_and_persistence(kind: Kind) {
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 1).await;
    for (settings, expected) in [
        ("appendonly no maxmemory-policy allkeys-lru", &["eviction", "persistence"][..]),
        ("appendonly yes appendfsync everysec maxmemory-policy noeviction", &["persistence"]),
        ("appendfsync always", &[]),
    ] {
        server.tell_redis(&format!("CONFIG SET {settings}")).await;
        assert_eq!(codes(store.builder()).await, expected, "{settings}");
    }
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn a_redis_replica_is_named() {
    let (primary, replica) = (Server::start(Kind::Redis).await, Server::start(Kind::Redis).await);
    replica.tell_redis(&format!("REPLICAOF 127.0.0.1 {}", primary.address().port())).await;
    for (server, is_replica) in [(primary, false), (replica, true)] {
        let store = RedisStore::connect(&server.url()).await.unwrap();
        assert_eq!(codes(Once::builder().store(store)).await.contains(&"replica"), is_replica);
    }
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn postgres_settings() {
    let server = Server::start(Kind::Postgres).await;
    let (sql, calm) = (Sql::connect(&server.url()).await, Opened::new(&server.url(), 1).await);
    assert_eq!(codes(calm.builder()).await, [""; 0]);
    for statement in
        ["ALTER TABLE once_records SET UNLOGGED", "ALTER SYSTEM SET fsync = off", "SELECT pg_reload_conf()::text"]
    {
        sql.run(statement).await;
    }
    let risky = Opened::new(&(server.url() + "?options[synchronous_commit]=off"), 1).await;
    let all = async || (codes(risky.builder()).await == ["synchronous_commit", "fsync", "unlogged"]).then_some(());
    eventually("all three are found", all).await;
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn mysql_settings() {
    let server = Server::start(Kind::MySql).await;
    let (sql, store) = (Sql::connect(&server.url()).await, Opened::new(&server.url(), 1).await);
    sql.run("SET GLOBAL innodb_flush_log_at_trx_commit = 1").await;
    assert_eq!(codes(store.builder()).await, [""; 0]);
    sql.run(
        "ALTER TABLE once_records ENGINE = MyISAM; SET GLOBAL innodb_flush_log_at_trx_commit = 2, GLOBAL read_only = 1",
    )
    .await;
    assert_eq!(codes(store.builder()).await, ["flush", "replica", "engine"]);
}

#[tokio::test]
async fn sqlite_settings_and_the_memory_store() {
    let directory = tempfile::tempdir().unwrap();
    for (mode, synchronous, expected) in [
        ("WAL", "FULL", &[][..]),
        ("WAL", "NORMAL", &["synchronous"]),
        ("DELETE", "FULL", &["journal_mode"]),
        ("DELETE", "EXTRA", &[]),
    ] {
        let options =
            sqlx::sqlite::SqliteConnectOptions::new().filename(directory.path().join(mode)).create_if_missing(true);
        let options = options.pragma("journal_mode", mode).pragma("synchronous", synchronous);
        let store = SqliteStore::new(sqlx::Pool::connect_with(options).await.unwrap());
        store.migrate().await.unwrap();
        assert_eq!(codes(Once::builder().store(store)).await, expected, "{mode} {synchronous}");
    }
    let evicting = MemoryStore::builder().evict_when_full(true).build();
    assert_eq!(codes(Once::builder().store(evicting)).await, ["persistence", "eviction"]);
}
