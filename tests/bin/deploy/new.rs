//! The same shop after a deploy. It has new fields, a new argument, and other names for some fields and bindings.

mod shop;

use axum::{Extension, Json, Router, extract::Path, http::StatusCode, routing::post};
use once::idempotent;
use serde::{Deserialize, Serialize};

use self::shop::Coupon;

#[derive(Serialize, Deserialize)]
struct Refund {
    order: u64,
    part: Option<u32>,
}

impl Refund {
    fn amount(&self) -> String {
        self.part.map_or("all".into(), |part| part.to_string())
    }
}

#[idempotent(name = "refund", background)]
async fn refund(
    coupon: Option<Extension<Coupon>>,
    Path(store): Path<u32>,
    Json(request): Json<Refund>,
) -> Result<(), StatusCode> {
    let coupon = coupon.map(|Extension(Coupon(code))| format!(" as {code}")).unwrap_or_default();
    shop::pay(format!("new refunds {} of {store}/{}{coupon}", request.amount(), request.order)).await
}

#[idempotent(name = "refund now", recover)]
async fn refund_now(Json(request): Json<Refund>) -> Result<(), StatusCode> {
    shop::pay(format!("new refunds {} of {}", request.amount(), request.order)).await
}

#[idempotent(name = "transfer", background)]
async fn transfer(Path((to, from)): Path<(u32, u32)>) -> Result<(), StatusCode> {
    shop::pay(format!("new transfers from {from} to {to}")).await
}

#[derive(Serialize, Deserialize)]
struct Credit {
    #[serde(alias = "order")]
    order_id: u64,
    part: Option<u32>,
}

#[idempotent(name = "credit", recover)]
async fn credit(Json(request): Json<Credit>) -> Result<(), StatusCode> {
    shop::pay(format!("new credits {:?} of {}", request.part, request.order_id)).await
}

#[derive(Serialize, Deserialize)]
struct Cancellation {
    order: u64,
    reason: String,
}

#[idempotent(name = "cancel", recover)]
async fn cancel(Json(request): Json<Cancellation>) -> Result<(), StatusCode> {
    shop::pay(format!("new cancels {} as {}", request.order, request.reason)).await
}

#[idempotent(name = "close", background)]
async fn close(Path((shop, order)): Path<(u32, u64)>) -> Result<(), StatusCode> {
    shop::pay(format!("new closes {shop}/{order}")).await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let routes = Router::new().route("/refund/{store}", post(refund)).route("/now", post(refund_now));
    let routes = routes.route("/credit", post(credit)).route("/cancel", post(cancel));
    shop::run(routes.route("/transfer/{to}/{from}", post(transfer)).route("/close/{shop}/{order}", post(close))).await
}
