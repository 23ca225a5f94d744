//! cargo run -p once-examples --bin webhooks
//!
//! Senders name a delivery in a header of their own, or in the body. Either way an extractor checks the
//! signature, so a forgery cannot use up a real event's id, or get its replay.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::{Router, routing::post};
use hmac::{Hmac, KeyInit, Mac};
use once::store::SqliteStore;
use once::{Once, idempotent, step_at_most_once};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A real receiver reads this from its configuration.
const SECRET: &[u8] = b"example";

/// A JSON body whose HMAC-SHA256 is in `X-Signature`, in hex.
#[derive(Serialize, Deserialize)]
struct Verified<T>(T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Verified<T> {
    type Rejection = StatusCode;

    async fn from_request(request: Request, state: &S) -> Result<Self, StatusCode> {
        let signature = request.headers().get("x-signature").and_then(|signature| hex::decode(signature).ok());
        let body = Bytes::from_request(request, state).await.map_err(|rejection| rejection.status())?;
        let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        mac.chain_update(&body).verify_slice(&signature.unwrap_or_default()).map_err(|_| StatusCode::UNAUTHORIZED)?;
        serde_json::from_slice(&body).map(Self).map_err(|_| StatusCode::BAD_REQUEST)
    }
}

#[idempotent(header = "X-Delivery", require_key, scope = "git", ttl = "7d")]
async fn push(Verified(_push): Verified<serde_json::Value>) -> String {
    format!("started build {}", uuid::Uuid::new_v4())
}

#[derive(Serialize, Deserialize)]
struct Event {
    id: String,
    invoice: String,
}

/// The id stands for the event, so neither the body nor the credentials are compared: a redelivery may differ in both.
#[idempotent(name = "billing", key_from = event.id, scope = "billing", fingerprint = (), background)]
async fn billing(Verified(event): Verified<Event>) -> Result<String, once::Error> {
    step_at_most_once("receipt", async |_| {
        // Longer than a sender waits. It has had its 202 by now.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        Ok(format!("sent receipt {} for {}", uuid::Uuid::new_v4(), event.invoice))
    })
    .await
}

const HINT: &str = r#"
sign() { printf %s "$1" | openssl dgst -sha256 -hmac example -r | cut -c -64; }
event='{"id": "evt_1", "invoice": "in_7"}'
This gets 202 at once. Send it again after two seconds, and it gets the one run's answer:
curl -i URL/billing -H "X-Signature: $(sign "$event")" --json "$event"
Send this twice:
curl URL/push -H 'X-Delivery: 72d3162e' -H "X-Signature: $(sign {})" --json {}
"#;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let app = Router::new().route("/push", post(push)).route("/billing", post(billing));
    // A 202 promises the work, so it is kept in a file that outlives this process.
    let store = SqliteStore::new(sqlx::SqlitePool::connect("sqlite://webhooks.db?mode=rwc").await?);
    store.migrate().await?;
    let once = Once::builder().store(store).build()?;
    once.install()?;
    once.recovery().start()?;
    once_examples::serve(app, &once, HINT).await
}
