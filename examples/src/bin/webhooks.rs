//! cargo run -p once-examples --bin webhooks
//!
//! Senders name a delivery in a header of their own, or in the body.
//! A real receiver also checks the signature, in an extractor; that runs before any replay.

use axum::{Json, Router, routing::post};
use once::{Once, idempotent};
use serde::Deserialize;

#[idempotent(header = "X-GitHub-Delivery", require_key, ttl = "3d")]
async fn push(_payload: String) -> String {
    format!("started build {}", uuid::Uuid::new_v4())
}

#[derive(Deserialize)]
struct Event {
    id: String,
    invoice: String,
}

async fn billing(Json(event): Json<Event>) -> Result<String, once::Error> {
    mark_paid(&event.id, &event.invoice).await
}

/// Only the arguments are compared, so a redelivery may differ in its other fields.
#[idempotent(key = event_id, name = "mark_paid", ttl = "3d")]
async fn mark_paid(event_id: &str, invoice: &str) -> Result<String, once::Error> {
    Ok(format!("sent receipt {} for {invoice}", uuid::Uuid::new_v4()))
}

const HINT: &str = r#"
Send each twice:
curl URL/push -H 'X-GitHub-Delivery: 72d3162e' -d '{}'
curl URL/billing --json '{"id": "evt_1", "invoice": "in_7"}'
"#;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let app = Router::new().route("/push", post(push)).route("/billing", post(billing));
    once_examples::serve(app, &Once::current()?, HINT).await
}
