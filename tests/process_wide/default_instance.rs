//! A process that sets nothing up.

use axum::{Router, routing};
use once::{Error, Once, idempotent};
use once_tests::{Faulty, post};

#[idempotent(ttl = "1h")]
async fn charge() -> String {
    uuid::Uuid::new_v4().to_string()
}

#[idempotent(key = id)]
async fn ship(id: u8) -> Result<String, Error> {
    Ok(uuid::Uuid::new_v4().to_string())
}

#[tokio::test]
async fn the_default_needs_no_set_up_and_never_splits_records() {
    let app = Router::new().route("/", routing::post(charge));
    let first = post("/").key("k").to(&app).await;
    post("/").key("k").to(&app).await.assert_replay(first.text());
    assert_eq!(ship(1).await.unwrap(), ship(1).await.unwrap());

    let late = Once::builder().build().unwrap().install();
    assert!(late.unwrap_err().to_string().contains("already served"));

    let _shared = Once::builder().store(Faulty::default()).build().unwrap();
    assert!(matches!(ship(1).await, Err(Error::Config(_))));
    post("/").key("k").to(&app).await.assert_problem(500, "idempotency_misconfigured");
}
