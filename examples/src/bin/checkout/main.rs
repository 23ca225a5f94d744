//! cargo run -p once-examples --bin checkout [-- postgres://...]
//!
//! A checkout in steps: an order, a charge, a refund if the item is sold out, and a mail. A retry
//! resumes after the last step that has a result. Without a URL it uses the SQLite file `checkout.db`.

mod bank;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use once::store::SqlStore;
use once::{Once, idempotent, step, step_at_most_once, step_in_transaction};
use serde::Deserialize;
use serde_json::{Value, json};

use self::bank::{Bank, Payment};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS orders (id BIGINT PRIMARY KEY, item TEXT NOT NULL, amount BIGINT NOT NULL);
    CREATE TABLE IF NOT EXISTS stock (item TEXT PRIMARY KEY, count BIGINT NOT NULL);
    INSERT INTO stock VALUES ('tea', 1000), ('teapot', 0) ON CONFLICT DO NOTHING";

const HINT: &str = r#"
Fail after the charge, then retry. The retry resumes, and the bank shows one charge:
curl URL/checkout -H 'Idempotency-Key: one' --json '{"item": "tea", "amount": 100}' -H 'X-Fail: 1'
curl URL/checkout -H 'Idempotency-Key: one' --json '{"item": "tea", "amount": 100}'
A card that is declined, and an item that is sold out and so refunded:
curl URL/checkout -H 'Idempotency-Key: two' --json '{"item": "tea", "amount": 5000}'
curl URL/checkout -H 'Idempotency-Key: three' --json '{"item": "teapot", "amount": 300}'
curl URL/bank
"#;

#[derive(Deserialize)]
struct Cart {
    item: String,
    amount: u32,
}

/// A step returns the handler's own error type, which must also be able to hold a `once::Error`.
#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error("the card was declined")]
    Declined,
    #[error("sold out; the charge was refunded")]
    SoldOut,
    #[error("the database failed; retry with the same key")]
    Database(#[from] sqlx::Error),
    #[error("a service failed; retry with the same key")]
    Service(#[from] std::io::Error),
    #[error(transparent)]
    Once(#[from] once::Error),
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        // A 4xx completes the key. After a 5xx, a retry resumes.
        let status = match self {
            Self::Once(error) => return error.into_response(),
            Self::Declined => StatusCode::PAYMENT_REQUIRED,
            Self::SoldOut => StatusCode::GONE,
            Self::Database(_) | Self::Service(_) => StatusCode::BAD_GATEWAY,
        };
        (status, self.to_string()).into_response()
    }
}

async fn send_receipt(order: i64) -> Result<(), AppError> {
    println!("mail: the receipt for order {order}");
    Ok(())
}

/// An application has one database and needs no macro. This one serves two.
macro_rules! shop {
    ($database:ty, $connection:ty, $url:expr) => {{
        #[idempotent(require_key)]
        async fn checkout(
            State(bank): State<Bank>,
            headers: HeaderMap,
            Json(cart): Json<Cart>,
        ) -> Result<Json<Value>, AppError> {
            let order = step_in_transaction("order", async |tx: &mut $connection| {
                // Drawn inside the step, so that every attempt has the same id.
                let id = i64::from(uuid::Uuid::new_v4().as_fields().0);
                let insert = sqlx::query("INSERT INTO orders VALUES ($1, $2, $3)").bind(id).bind(&cart.item);
                insert.bind(i64::from(cart.amount)).execute(tx).await?;
                Ok::<_, AppError>(id)
            })
            .await?;

            let pay = async |step: once::Step| bank.charge(step.key(), order, cart.amount).await.map_err(AppError::from);
            let Payment::Charged(charge) = step("charge", pay).await? else { return Err(AppError::Declined) };
            if headers.contains_key("x-fail") {
                return Err(std::io::Error::other("asked to fail").into());
            }

            let is_reserved = step_in_transaction("reserve", async |tx: &mut $connection| {
                let take = sqlx::query("UPDATE stock SET count = count - 1 WHERE item = $1 AND count > 0");
                Ok::<_, AppError>(take.bind(&cart.item).execute(tx).await?.rows_affected() == 1)
            })
            .await?;
            if !is_reserved {
                // Earlier steps stand, so undoing one is another step.
                step("refund", async |step| bank.refund(step.key(), &charge).await.map_err(AppError::from)).await?;
                return Err(AppError::SoldOut);
            }

            if let Err(error) = step_at_most_once("mail", async |_| send_receipt(order).await).await {
                eprintln!("the receipt for order {order} may not have been sent: {error}");
            }
            Ok(Json(json!({ "order": order, "charge": charge })))
        }

        let pool = sqlx::Pool::<$database>::connect($url).await?;
        sqlx::raw_sql(SCHEMA).execute(&pool).await?;
        let store = SqlStore::new(pool);
        store.migrate().await?;
        (post(checkout), Once::builder().store(store).build()?)
    }};
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (checkout, once) = match std::env::args().nth(1) {
        Some(url) => shop!(sqlx::Postgres, sqlx::PgConnection, &url),
        None => shop!(sqlx::Sqlite, sqlx::SqliteConnection, "sqlite://checkout.db?mode=rwc"),
    };
    once.install()?;
    let statement = get(async |State(bank): State<Bank>| Json(bank.statement()));
    let app = Router::new().route("/checkout", checkout).route("/bank", statement).with_state(Bank::default());
    once_examples::serve(app, &once, HINT).await
}
