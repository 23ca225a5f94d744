//! cargo run -p once-examples --bin ledger [-- postgres://...]
//!
//! A transfer and its record commit together, so it is booked exactly once, whenever the process
//! dies. Without a URL it uses the SQLite file `ledger.db`.

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use once::store::SqlStore;
use once::{Once, idempotent};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::Pool;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS accounts (name TEXT PRIMARY KEY, balance BIGINT NOT NULL);
    INSERT INTO accounts VALUES ('checking', 1000), ('savings', 0) ON CONFLICT DO NOTHING";

const HINT: &str = r#"
Send this twice, and restart the server in between if you like:
curl URL/transfers -H 'Idempotency-Key: one' --json '{"from": "checking", "to": "savings", "amount": 100}'
curl URL/accounts
"#;

#[derive(Deserialize)]
struct Transfer {
    from: String,
    to: String,
    amount: u32,
}

type Reply = Result<Json<Value>, (StatusCode, &'static str)>;

fn failed(error: sqlx::Error) -> (StatusCode, &'static str) {
    eprintln!("{error}");
    (StatusCode::INTERNAL_SERVER_ERROR, "the database failed; retry with the same key")
}

/// An application has one database and needs no macro. This one serves two.
macro_rules! ledger {
    ($database:ty, $connection:ty, $url:expr) => {{
        #[idempotent(ttl = "24h", require_key, transaction = tx)]
        async fn transfer(tx: &mut $connection, Json(transfer): Json<Transfer>) -> Reply {
            let amount = i64::from(transfer.amount);
            // Rows are locked in one order, so that opposite transfers do not deadlock.
            let mut changes = [(&transfer.from, -amount), (&transfer.to, amount)];
            changes.sort();
            for (account, change) in changes {
                let update = "UPDATE accounts SET balance = balance + $1 WHERE name = $2 RETURNING balance";
                let balance = sqlx::query_scalar::<_, i64>(update).bind(change).bind(account).fetch_optional(&mut *tx);
                // A 4xx undoes the writes so far, and is replayed like a success.
                match balance.await.map_err(failed)? {
                    None => return Err((StatusCode::NOT_FOUND, "no such account")),
                    Some(..0) => return Err((StatusCode::PAYMENT_REQUIRED, "insufficient funds")),
                    Some(_) => {}
                }
            }
            Ok(Json(json!({ "receipt": uuid::Uuid::new_v4().to_string(), "amount": amount })))
        }

        async fn accounts(State(pool): State<Pool<$database>>) -> Reply {
            let rows = sqlx::query_as::<_, (String, i64)>("SELECT name, balance FROM accounts").fetch_all(&pool);
            Ok(Json(rows.await.map_err(failed)?.into_iter().collect()))
        }

        let pool = Pool::<$database>::connect($url).await?;
        sqlx::raw_sql(SCHEMA).execute(&pool).await?;
        let store = SqlStore::new(pool.clone());
        store.migrate().await?;
        let app = Router::new().route("/transfers", post(transfer)).route("/accounts", get(accounts));
        (app.with_state(pool), Once::builder().store(store).build()?)
    }};
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (app, once) = match std::env::args().nth(1) {
        Some(url) => ledger!(sqlx::Postgres, sqlx::PgConnection, &url),
        None => ledger!(sqlx::Sqlite, sqlx::SqliteConnection, "sqlite://ledger.db?mode=rwc"),
    };
    once.install()?;
    once_examples::serve(app, &once, HINT).await
}
