//! cargo run -p once-examples --bin hello
//!
//! The README's first example.

use axum::{Form, Json, Router, routing::post};
use once::idempotent;
use serde_json::{Value, json};

#[idempotent(ttl = "1h")]
async fn charge(Form(order): Form<Value>) -> Json<Value> {
    Json(json!({ "id": uuid::Uuid::new_v4().to_string(), "amount": order["amount"] }))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, Router::new().route("/v1/charges", post(charge))).await
}
