use once::idempotent;
use axum::extract::WebSocketUpgrade;
use axum::response::Sse;

#[idempotent]
async fn events() -> Result<Sse<()>, ()> {
    Err(())
}

#[idempotent]
async fn socket(_: WebSocketUpgrade) {}

fn main() {}
