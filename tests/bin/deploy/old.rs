//! A shop before a deploy. It refunds whole orders.

mod shop;

use axum::{Json, Router, extract::Path, http::StatusCode, routing::post};
use once::idempotent;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Refund {
    order: u64,
}

#[idempotent(name = "refund", background)]
async fn refund(Path(shop): Path<u32>, Json(req): Json<Refund>) -> Result<(), StatusCode> {
    shop::pay(format!("old refunds all of {shop}/{}", req.order)).await
}

#[idempotent(name = "refund now", recover)]
async fn refund_now(Json(req): Json<Refund>) -> Result<(), StatusCode> {
    shop::pay(format!("old refunds all of {}", req.order)).await
}

#[idempotent(name = "transfer", background)]
async fn transfer(Path((from, to)): Path<(u32, u32)>) -> Result<(), StatusCode> {
    shop::pay(format!("old transfers from {from} to {to}")).await
}

#[idempotent(name = "credit", recover)]
async fn credit(Json(req): Json<Refund>) -> Result<(), StatusCode> {
    shop::pay(format!("old credits all of {}", req.order)).await
}

#[idempotent(name = "cancel", recover)]
async fn cancel(Json(req): Json<Refund>) -> Result<(), StatusCode> {
    shop::pay(format!("old cancels {}", req.order)).await
}

#[idempotent(name = "close", background)]
async fn close(Path((_, order)): Path<(u32, u64)>) -> Result<(), StatusCode> {
    shop::pay(format!("old closes {order}")).await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let routes = Router::new().route("/refund/{shop}", post(refund)).route("/now", post(refund_now));
    let routes = routes.route("/credit", post(credit)).route("/cancel", post(cancel));
    shop::run(routes.route("/transfer/{from}/{to}", post(transfer)).route("/close/{shop}/{order}", post(close))).await
}
