//! `transaction` beside what people write by hand: begin, insert the key, work, store the result in the key's row, commit.
//!
//! Every statement of every arm is prepared, and each library's pool has its default settings.

use deadpool_postgres::{Config, Pool, PoolConfig, Runtime, tokio_postgres::NoTls};
use once::store::{TokioPostgresStore, TokioPostgresTransaction};
use once::{BoxError, Once};
use sqlx::PgPool;

use crate::executor::{POOL, ROUNDS, WORK, arm, empty, insert, operation_on, own_transaction, rounds, run, start};
use crate::{median, spread, table};

const SCHEMA: &str = "
    CREATE TABLE request_keys (key TEXT PRIMARY KEY, request BYTEA NOT NULL, result BYTEA, created_at TIMESTAMPTZ NOT NULL DEFAULT now());
    CREATE INDEX ON request_keys (created_at)";
const CLAIM: &str = "INSERT INTO request_keys (key, request) VALUES ($1, $2) ON CONFLICT DO NOTHING";
const COMPLETE: &str = "UPDATE request_keys SET result = $2 WHERE key = $1";
const REQUEST_HASH: &[u8] = &[7; 32];
const RESULT: &[u8] = b"null";

async fn by_hand_on_sqlx(pool: PgPool, key: String) -> Result<(), BoxError> {
    let mut tx = pool.begin().await?;
    assert_eq!(sqlx::query(CLAIM).bind(&key).bind(REQUEST_HASH).execute(&mut *tx).await?.rows_affected(), 1);
    insert(&mut tx).await?;
    sqlx::query(COMPLETE).bind(&key).bind(RESULT).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}

async fn by_hand_on_tokio_postgres(pool: Pool, key: String) -> Result<(), BoxError> {
    let mut client = pool.get().await?;
    let tx = client.transaction().await?;
    assert_eq!(tx.execute(&tx.prepare_cached(CLAIM).await?, &[&key, &REQUEST_HASH]).await?, 1);
    tx.execute(&tx.prepare_cached(WORK).await?, &[&100_i64]).await?;
    tx.execute(&tx.prepare_cached(COMPLETE).await?, &[&key, &RESULT]).await?;
    tx.commit().await?;
    empty().await
}

async fn insert_on_tokio_postgres(tx: &mut TokioPostgresTransaction) -> Result<(), BoxError> {
    tx.execute(&tx.prepare_cached(WORK).await?, &[&100_i64]).await?;
    empty().await
}

pub async fn beside_hand_written(callers: Vec<usize>) {
    let (server, pool) = start().await;
    run(&pool, SCHEMA).await;
    let config = Config { url: Some(server.url()), pool: Some(PoolConfig::new(POOL as usize)), ..Config::new() };
    let clients = config.create_pool(Some(Runtime::Tokio1), NoTls).unwrap();
    let on_sqlx = operation_on(&pool, "once_records").await;
    let on_clients =
        Once::builder().store(TokioPostgresStore::new(clients.clone())).build().unwrap().operation("charge");
    let arms = [
        arm(pool.clone(), |pool, _| own_transaction(pool)),
        arm(pool, by_hand_on_sqlx),
        arm(
            on_sqlx.clone(),
            |operation, key| async move { operation.execute_in_transaction(&key, &100, insert).await },
        ),
        arm(clients, by_hand_on_tokio_postgres),
        arm(on_clients, |operation, key| async move {
            operation.execute_in_transaction(&key, &100, insert_on_tokio_postgres).await
        }),
        // As for a handler, whose 4xx is stored.
        arm(on_sqlx.store_err(|_: &once::Error| true), |operation, key| async move {
            let work = async |tx: &mut sqlx::PgConnection| insert(tx).await.map_err(|_| once::Error::InProgress);
            Ok(operation.execute_in_transaction(&key, &100, work).await?)
        }),
    ];
    let columns = [
        "Callers",
        "By hand on sqlx, a second",
        "`once`, × that",
        "× bare",
        "With `store_err`, × by hand",
        "By hand on tokio-postgres",
        "`once`, × that",
    ];
    table(&format!("`transaction` on PostgreSQL: medians of {ROUNDS} rounds"), &columns);
    for callers in if callers.is_empty() { vec![1, 16, 64] } else { callers } {
        let rounds = rounds(&arms, callers).await;
        let [sqlx, clients] = [1, 3].map(|at| median(rounds.map(|rates| rates[at])));
        let [on_sqlx, of_bare, storing, on_clients] =
            [(2, 1), (2, 0), (5, 1), (4, 3)].map(|(at, base)| spread(rounds.map(|rates| rates[at] / rates[base])));
        println!("| {callers} | {sqlx:.0} | {on_sqlx} | {of_bare} | {storing} | {clients:.0} | {on_clients} |");
    }
}
