use once::idempotent;

#[idempotent]
async fn charge(body: String) -> String {
    body.
}

#[idempotent(ttl = "1x")]
async fn refund() {}

fn _both_still_exist() -> axum::Router {
    axum::Router::new().route("/", axum::routing::post(charge).put(refund))
}

fn main() {}
