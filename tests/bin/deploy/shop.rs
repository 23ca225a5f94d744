//! What two builds of one shop have in common. Each run does one thing on the store, and prints its effects.

use axum::http::StatusCode;
use axum::{Extension, Router};
use clap::Parser;
use once::step;
use once_tests::{Opened, post};
use serde::{Deserialize, Serialize};

#[derive(Parser)]
struct Arguments {
    url: String,
    /// Posts `body` to this path. Without it, the run recovers the keys that are due.
    #[arg(long, requires_all = ["key", "body"])]
    path: Option<String>,
    #[arg(long)]
    key: Option<String>,
    #[arg(long)]
    body: Option<String>,
    /// Gives the request this extension.
    #[arg(long)]
    coupon: Option<String>,
    #[arg(long)]
    bank_is_down: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Coupon(pub String);

pub async fn pay(what: String) -> Result<(), StatusCode> {
    let pay = async |_| {
        if Arguments::parse().bank_is_down {
            return Err("the bank is down".into());
        }
        println!("{what}");
        Ok(())
    };
    step("pay", pay).await.map_err(|_: once::BoxError| StatusCode::BAD_GATEWAY)
}

pub async fn run(mut routes: Router) -> anyhow::Result<()> {
    let Arguments { url, path, key, body, coupon, .. } = Arguments::parse();
    let once = Opened::new(&url, 2).await.builder().build()?;
    once.install()?;
    let recovery = once.recovery().manual()?;
    if let Some(coupon) = coupon {
        routes = routes.layer(Extension(Coupon(coupon)));
    }
    match (path, key, body) {
        (Some(path), Some(key), Some(body)) => {
            let call = post(&path).key(&key).header("content-type", "application/json").body(body);
            println!("{}", call.to(&routes).await.status);
        }
        _ => _ = recovery.run_due().await?,
    }
    once.shutdown().await;
    Ok(())
}
