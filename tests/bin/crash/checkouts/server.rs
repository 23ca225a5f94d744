//! The shop under test. Nothing in its schema stops a duplicate.

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Json, Router, routing};
use once::{BoxError, idempotent};
use once_tests::{Opened, with_sql};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, MySqlConnection, PgConnection, SqliteConnection};
use tokio::signal::unix::{SignalKind, signal};

use super::bank::Charge;
use crate::{Arguments, provider};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cart {
    pub number: i64,
    pub amount: i64,
}

impl Cart {
    pub fn draw(number: u64, random: &mut fastrand::Rng) -> Self {
        Self { number: number as i64, amount: random.i64(1..200) }
    }
}

#[derive(Clone)]
struct Shop {
    store: Opened,
    bank: SocketAddr,
    without_steps: bool,
}

fn new_order(cart: Cart) -> (i64, sqlx::RawSql) {
    let id = fastrand::i64(0..);
    (id, sqlx::raw_sql(AssertSqlSafe(format!("INSERT INTO orders VALUES ({id}, {})", cart.number))))
}

impl Shop {
    async fn call<T: DeserializeOwned>(&self, path: &str, key: &str, body: impl Serialize) -> Result<T, BoxError> {
        provider::call(self.bank, path, key, body).await
    }

    async fn order(&self, cart: Cart) -> Result<i64, BoxError> {
        macro_rules! in_transaction {
            ($connection:ty) => {
                once::step_in_transaction("order", async |tx: &mut $connection| {
                    let (id, insert) = new_order(cart);
                    Ok(insert.execute(tx).await.map(|_| id)?)
                })
                .await
            };
        }
        match self.store {
            Opened::Postgres(..) => in_transaction!(PgConnection),
            Opened::MySql(..) => in_transaction!(MySqlConnection),
            Opened::Sqlite(..) => in_transaction!(SqliteConnection),
            _ => {
                once::step("order", async |step| {
                    self.call("/orders", step.key(), (new_order(cart).0, cart.number)).await
                })
                .await
            }
        }
    }

    /// The order's id, and the charge's unless it was declined.
    async fn in_steps(&self, cart: Cart) -> Result<(i64, Option<i64>), BoxError> {
        let order = self.order(cart).await?;
        let request = Charge { cart: cart.number, order, amount: cart.amount };
        let charge: Option<i64> =
            once::step("charge", async |step| self.call("/charges", step.key(), request).await).await?;
        if charge.is_some() {
            let mail =
                once::step_at_most_once("mail", async |_| self.call::<()>("/mails", "none", cart.number).await).await;
            // A mail that may be lost does not fail the checkout.
            mail.or_else(|error| {
                matches!(error.downcast_ref(), Some(once::Error::OutcomeUnknown)).then_some(()).ok_or(error)
            })?;
        }
        Ok((order, charge))
    }

    async fn without_steps(&self, cart: Cart) -> Result<(i64, Option<i64>), BoxError> {
        let (order, insert) = new_order(cart);
        with_sql!(self.store, |_, pool| insert.execute(&pool).await.map(drop))?;
        let (key, request) =
            (once::derived_key("charge").unwrap_or_default(), Charge { cart: cart.number, order, amount: cart.amount });
        let charge: Option<i64> = self.call("/charges", &key, request).await?;
        if charge.is_some() {
            self.call::<()>("/mails", "none", cart.number).await?;
        }
        Ok((order, charge))
    }
}

#[idempotent]
async fn checkout(State(shop): State<Shop>, Json(cart): Json<Cart>) -> Result<Json<[i64; 2]>, StatusCode> {
    answer(shop, cart).await
}

#[idempotent(name = "checkout", recover)]
async fn recoverable(State(shop): State<Shop>, Json(cart): Json<Cart>) -> Result<Json<[i64; 2]>, StatusCode> {
    answer(shop, cart).await
}

async fn answer(shop: Shop, cart: Cart) -> Result<Json<[i64; 2]>, StatusCode> {
    match if shop.without_steps { shop.without_steps(cart).await } else { shop.in_steps(cart).await } {
        Ok((order, Some(charge))) => Ok(Json([order, charge])),
        Ok((_, None)) => Err(StatusCode::PAYMENT_REQUIRED),
        Err(_) => Err(StatusCode::SERVICE_UNAVAILABLE),
    }
}

pub async fn serve(url: &str, bank: SocketAddr, arguments: &Arguments) -> anyhow::Result<()> {
    let shop = Shop { store: Opened::new(url, 10).await, bank, without_steps: arguments.without_steps };
    let mut builder = shop.store.builder();
    if !arguments.rolling {
        builder = builder.lease(Duration::from_millis(200)).store_timeout(Duration::from_secs(1));
    }
    let (once, mut terminate, mut route) =
        (builder.build()?, signal(SignalKind::terminate())?, routing::post(checkout));
    once.install()?;
    if arguments.send_once && !arguments.without_recover {
        once.recovery().only(["checkout"]).concurrency(8).provide(shop.clone()).start()?;
        route = routing::post(recoverable);
    }
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let server = crate::listen(Router::new().route("/", route).with_state(shop), async { stopped.await.unwrap_or(()) });
    let shutdown = async {
        terminate.recv().await;
        let _ = stop.send(());
        once.shutdown().await;
        Ok(())
    };
    tokio::try_join!(server, shutdown).map(drop)
}
