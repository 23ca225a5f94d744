//! The request that every arm serves: 1 KiB of JSON in, about 200 bytes out.

use std::cell::Cell;
use std::sync::LazyLock;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub const AUTHORIZATION: &str = "Bearer sk_test_0123456789abcdef0123456789abcdef";

/// What an SDK and a load balancer add. Each name must be looked at, and the host and the tenant are hashed.
pub const MORE_HEADERS: [(&str, &str); 9] = [
    ("host", "api.shop.example"),
    ("accept", "application/json"),
    ("accept-encoding", "gzip"),
    ("content-length", "1024"),
    ("user-agent", "shop-sdk/4.2.0"),
    ("x-request-id", "0123456789abcdef"),
    ("x-forwarded-for", "192.0.2.7"),
    ("x-forwarded-proto", "https"),
    ("x-tenant-id", "tenant-17"),
];

pub static BODY: LazyLock<String> = LazyLock::new(|| {
    let items: Vec<_> = (0..12)
        .map(|at| json!({ "sku": format!("SKU-{at:06}"), "name": "Cast-iron kettle", "quantity": 2, "price": 1999 }))
        .collect();
    let order = |note: &str| {
        json!({ "customer": "cus_0123456789", "currency": "eur", "note": note, "items": items }).to_string()
    };
    order(&"x".repeat(1024 - order("").len()))
});

thread_local! {
    /// A shared counter would be contended, and slow every arm.
    static RUNS: Cell<usize> = const { Cell::new(0) };
}

#[derive(Deserialize)]
pub struct Order {
    customer: String,
    currency: String,
    note: String,
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    sku: String,
    name: String,
    quantity: u64,
    price: u64,
}

#[derive(Serialize)]
pub struct Receipt {
    customer: String,
    currency: String,
    pub amount: u64,
    first_item: Option<(String, String)>,
    note_length: usize,
    status: &'static str,
    url: &'static str,
}

pub type Created = (StatusCode, Json<Receipt>);

pub fn charge(Order { customer, currency, note, items }: Order) -> Created {
    RUNS.set(RUNS.get() + 1);
    let amount = items.iter().map(|item| item.quantity * item.price).sum();
    let first_item = items.into_iter().next().map(|item| (item.sku, item.name));
    let url = "/receipts/0123456789abcdef0123456789";
    (
        StatusCode::CREATED,
        Json(Receipt { customer, currency, amount, first_item, note_length: note.len(), status: "succeeded", url }),
    )
}

/// How often the handler has run on this thread since the last call.
pub fn take_runs() -> usize {
    RUNS.take()
}

pub fn request(
    key: Option<uuid::Uuid>,
    cookie: Option<&str>,
    more_headers: &[(&'static str, &'static str)],
) -> Request {
    let mut request =
        Request::post("/charges").header("content-type", "application/json").header("authorization", AUTHORIZATION);
    if let Some(key) = key {
        request = request.header("idempotency-key", key.to_string());
    }
    if let Some(cookie) = cookie {
        request = request.header("cookie", cookie);
    }
    for (name, value) in more_headers {
        request = request.header(*name, HeaderValue::from_static(value));
    }
    request.body(Body::from(BODY.as_str())).unwrap()
}
