//! Nobody waits on another key's lock.

use futures_util::future::{join_all, try_join_all};
use once::store::{Bytes, Change, MySqlStore, Owner, Row, Store, Write, Written};
use once::{Error, Fingerprint, RecordId};
use once_tests::{Events, Kind, Opened, Server, Sql, Work, on_stores};
use sqlx::{AssertSqlSafe, Executor};

use crate::steps::{Effects, Key, refusal};
use crate::{HOUR, millis};

on_stores! {
    retries_of_a_locked_key_hold_up_no_other: postgres, mysql;
    running_keys_whose_rows_are_locked_hold_up_no_other: postgres, mysql;
    renewals_share_their_statements_and_skip_a_locked_row: mysql;
}

/// Writes the keys' rows, in a transaction that stays open.
async fn lock(server: &Server, kind: Kind, ids: &[RecordId]) -> sqlx::Transaction<'static, sqlx::Any> {
    // At its default level InnoDB may also lock the gap after a row, which would block any insert there.
    let begin = if kind == Kind::MySql { "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; BEGIN" } else { "BEGIN" };
    let mut session = Sql::connect(&server.url()).await.0.begin_with(begin).await.unwrap();
    for id in ids {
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
        Kind::MySql => "SELECT count FROM information_schema.innodb_metrics WHERE name = 'lock_row_lock_current_waits'",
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
    let session = lock(&server, kind, &[key.id]).await;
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
        let session = lock(&server, kind, &keys.each_ref().map(|key| key.id)).await;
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

async fn renewals_share_their_statements_and_skip_a_locked_row(kind: Kind) {
    let server = Server::start(kind).await;
    let pool = sqlx::MySqlPool::connect(&server.url()).await.unwrap();
    let (store, owner) = (MySqlStore::new(pool.clone()), Owner::random());
    store.migrate().await.unwrap();
    let (id, fingerprint) = (|key| RecordId::from_bytes([key; 32]), Fingerprint::from_bytes([0; 32]));
    let row = Row { fingerprint, owner, status: Bytes::new(), due_in: HOUR, expires_in: HOUR };
    let insert = |key| Write::new(id(key), Change::Insert { row: row.clone(), input: Bytes::new() });
    store.write(&(0..200).map(insert).collect::<Vec<_>>()).await.unwrap();

    let session = lock(&server, kind, &[id(0)]).await;
    let renew = |key: u8| {
        let (owner, due_in) = (if key == 1 { Owner::random() } else { owner }, HOUR * u32::from(key));
        Write::new(id(key), Change::Renew { owner, due_in, expires_in: due_in * 2 })
    };
    let statements = async || {
        let status = sqlx::query_as::<_, (String, String)>("SHOW GLOBAL STATUS LIKE 'Questions'");
        status.fetch_one(&pool).await.unwrap().1.parse::<u32>().unwrap()
    };
    let before = statements().await;
    let written = store.write(&(0..200).map(renew).collect::<Vec<_>>()).await.unwrap();
    assert!(statements().await - before < 30);
    assert!(matches!(written[..2], [Written::Busy, Written::Refused(Some(_))]), "{:?}", &written[..2]);
    session.rollback().await.unwrap();
    for key in 0..200 {
        let found = store.read(&id(key)).await.unwrap().unwrap().found;
        let hours = [found.row.due_in, found.expires_in()].map(|time| time.as_secs().div_ceil(3600));
        assert_eq!(hours, if key < 2 { [1, 1] } else { [key.into(), u64::from(key) * 2] });
        assert_eq!(matches!(written[usize::from(key)], Written::Applied), key >= 2);
    }
}
