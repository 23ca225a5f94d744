//! Nobody waits on another key's lock.

use futures_util::future::{join_all, try_join_all};
use once::Error;
use once_tests::{Events, Kind, Opened, Server, Sql, Work, on_stores};
use sqlx::{AssertSqlSafe, Executor};

use crate::millis;
use crate::steps::{Effects, Key, refusal};

on_stores! {
    retries_of_a_locked_key_hold_up_no_other: postgres, mysql;
    running_keys_whose_rows_are_locked_hold_up_no_other: postgres, mysql;
}

/// Writes the keys' rows, in a transaction that stays open.
async fn lock(server: &Server, kind: Kind, keys: &[Key]) -> sqlx::Transaction<'static, sqlx::Any> {
    // At its default level InnoDB may also lock the gap after a row, which would block any insert there.
    let begin = if kind == Kind::MySql { "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; BEGIN" } else { "BEGIN" };
    let mut session = Sql::connect(&server.url()).await.0.begin_with(begin).await.unwrap();
    for Key { id, .. } in keys {
        let id = if kind == Kind::MySql { format!("X'{id}'") } else { format!("'\\x{id}'") };
        let update = format!("UPDATE once_records SET expires_at = expires_at + 1 WHERE id = {id}");
        session.execute(AssertSqlSafe(update)).await.unwrap();
    }
    session
}

/// A statement that waited for the lock would be one of the server's waiting sessions.
async fn assert_others_run_and_nobody_waits(server: &Server, kind: Kind, like: &Key) {
    let (sql, effects) = (Sql::connect(&server.url()).await, Effects::default());
    let waiting = match kind {
        Kind::MySql => {
            "SELECT CAST(variable_value AS SIGNED) FROM information_schema.global_status WHERE variable_name = 'innodb_row_lock_current_waits'"
        }
        _ => "SELECT COUNT(*) FROM pg_locks WHERE NOT granted AND locktype IN ('transactionid', 'tuple')",
    };
    for _ in 0..20 {
        let keys = [(); 8].map(|()| Key::new(Ok(like.once.clone())));
        // After a wait, a step first renews its lease, in one batch with any other renewals.
        let work = async || (tokio::time::sleep(millis(50)).await, effects.step("a").await).1;
        try_join_all(keys.iter().map(|key| key.run(work()))).await.unwrap();
        assert_eq!(sql.number(waiting).await, 0);
    }
    assert_eq!(effects.all().len(), 160);
}

async fn retries_of_a_locked_key_hold_up_no_other(kind: Kind) {
    let (server, effects) = (Server::start(kind).await, Effects::default());
    let key = Key::new(Opened::new(&server.url(), 2).await.builder().build());
    key.fail_after(effects.step("a")).await;
    let session = lock(&server, kind, std::slice::from_ref(&key)).await;
    let retry = async |_| loop {
        let error = refusal(key.run(effects.step("a")).await);
        assert!(matches!(error, Error::InProgress), "{error:?}");
    };
    tokio::select! {
        _ = join_all((0..8).map(retry)) => {}
        () = assert_others_run_and_nobody_waits(&server, kind, &key) => {}
    }
    key.once.drain().await;
    session.rollback().await.unwrap();
    assert_eq!((key.run(effects.step("a")).await.unwrap(), effects.all().len()), (1, 1));
}

async fn running_keys_whose_rows_are_locked_hold_up_no_other(kind: Kind) {
    let (server, work, events) = (Server::start(kind).await, Work::held(), Events::default());
    let once = Opened::new(&server.url(), 2).await.builder().lease(millis(3000)).observer(events.clone()).build();
    let keys = [(); 20].map(|()| Key::new(once.clone()));
    let call = async |key: &Key| key.run(async { Ok(work.run().await) }).await.unwrap();
    let meanwhile = async {
        work.started(keys.len()).await;
        let session = lock(&server, kind, &keys).await;
        // Their completions, and then their renewals, meet the locks.
        work.open();
        assert_others_run_and_nobody_waits(&server, kind, &keys[0]).await;
        session.rollback().await.unwrap();
    };
    let (first, ()) = tokio::join!(join_all(keys.iter().map(call)), meanwhile);
    keys[0].once.drain().await;
    assert_eq!(
        (join_all(keys.iter().map(call)).await, work.runs(), events.count("lease_lost")),
        (first, keys.len(), 0)
    );
}
