//! cargo run -p once-examples --bin checkout -- --demo
//!
//! A checkout that finishes even if its client never comes back: an order, a charge, a parcel and a mail. If the
//! warehouse still fails on the last attempt, it gives up and refunds.
//!
//! `--demo` shows it dying after the charge. Without that it is a server, on the SQLite file `checkout.db`.

mod bank;
mod demo;

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use once::store::SqliteStore;
use once::{Once, idempotent, step, step_at_most_once, step_in_transaction};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::{SqliteConnection, SqlitePool};

use self::bank::{Bank, Payment};

const SCHEMA: &str =
    "CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT, amount INTEGER, state TEXT)";

const HINT: &str = r#"
An order, and a card that is declined:
curl URL/checkout -H 'Idempotency-Key: one' --json '{"item": "tea", "amount": 100}'
curl URL/checkout -H 'Idempotency-Key: two' --json '{"item": "tea", "amount": 5000}'
The warehouse cannot send a piano. Ask once, and some seconds later the bank shows the refund:
curl URL/checkout -H 'Idempotency-Key: three' --json '{"item": "piano", "amount": 900}'
curl URL/bank
"#;

#[derive(Serialize, Deserialize)]
struct Cart {
    item: String,
    amount: u32,
}

/// A step returns the handler's own error type, which must also be able to hold a `once::Error`.
#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error("the card was declined")]
    Declined,
    #[error("the order could not be sent; the charge was refunded")]
    Refunded,
    #[error("the warehouse failed; the order will be tried again")]
    Warehouse,
    #[error("a database failed; retry with the same key")]
    Database(#[from] sqlx::Error),
    #[error(transparent)]
    Once(#[from] once::Error),
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        // A 4xx completes the key. After a 5xx, recovery or a retry resumes it.
        let status = match self {
            Self::Once(error) => return error.into_response(),
            Self::Declined => StatusCode::PAYMENT_REQUIRED,
            Self::Refunded => StatusCode::GONE,
            Self::Warehouse | Self::Database(_) => StatusCode::BAD_GATEWAY,
        };
        (status, self.to_string()).into_response()
    }
}

#[idempotent(name = "checkout", require_key, recover, max_attempts = 3)]
async fn checkout(State(bank): State<Bank>, Json(cart): Json<Cart>) -> Result<Json<Value>, AppError> {
    let order = step_in_transaction("order", async |tx: &mut SqliteConnection| {
        let insert = sqlx::query("INSERT INTO orders (item, amount, state) VALUES (?, ?, 'pending')");
        Ok::<_, AppError>(insert.bind(&cart.item).bind(cart.amount).execute(tx).await?.last_insert_rowid())
    })
    .await?;

    let pay = async |step: once::Step| Ok::<_, AppError>(bank.charge(step.key(), order, cart.amount).await?);
    let Payment::Charged(charge) = step("charge", pay).await? else {
        close(order, "declined").await?;
        return Err(AppError::Declined);
    };
    demo::die_if_asked();

    let gives_up = match step("parcel", async |step| send_parcel(step.key(), &cart.item).await).await {
        Ok(()) => false,
        Err(AppError::Warehouse) if once::attempt().is_last() => true,
        // An earlier attempt gave up, and may have refunded.
        Err(AppError::Once(once::Error::StepFailed(_))) => true,
        Err(error) => return Err(error),
    };
    if gives_up {
        // Earlier steps stand, so undoing one is another step.
        step("refund", async |step| Ok::<_, AppError>(bank.refund(step.key(), &charge).await?)).await?;
        close(order, "refunded").await?;
        return Err(AppError::Refunded);
    }

    close(order, "sent").await?;
    match step_at_most_once("mail", async |_| send_receipt(order).await).await {
        Err(AppError::Once(once::Error::OutcomeUnknown)) => eprintln!("order {order} may have no receipt"),
        mailed => mailed?,
    }
    Ok(Json(json!({ "order": order, "charge": charge })))
}

async fn close(order: i64, state: &'static str) -> Result<(), AppError> {
    step_in_transaction(state, async |tx: &mut SqliteConnection| {
        sqlx::query("UPDATE orders SET state = ? WHERE id = ?").bind(state).bind(order).execute(tx).await?;
        Ok(())
    })
    .await
}

/// A real warehouse would be sent the key, so that it acts once.
async fn send_parcel(_key: &str, item: &str) -> Result<(), AppError> {
    if item == "piano" { Err(AppError::Warehouse) } else { Ok(()) }
}

async fn send_receipt(order: i64) -> Result<(), AppError> {
    eprintln!("mail: the receipt for order {order}");
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    if std::env::args().any(|argument| argument == "--demo") {
        return demo::run().await;
    }
    let pool = SqlitePool::connect("sqlite://checkout.db?mode=rwc").await?;
    sqlx::query(SCHEMA).execute(&pool).await?;
    let (bank, store) = (Bank::open(pool.clone()).await?, SqliteStore::new(pool));
    store.migrate().await?;
    // Recovery begins when a dead process's lease ends. This one is short, so that there is little to wait for.
    let once = Once::builder().store(store).lease(Duration::from_secs(3)).build()?;
    once.install()?;
    once.recovery().provide(bank.clone()).start()?;

    let statement = async |State(bank): State<Bank>| Ok::<_, AppError>(Json(bank.statement().await?));
    let app = Router::new().route("/checkout", post(checkout)).route("/bank", get(statement)).with_state(bank);
    once_examples::serve(app, &once, HINT).await
}
