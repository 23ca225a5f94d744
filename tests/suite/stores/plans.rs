//! PostgreSQL finds a key by its id, whatever its statistics say.

use once::{Error, Once};
use once_tests::{Kind, Opened, Server, Sql, eventually, on_stores};

on_stores! {
    no_write_scans_the_index_of_unfinished_keys: postgres;
}

async fn no_write_scans_the_index_of_unfinished_keys(kind: Kind) {
    let server = Server::start(kind).await;
    let Opened::Postgres(store, pool) = Opened::new(&server.url(), 1).await else { unreachable!() };
    let (sql, hash) = (Sql::connect(&server.url()).await, "sha256(int4send(n))");
    let row = format!("{hash}, {hash}, substr({hash}, 1, 16), 0, 9000000000000, 'x'");
    sql.run(&format!("INSERT INTO once_records SELECT {row} FROM generate_series(1, 20000) n; ANALYZE")).await;

    let operation = Once::builder().store(store).build().unwrap().operation("work");
    let work = async || {
        once::step("charge", async |_| Ok::<_, Error>(())).await?;
        if once::attempt().number() == 1 { Err(Error::InvalidScope) } else { Ok(()) }
    };
    let call = async |key: u32| {
        operation.execute(&key, &(), work).await.unwrap_err();
        operation.execute(&key, &(), work).await.unwrap();
    };
    call(0).await;
    futures_util::future::join_all((1..32).map(call)).await;

    // A session reports its counts when it ends.
    pool.close().await;
    let others = "SELECT COUNT(*) FROM pg_stat_activity WHERE query ~ 'once_[r]ecords.*(_call|lease_until)|_call.*once_[r]ecords' AND pid <> pg_backend_pid()";
    eventually("the store's sessions have ended", async || (sql.number(others).await == 0).then_some(())).await;
    let scans = async |index: &str| {
        sql.number(&format!("SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = 'once_records_{index}'"))
            .await
    };
    eventually("the counts are in", async || (scans("pkey").await >= 128).then_some(())).await;
    assert_eq!(scans("due").await, 0);
}
