//! The shop under test. It takes every failure of a shipment for a reason to refund.

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Json, Router, routing};
use once::{Namespace, RecordId, idempotent, step};
use once_tests::Opened;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::order::{Order, Outcome};
use super::services::Reply;
use crate::{Arguments, provider};

#[derive(Clone)]
struct Shop {
    provider: SocketAddr,
    ship_without_recover: bool,
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
enum Failure {
    #[error("the carrier refuses the parcel")]
    Refused,
    #[error("the carrier asks for a retry")]
    TryAgain,
    #[error("the provider did not answer: {0}")]
    NoAnswer(String),
    #[error(transparent)]
    Once(#[from] once::Error),
}

impl Shop {
    async fn call<T: DeserializeOwned>(&self, path: &str, key: &str, order: Order) -> Result<T, Failure> {
        provider::call(self.provider, path, key, order).await.map_err(|error| Failure::NoAnswer(error.to_string()))
    }

    async fn fulfil(&self, order: Order) -> Result<Outcome, Failure> {
        step("charge", async |step| self.call::<()>("/bank/charges", step.key(), order).await).await?;
        let shipment = step("parcel", async |_| {
            if self.ship_without_recover { ship_without_recover(self, order).await } else { ship(self, order).await }
        });
        if let Ok(parcel) = shipment.await {
            return Ok(Outcome::Shipped { parcel });
        }
        step("refund", async |step| self.call::<()>("/bank/refunds", step.key(), order).await).await?;
        Ok(Outcome::Refunded)
    }

    async fn label_and_send(&self, order: Order) -> Result<u64, Failure> {
        step("label", async |step| self.call::<()>("/carrier/labels", step.key(), order).await).await?;
        step("send", async |step| match self.call("/carrier/parcels", step.key(), order).await? {
            Reply::Parcel(parcel) => Ok(parcel),
            Reply::Refused => Err(Failure::Refused),
            Reply::TryAgain => Err(Failure::TryAgain),
        })
        .await
    }
}

#[idempotent(name = "order", recover)]
async fn place_order(State(shop): State<Shop>, Json(order): Json<Order>) -> Result<Json<Outcome>, StatusCode> {
    shop.fulfil(order).await.map(Json).map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

#[idempotent(
    name = "ship",
    key = order.number,
    skip(shop),
    store_err = |error| matches!(error, Failure::Refused),
    recover
)]
async fn ship(shop: &Shop, order: Order) -> Result<u64, Failure> {
    shop.label_and_send(order).await
}

/// Its lease outlasts its caller's, so that an order that is recovered after a kill finds it still in progress.
#[idempotent(
    name = "ship_without_recover",
    lease = "2s",
    key = order.number,
    skip(shop),
    store_err = |error| matches!(error, Failure::Refused)
)]
async fn ship_without_recover(shop: &Shop, order: Order) -> Result<u64, Failure> {
    shop.label_and_send(order).await
}

pub fn record_of_order(number: u64) -> RecordId {
    RecordId::new(Namespace::Handlers, None, &number.to_string())
}

pub fn record_of_ship_without_recover(number: u64) -> RecordId {
    RecordId::new(Namespace::Function("ship_without_recover"), None, &number.to_string())
}

pub async fn serve(url: &str, provider: SocketAddr, arguments: &Arguments) -> anyhow::Result<()> {
    let shop = Shop { provider, ship_without_recover: arguments.ship_without_recover };
    let store = Opened::new(url, 10).await;
    let once = store.builder().lease(Duration::from_millis(200)).store_timeout(Duration::from_secs(1)).build()?;
    once.install()?;
    once.recovery().only(["order", "ship"]).concurrency(8).provide(shop.clone()).start()?;
    crate::listen(Router::new().route("/", routing::post(place_order)).with_state(shop), std::future::pending()).await
}
