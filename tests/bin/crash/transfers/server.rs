//! The server under test. Nothing in its schema stops a duplicate.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Json, Router, routing};
use once::store::PostgresStore;
use once::{Once, idempotent};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};

pub const ACCOUNTS: i64 = 50;
pub const OPENING_BALANCE: i64 = 1000;

#[derive(Serialize, Deserialize)]
pub struct Transfer {
    pub number: i64,
    pub source: i64,
    pub target: i64,
    pub amount: i64,
}

impl Transfer {
    pub fn draw(number: u64, random: &mut fastrand::Rng) -> Self {
        let source = random.i64(0..ACCOUNTS);
        Self {
            number: number as i64,
            source,
            target: (source + random.i64(1..ACCOUNTS)) % ACCOUNTS,
            amount: random.i64(1..200),
        }
    }
}

pub fn schema() -> String {
    format!(
        "CREATE TABLE accounts (id BIGINT PRIMARY KEY, balance BIGINT NOT NULL);
         INSERT INTO accounts SELECT id, {OPENING_BALANCE} FROM generate_series(0, {ACCOUNTS} - 1) id;
         CREATE TABLE transfers (id BIGSERIAL PRIMARY KEY, number BIGINT, source BIGINT, target BIGINT, amount BIGINT)"
    )
}

type Receipt = Result<Json<[i64; 5]>, StatusCode>;

fn failed(_: sqlx::Error) -> StatusCode {
    StatusCode::INTERNAL_SERVER_ERROR
}

/// Answers with the new row. An overdraft is found only after the writes, which must then be undone.
async fn book(tx: &mut PgConnection, Transfer { number, source, target, amount }: Transfer) -> Receipt {
    let insert = sqlx::query_scalar("INSERT INTO transfers VALUES (DEFAULT, $1, $2, $3, $4) RETURNING id");
    let id = insert.bind(number).bind(source).bind(target).bind(amount).fetch_one(&mut *tx).await.map_err(failed)?;
    let mut changes = [(source, -amount), (target, amount)];
    changes.sort_unstable();
    for (account, change) in changes {
        let update =
            sqlx::query_scalar::<_, i64>("UPDATE accounts SET balance = balance + $2 WHERE id = $1 RETURNING balance");
        if update.bind(account).bind(change).fetch_one(&mut *tx).await.map_err(failed)? < 0 {
            return Err(StatusCode::PAYMENT_REQUIRED);
        }
    }
    Ok(Json([id, number, source, target, amount]))
}

// The lease is never waited for: if it were, no run would end.
#[idempotent(transaction = tx, lease = "1h")]
async fn in_transaction(tx: &mut PgConnection, Json(transfer): Json<Transfer>) -> Receipt {
    book(tx, transfer).await
}

#[idempotent(lease = "200ms")]
async fn under_lease(State(pool): State<PgPool>, Json(transfer): Json<Transfer>) -> Receipt {
    let mut tx = pool.begin().await.map_err(failed)?;
    let receipt = book(&mut tx, transfer).await?;
    tx.commit().await.map_err(failed).map(|()| receipt)
}

pub async fn serve(url: &str, without_transaction: bool) -> anyhow::Result<()> {
    let pool = PgPool::connect(url).await?;
    let store = PostgresStore::new(pool.clone());
    store.migrate().await?;
    Once::builder().store(store).store_timeout(Duration::from_secs(1)).build()?.install()?;
    let handler = if without_transaction { routing::post(under_lease) } else { routing::post(in_transaction) };
    crate::listen(Router::new().route("/", handler).with_state(pool), std::future::pending()).await
}
