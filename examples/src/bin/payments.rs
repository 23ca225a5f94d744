//! cargo run -p once-examples --bin payments
//!
//! A retried POST charges once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::http::StatusCode;
use axum::{Json, Router, routing::post};
use once::{Once, idempotent, store::MemoryStore};
use serde::{Deserialize, Serialize};

static CHARGES: AtomicU64 = AtomicU64::new(0);

#[derive(Deserialize)]
struct Charge {
    amount: u64,
}

#[derive(Serialize)]
struct Receipt {
    id: u64,
    amount: u64,
}

#[idempotent(ttl = "1h")]
async fn charge(Json(charge): Json<Charge>) -> (StatusCode, Json<Receipt>) {
    let id = CHARGES.fetch_add(1, Ordering::Relaxed) + 1;
    println!("charging {} as payment {id}", charge.amount);
    // The bank takes a moment, which leaves time to see a 409.
    tokio::time::sleep(Duration::from_secs(1)).await;
    (StatusCode::CREATED, Json(Receipt { id, amount: charge.amount }))
}

const HINT: &str = r#"
pay() { curl -si URL/charges -H "Idempotency-Key: $1" --json "{\"amount\": $2}"; echo; }
pay one 100                      # 201
pay one 100                      # the same 201, replayed
pay one 999                      # 422: the key belongs to another request
pay two 100 & pay two 100; wait  # a 409 and a 201
"#;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // Optional: without it, a memory store of 1 GiB is used.
    let once = Once::builder().store(MemoryStore::builder().max_bytes(512 << 20).build()).build()?;
    once.install()?;

    once_examples::serve(Router::new().route("/charges", post(charge)), &once, HINT).await
}
