//! The bank and the carrier, in the provider's process. Both honour keys.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::HeaderMap;
use axum::{Json, Router, routing::post};
use serde::{Deserialize, Serialize};

use super::order::{Carrier, Order};

/// By the order's number. An order is here if it has begun.
pub type Books = HashMap<u64, Account>;

/// What was done for one order. A set holds the key of each call that had the effect, so a repeat adds nothing.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub charges: HashSet<String>,
    pub refunds: HashSet<String>,
    pub labels: HashSet<String>,
    /// The id of the parcel that each key shipped.
    pub parcels: HashMap<String, u64>,
    pub was_refused: bool,
    /// How many calls the carrier answered with [`Reply::TryAgain`].
    pub failures: usize,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Parcel(u64),
    Refused,
    TryAgain,
}

type Shared = State<Arc<Mutex<Books>>>;

fn key(headers: &HeaderMap) -> String {
    headers["idempotency-key"].to_str().unwrap().into()
}

async fn ship(State(books): Shared, headers: HeaderMap, Json(order): Json<Order>) -> Json<Reply> {
    let mut books = books.lock().unwrap();
    let account = books.entry(order.number).or_default();
    let mut ship = || *account.parcels.entry(key(&headers)).or_insert_with(|| fastrand::u64(..));
    let reply = match order.carrier {
        Carrier::Refuses => Reply::Refused,
        Carrier::IsBusy(calls) if account.failures < calls => Reply::TryAgain,
        Carrier::LosesAnswers(calls) if account.failures < calls => {
            ship();
            Reply::TryAgain
        }
        _ => Reply::Parcel(ship()),
    };
    account.was_refused |= matches!(reply, Reply::Refused);
    account.failures += usize::from(matches!(reply, Reply::TryAgain));
    Json(reply)
}

pub fn app() -> Router {
    let record_in = |effects: fn(&mut Account) -> &mut HashSet<String>| {
        post(move |State(books): Shared, headers: HeaderMap, Json(order): Json<Order>| async move {
            effects(books.lock().unwrap().entry(order.number).or_default()).insert(key(&headers));
            Json(())
        })
    };
    Router::new()
        .route("/bank/charges", record_in(|account| &mut account.charges))
        .route("/bank/refunds", record_in(|account| &mut account.refunds))
        .route("/carrier/labels", record_in(|account| &mut account.labels))
        .route("/carrier/parcels", post(ship))
        .route("/accounts", post(async |State(books): Shared| Json(books.lock().unwrap().clone())))
        .with_state(Arc::default())
}
