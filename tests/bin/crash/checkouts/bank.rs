//! The other services, in a process that is never killed. The bank honours keys; the mailer has none.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::HeaderMap;
use axum::{Json, Router, routing::post};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Charge {
    pub cart: i64,
    pub order: i64,
    pub amount: i64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Books {
    /// A charge's id is its place here.
    pub charges: Vec<Charge>,
    /// The cart of each.
    pub mails: Vec<i64>,
    /// Id and cart. Beside Redis there is no database, so orders are a service too.
    pub orders: Vec<(i64, i64)>,
}

#[derive(Default)]
struct Services {
    books: Books,
    answers: HashMap<String, Option<i64>>,
}

type Shared = State<Arc<Mutex<Services>>>;

pub fn is_declined(amount: i64) -> bool {
    amount % 10 == 0
}

fn once_for_key(
    State(services): Shared,
    headers: &HeaderMap,
    act: impl FnOnce(&mut Books) -> Option<i64>,
) -> Json<Option<i64>> {
    let Services { books, answers } = &mut *services.lock().unwrap();
    Json(*answers.entry(headers["idempotency-key"].to_str().unwrap().into()).or_insert_with(|| act(books)))
}

async fn charge(services: Shared, headers: HeaderMap, Json(charge): Json<Charge>) -> Json<Option<i64>> {
    once_for_key(services, &headers, |books| {
        (!is_declined(charge.amount)).then(|| books.charges.push(charge)).map(|()| books.charges.len() as i64 - 1)
    })
}

async fn order(services: Shared, headers: HeaderMap, Json((id, cart)): Json<(i64, i64)>) -> Json<Option<i64>> {
    once_for_key(services, &headers, |books| {
        books.orders.push((id, cart));
        Some(id)
    })
}

pub fn app() -> Router {
    let mail = async |State(services): Shared, Json(cart)| {
        services.lock().unwrap().books.mails.push(cart);
        Json(())
    };
    Router::new()
        .route("/charges", post(charge))
        .route("/orders", post(order))
        .route("/mails", post(mail))
        .route("/books", post(async |State(services): Shared| Json(services.lock().unwrap().books.clone())))
        .with_state(Arc::default())
}
