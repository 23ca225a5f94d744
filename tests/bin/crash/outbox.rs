//! Orders that each save a job in their own transaction, and then commit or roll back. Each is sent once.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Json, Router, routing};
use once::store::PostgresStore;
use once::{BoxError, Once, idempotent, step_in_transaction};
use once_tests::{Kind, Server, Sql, eventually};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};

use crate::{Arguments, kills};

const PAUSE: Duration = Duration::from_millis(50);
/// Nothing in it stops a duplicate.
const SCHEMA: &str =
    "CREATE TABLE orders (number BIGINT); CREATE TABLE receipts (number BIGINT); CREATE TABLE attempts (number BIGINT)";

#[derive(Serialize, Deserialize)]
struct Order {
    number: i64,
    commits: bool,
}

#[idempotent(name = "receipt", key = number, background, lease = "300ms", skip(pool))]
async fn write_receipt(pool: &PgPool, number: i64) -> Result<(), BoxError> {
    sqlx::query("INSERT INTO attempts VALUES ($1)").bind(number).execute(pool).await?;
    step_in_transaction("receipt", async |tx: &mut PgConnection| {
        sqlx::query("INSERT INTO receipts VALUES ($1)").bind(number).execute(tx).await?;
        Ok(())
    })
    .await
}

async fn place(pool: &PgPool, Order { number, commits }: Order, after_commit: bool) -> Result<(), BoxError> {
    let mut tx = pool.begin().await?;
    sqlx::query("INSERT INTO orders VALUES ($1)").bind(number).execute(&mut *tx).await?;
    if !after_commit {
        write_receipt(number).in_transaction(&mut tx).await?;
    }
    // Each pause makes it likely that a kill comes there.
    tokio::time::sleep(PAUSE).await;
    if !commits {
        return Ok(tx.rollback().await?);
    }
    tx.commit().await?;
    if after_commit {
        tokio::time::sleep(PAUSE).await;
        write_receipt(number).await?;
    }
    Ok(())
}

pub async fn serve(url: &str, after_commit: bool) -> anyhow::Result<()> {
    let pool = PgPool::connect(url).await?;
    let store = PostgresStore::new(pool.clone());
    store.migrate().await?;
    let once = Once::builder().store(store).store_timeout(Duration::from_secs(1)).build()?;
    once.install()?;
    once.recovery().only(["receipt"]).provide(pool.clone()).start()?;
    let handler = async move |State(pool): State<PgPool>, Json(order)| {
        place(&pool, order, after_commit).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    crate::listen(Router::new().route("/", routing::post(handler)).with_state(pool), std::future::pending()).await
}

/// Each field counts faults.
#[derive(Debug, Default, PartialEq)]
struct Findings {
    acknowledged_but_missing: usize,
    orders_without_a_receipt: i64,
    orders_with_several_receipts: i64,
    attempts_without_an_order: i64,
}

/// Returns whether the findings are as expected.
pub async fn run(arguments: &Arguments) -> anyhow::Result<bool> {
    let mut database = Server::start(Kind::Postgres).await;
    Sql::connect(&database.url()).await.run(SCHEMA).await;
    let draw = |number, random: &mut fastrand::Rng| Order { number: number as i64, commits: random.u8(..4) > 0 };
    let run = kills::run(arguments, &mut database, &[], draw).await?;
    let sql = Sql::connect(&database.url()).await;
    let count = async |rows: &str| sql.number(&format!("SELECT COUNT(*) FROM {rows}")).await;
    let jobs_left = "once_records WHERE record IS NULL AND input IS NOT NULL AND owner <> 'a latest failure'";
    eventually("every job has run", async || (count(jobs_left).await == 0).then_some(())).await;

    let orders = sql.numbers("SELECT number FROM orders ORDER BY number").await;
    let acknowledged = run.sent_once.iter().filter(|(_, order, answer)| order.commits && answer.is_some());
    let findings = Findings {
        acknowledged_but_missing: acknowledged
            .filter(|(_, order, _)| orders.binary_search(&order.number).is_err())
            .count(),
        orders_without_a_receipt: count("(SELECT * FROM orders EXCEPT SELECT * FROM receipts) _").await,
        orders_with_several_receipts: count("(SELECT FROM receipts GROUP BY number HAVING COUNT(*) > 1) _").await,
        attempts_without_an_order: count("(SELECT * FROM attempts EXCEPT SELECT * FROM orders) _").await,
    };
    let (sent, attempts) = (run.sent_once.len(), count("attempts").await);
    println!("{sent} orders sent, {} committed, {attempts} attempts at their jobs\n{findings:#?}", orders.len());
    anyhow::ensure!(!orders.is_empty(), "no order was committed");
    Ok(if arguments.after_commit { findings.orders_without_a_receipt > 0 } else { findings == Findings::default() })
}
