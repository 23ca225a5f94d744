//! cargo run -p once-stacks --bin calling
//!
//! The client gives up on a slow charge, is told that it is in progress, waits, and gets its result.
//! The server charges once.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use axum::{Router, routing::post};
use once::idempotent;
use once_stacks::retrying::{IDEMPOTENCY_KEY, with_retries};
use reqwest_middleware::ClientWithMiddleware;
use reqwest_retry::policies::ExponentialBackoff;

static CHARGES: AtomicU32 = AtomicU32::new(0);

#[idempotent]
async fn charge(cents: String) -> String {
    let number = CHARGES.fetch_add(1, Ordering::Relaxed) + 1;
    tokio::time::sleep(Duration::from_secs(1)).await;
    format!("charge {number} of {cents} cents")
}

/// The step's key is the same even if this process dies and the checkout is begun again.
#[idempotent(key = order, skip(client, url))]
async fn checkout(client: &ClientWithMiddleware, url: &str, order: u64) -> anyhow::Result<String> {
    once::step("charge", async |step| {
        let response = client.post(url).header(IDEMPOTENCY_KEY, step.key()).body("990").send().await?;
        Ok(response.error_for_status()?.text().await?)
    })
    .await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/charges", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().route("/charges", post(charge))).into_future());

    let impatient = reqwest::Client::builder().no_proxy().timeout(Duration::from_millis(500)).build()?;
    let backoff = ExponentialBackoff::builder().retry_bounds(Duration::from_millis(100), Duration::from_secs(5));
    let client = with_retries(impatient, backoff.build_with_max_retries(8));

    println!("{}", client.post(&url).body("250").send().await?.error_for_status()?.text().await?);
    println!("{}", checkout(&client, &url, 7).await?);
    println!("the server made {} charges", CHARGES.load(Ordering::Relaxed));
    Ok(())
}
