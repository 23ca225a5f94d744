use axum::http::HeaderMap;
use once::{Error, idempotent};

#[idempotent(name = "checkout", recover)]
async fn checkout(_headers: HeaderMap, _cart: String) {}

#[derive(serde::Serialize)]
struct Order;

#[idempotent(name = "ship", key = id, recover)]
async fn ship(id: u64, _order: Order) -> Result<(), Error> {
    Ok(())
}

fn main() {}
