//! An input that cannot be saved as it was given is refused before its claim, with the cause.

use std::collections::HashMap;
use std::time::Instant;

use axum::extract::{DefaultBodyLimit, State};
use axum::{Extension, Json, Router, routing};
use futures_util::TryStreamExt;
use once::{Error, Once, idempotent};
use once_tests::{Logs, post};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;

use crate::recovery::Shop;
use crate::steps::{Outcome, refusal};

fn mask<S: Serializer>(_: &str, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str("***")
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Card {
    #[serde(serialize_with = "mask")]
    number: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct Login {
    #[serde(skip_serializing)]
    #[expect(dead_code, reason = "only `Debug` reads it")]
    code: Option<u32>,
    settings: HashMap<String, u8>,
}

fn parse<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}

#[derive(Serialize, Deserialize)]
struct Amount {
    #[serde(deserialize_with = "parse")]
    cents: u32,
}

#[idempotent(name = "card", recover)]
async fn card(State(shop): State<Shop>, Json(card): Json<Card>) {
    shop.effects.add(card.number).unwrap();
}

#[idempotent(name = "login", background)]
async fn login(State(shop): State<Shop>, Json(login): Json<Login>) {
    shop.effects.add(login.settings.len().to_string()).unwrap();
}

#[idempotent(name = "amount", recover)]
async fn amount(State(shop): State<Shop>, Json(amount): Json<Amount>) {
    shop.effects.add(amount.cents.to_string()).unwrap();
}

#[idempotent(name = "samples", recover)]
async fn samples(State(shop): State<Shop>, Json(samples): Json<Vec<f64>>) {
    shop.effects.add(samples.len().to_string()).unwrap();
}

fn router(once: &Once, shop: &Shop) -> Router {
    let routes = Router::new().route("/card", routing::post(card)).route("/login", routing::post(login));
    let routes = routes.route("/amount", routing::post(amount)).route("/samples", routing::post(samples));
    routes.layer(Extension(once.clone())).layer(DefaultBodyLimit::disable()).with_state(shop.clone())
}

#[tokio::test]
async fn a_masked_skipped_or_one_way_field_is_refused_and_the_log_has_the_cause() {
    let (once, shop) = (Once::builder().build().unwrap(), Shop::default());
    let recovery = once.recovery().only(["login"]).provide(shop.clone()).manual().unwrap();
    for (name, body, cause) in [
        ("card", json!({ "number": "424242" }), "as another value"),
        ("login", json!({ "code": 424_242, "settings": {} }), "as another value"),
        ("amount", json!({ "cents": "424242" }), "invalid type: integer, expected a string"),
    ] {
        let logs = Logs::default();
        let answer = logs.capture(post(&format!("/{name}")).key(name).json(body).to(&router(&once, &shop))).await;
        let names_both = |line: &str| line.contains(&format!("`{name}`")) && line.contains(cause);
        assert!(answer.status == 500 && logs.text().lines().any(names_both), "{}", logs.text());
        assert_eq!(logs.count("424242"), 0);
    }
    assert!(shop.effects.all().is_empty() && once.unfinished().try_next().await.unwrap().is_none());

    // Nothing is lost of this one, in whatever order its map comes back.
    let settings: HashMap<_, _> = (0..50).map(|number| (number.to_string(), number)).collect();
    let answer = post("/login").key("k").json(json!({ "settings": settings })).to(&router(&once, &shop)).await;
    assert_eq!((answer.status, recovery.run_due().await.unwrap(), shop.effects.all()), (202, 1, vec!["50".into()]));
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Stamped {
    #[serde(skip, default = "Instant::now")]
    received: Instant,
}

#[idempotent(name = "compares its copy", key = key, recover, skip(shop))]
async fn compared(shop: &Shop, key: u8, card: &Card, ratios: &[f64], _stamped: Stamped) -> Outcome {
    shop.effects.add(format!("{} {ratios:?}", card.number))
}

#[tokio::test]
async fn a_function_refuses_a_changed_argument_but_not_one_that_never_equals_its_copy() {
    let (once, shop) = (Once::builder().build().unwrap(), Shop::default());
    let call = async |number: &str| {
        let card = Card { number: number.into() };
        once.task_scope(compared(&shop, 1, &card, &[f64::NAN], Stamped { received: Instant::now() })).await
    };
    assert!(matches!(refusal(call("4242").await), Error::InputNotSaved("card", _)));
    call("***").await.unwrap();
    assert_eq!(shop.effects.all(), ["*** [NaN]"]);
}

#[tokio::test]
async fn a_request_that_max_body_lets_in_is_saved_however_large_that_makes_it() {
    let (once, shop) = (Once::builder().build().unwrap(), Shop::default());
    // 520 kB as JSON, and 1.2 MB as MessagePack.
    let answer = post("/samples").key("k").json(json!(vec![0.1; 130_000])).to(&router(&once, &shop)).await;
    assert_eq!((answer.status, shop.effects.all()), (200, vec!["130000".into()]));
}
