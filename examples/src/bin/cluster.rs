//! PORT=3001 cargo run -p once-examples --bin cluster -- redis://127.0.0.1
//!
//! Start two on different ports. A retry that lands on the other one still gets the first result.
//! The URL may also be `postgres://...`, or `sqlite://cluster.db?mode=rwc`, which needs no server.

use anyhow::Context;
use axum::{Router, routing::post};
use once::store::{PostgresStore, RedisStore, SqliteStore};
use once::{Once, OnceBuilder, idempotent};

#[idempotent(ttl = "1h")]
async fn order() -> String {
    format!("order {}, taken by process {}\n", uuid::Uuid::new_v4(), std::process::id())
}

async fn with_store(url: &str) -> anyhow::Result<OnceBuilder> {
    Ok(if url.starts_with("redis") {
        Once::builder().store(RedisStore::connect(url).await?.prefix("shop:once:"))
    } else if url.starts_with("postgres") {
        let store = PostgresStore::new(sqlx::Pool::connect(url).await?);
        store.migrate().await?;
        Once::builder().store(store)
    } else {
        let store = SqliteStore::new(sqlx::Pool::connect(url).await?);
        store.migrate().await?;
        Once::builder().store(store)
    })
}

const HINT: &str = "
Send this here, and then to the other instance:
curl -X POST URL/orders -H 'Idempotency-Key: one'
";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::args().nth(1).context("give the store's URL, such as redis://127.0.0.1")?;
    let once = with_store(&url).await?.build()?;
    once.install()?;

    once_examples::serve(Router::new().route("/orders", post(order)), &once, HINT).await
}
