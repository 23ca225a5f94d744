//! `recover` on handlers, functions and methods: what is saved, what is provided, and what is refused.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::{StatusCode, request::Parts};
use axum::{Extension, Json, Router, routing};
use futures_util::TryStreamExt;
use once::recovery::Recovery;
use once::store::Store;
use once::{Error, Keyring, Namespace, OnInterrupt, Once, RecordId, idempotent};
use once_tests::{AnyStore, Logs, on_every_store, post};
use serde::{Deserialize, Serialize, Serializer};

use super::{Shop, on_a_manual_clock};
use crate::HOUR;
use crate::steps::{Failure, Outcome, assert_misuse, refusal};

on_every_store! {
    a_handler_is_finished_with_its_saved_arguments_with_or_without_a_key,
    a_function_and_a_method_are_finished_with_saved_and_provided_arguments,
}

/// Recovery of every annotated item in these tests.
pub(super) fn provide_all(once: &Once) -> Recovery {
    let for_jobs =
        once.recovery().provide(super::fairness::Gauge::default()).provide(super::jobs::Mailer(String::new()));
    for_jobs.provide(super::nested::Shop::default()).provide(Shop::default()).provide(Warehouse { site: 1 })
}

impl Shop {
    /// Charges, fails once, and then ships `what`.
    pub(super) async fn fail_once(&self, what: String) -> Outcome<String> {
        self.effects.step("charge").await?;
        if once::attempt().number() == 1 {
            return Err(Failure::Own);
        }
        self.effects.step(&what).await.map(|_| what)
    }
}

#[derive(Serialize, Deserialize)]
struct User(String);

impl FromRequestParts<Shop> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(head: &mut Parts, shop: &Shop) -> Result<Self, StatusCode> {
        shop.gate.run().await;
        let name = head.headers.get("authorization").and_then(|token| token.to_str().ok()?.strip_prefix("secret-"));
        name.map(|name| Self(name.into())).ok_or(StatusCode::UNAUTHORIZED)
    }
}

#[derive(Serialize, Deserialize)]
struct Cart {
    item: String,
    #[serde(skip_serializing_if = "Option::is_none", default)]
    note: Option<String>,
}

#[idempotent(name = "checkout", scope = user.0, recover, require_key = false, max_body = "4MiB")]
async fn checkout(
    State(shop): State<Shop>,
    user: User,
    Path(store): Path<u32>,
    Query(query): Query<HashMap<String, String>>,
    Json(cart): Json<Cart>,
) -> Result<String, StatusCode> {
    let what = format!("{} {store} {} {}", user.0, query["speed"], cart.item);
    shop.fail_once(what).await.map_err(|_| StatusCode::BAD_GATEWAY)
}

#[idempotent(name = "upload", recover)]
async fn upload(State(shop): State<Shop>, body: Bytes) -> Result<String, StatusCode> {
    shop.fail_once(format!("{body:?}")).await.map_err(|_| StatusCode::BAD_GATEWAY)
}

fn router(once: &Once, shop: &Shop) -> Router {
    let routes = Router::new().route("/{store}", routing::post(checkout)).route("/upload", routing::post(upload));
    routes.layer(Extension(once.clone())).with_state(shop.clone())
}

fn buy(item: &str) -> once_tests::Call {
    post("/3?speed=fast").header("authorization", "secret-ann").json(serde_json::json!({ "item": item }))
}

async fn make_all_due(store: &AnyStore, once: &Once) {
    once.drain().await;
    for key in once.unfinished().try_collect::<Vec<_>>().await.unwrap() {
        store.lapse(key.id).await;
    }
}

async fn a_handler_is_finished_with_its_saved_arguments_with_or_without_a_key(store: &AnyStore) {
    let (once, shop) = (store.builder().build().unwrap(), Shop::default());
    let recovery = once.recovery().only(["checkout", "upload"]).provide(shop.clone()).manual().unwrap();
    let app = router(&once, &shop);
    for call in [buy("tea").key("k"), buy("jam"), buy("jam"), post("/upload").key("k").body(&b"\xff\0"[..])] {
        assert_eq!(call.to(&app).await.status, 502);
    }
    make_all_due(store, &once).await;
    assert_eq!((recovery.run_due().await.unwrap(), shop.gate.runs()), (4, 3), "no extractor runs again");
    let mut shipped = shop.effects.all().split_off(4);
    shipped.sort();
    assert_eq!(shipped, ["ann 3 fast jam", "ann 3 fast jam", "ann 3 fast tea", r#"b"\xff\0""#]);

    buy("tea").key("k").to(&app).await.assert_replay("ann 3 fast tea");
    buy("jam").key("k").to(&app).await.assert_problem(422, "idempotency_key_conflict");
    assert_eq!(post("/3?speed=fast").key("k").json(r#"{"item":"tea"}"#).to(&app).await.status, 401);
    assert_eq!(shop.effects.all().len(), 8);
}

#[idempotent(name = "ship", key = order, scope = customer, recover, skip(shop))]
async fn ship(
    shop: &Shop,
    customer: &str,
    order: u64,
    cart: &Cart,
    (width, _): (u8, u8),
    codes: &[u8],
) -> Outcome<String> {
    shop.fail_once(format!("{customer} {order} {} {width} {codes:?}", cart.item)).await
}

#[derive(Serialize)]
struct Warehouse {
    site: u8,
}

impl Warehouse {
    #[idempotent(name = "Warehouse::pick", key = order, recover, skip(shop))]
    async fn pick(&self, shop: Shop, order: u64) -> Outcome<String> {
        shop.fail_once(format!("site {} picks {order}", self.site)).await
    }
}

async fn a_function_and_a_method_are_finished_with_saved_and_provided_arguments(store: &AnyStore) {
    let (once, shop) = (store.builder().build().unwrap(), Shop::default());
    let recovery = once.recovery().only(["ship", "Warehouse::pick"]);
    let recovery = recovery.provide(shop.clone()).provide(Arc::new(Warehouse { site: 1 })).manual().unwrap();
    let cart = Cart { item: "tea".into(), note: None };
    let calls = async || {
        [ship(&shop, "ann", 7, &cart, (2, 3), &[4]).await.ok(), Warehouse { site: 1 }.pick(shop.clone(), 8).await.ok()]
    };
    assert_eq!(once.task_scope(calls()).await, [None, None]);
    // The warehouse that was provided must not do another's work.
    once.task_scope(Warehouse { site: 2 }.pick(shop.clone(), 9)).await.unwrap_err();
    make_all_due(store, &once).await;
    assert_eq!((recovery.run_due().await.unwrap(), shop.effects.all().len()), (2, 5));
    assert_eq!(once.task_scope(calls()).await.map(Option::unwrap), ["ann 7 tea 2 [4]", "site 1 picks 8"]);
    assert_eq!(shop.effects.all().len(), 5);
}

/// It loses a field on its way through the store, or cannot be saved at all.
#[derive(Deserialize)]
struct Lossy {
    #[serde(skip)]
    unsaved: u8,
}

impl Serialize for Lossy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.unsaved {
            9 => Err(serde::ser::Error::custom("no")),
            _ => serializer.collect_map([("", 0); 0]),
        }
    }
}

#[idempotent(name = "lossy", key = key, fingerprint = (), recover, skip(shop))]
async fn lossy(shop: &Shop, key: u8, value: Lossy, text: &str) -> Outcome {
    shop.effects.add(format!("{} {}", value.unsaved, text.len()))
}

#[tokio::test]
async fn an_input_that_cannot_be_saved_is_refused_before_the_work_runs() {
    let (once, shop) = (Once::builder().build().unwrap(), Shop::default());
    let call = async |unsaved, len| once.task_scope(lossy(&shop, 1, Lossy { unsaved }, &"x".repeat(len))).await;
    assert!(matches!(refusal(call(9, 1).await), Error::InputNotSaved("value", _)));
    assert!(matches!(refusal(call(1, 1 << 20).await), Error::InputTooLarge));
    assert!(shop.effects.all().is_empty() && once.unfinished().try_next().await.unwrap().is_none());

    // The first attempt gets what a later one would.
    call(1, 1_000_000).await.unwrap();
    assert_eq!(shop.effects.all(), ["0 1000000"]);
}

#[tokio::test]
async fn the_input_holds_no_header_and_is_sealed_like_a_record() {
    for is_sealed in [false, true] {
        let ((builder, clock, store), shop, logs) = (on_a_manual_clock(), Shop::default(), Logs::default());
        let once = if is_sealed { builder().encryption(Keyring::new([7; 32])) } else { builder() }.build().unwrap();
        let recovery = once.recovery().only(["checkout"]).provide(shop.clone()).manual().unwrap();
        buy("teapot").key("k").to(&router(&once, &shop)).await;
        let stored = store.read(&RecordId::new(Namespace::Handlers, Some("ann"), "k")).await.unwrap().unwrap();
        let input = String::from_utf8_lossy(&stored.input);
        assert!(input.contains("teapot") != is_sealed && !input.contains("secret"), "{input}");

        clock.advance(HOUR);
        assert_eq!((logs.capture(recovery.run_due()).await.unwrap(), shop.effects.all().len()), (1, 2));
        assert!(
            logs.text().lines().any(|line| ["recovery", "\"checkout\"", "attempt"].iter().all(|it| line.contains(it)))
        );
    }
}

#[tokio::test]
async fn each_mistake_in_starting_recovery_is_named() {
    let ((builder, ..), shop) = (on_a_manual_clock(), Shop::default());
    let (once, held) = (builder().build().unwrap(), builder().on_interrupt(OnInterrupt::Hold).build().unwrap());
    let work = || lossy(&shop, 1, Lossy { unsaved: 1 }, "");
    assert_misuse(once.task_scope(work()).await, &["\"lossy\"", "once.recovery().start()"]);
    assert_misuse(held.task_scope(work()).await, &["\"lossy\"", "\"hold\""]);
    assert_eq!(buy("tea").key("k").to(&router(&once, &shop)).await.status, 500);
    assert!(shop.effects.all().is_empty());

    for (recovery, words) in [
        (once.recovery().only(["ship"]), ["\"ship\" at ", "needs a `suite::recovery::Shop`"]),
        (once.recovery().only(["shop"]), ["\"shop\"", "use shop as _"]),
        (provide_all(&once).provide(shop.clone()), ["two values", "Shop"]),
        (provide_all(&held), ["on_interrupt", "\"hold\""]),
        (provide_all(&Once::builder().build().unwrap()).concurrency(0), ["concurrency", "no other process"]),
    ] {
        let error = recovery.start().unwrap_err().to_string();
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
    provide_all(&once).start().unwrap();
    assert!(provide_all(&once).start().unwrap_err().to_string().contains("already"));
    assert_eq!(once.operation("ship").recover(async |()| Ok::<_, Error>(())).unwrap_err().setting(), "name");
    assert_eq!(once.task_scope(work()).await.unwrap(), 1);
}

#[idempotent(name = "pay", key = 1, recover, skip(shop))]
async fn pay(shop: &Shop) -> Outcome {
    let charge = async |step: once::Step| {
        let is_new = !shop.effects.all().iter().any(|key| key == step.key());
        if is_new { shop.effects.add(step.key()) } else { Ok(0) }
    };
    once::step("charge", charge).await?;
    once::step("ship", async |_| Ok(shop.gate.run().await)).await
}

#[tokio::test]
async fn recovery_finishes_the_work_at_every_crash_point() {
    let points = once::testing::at_every_crash_point(async |trial| {
        let (once, shop) = (Once::builder().build().unwrap(), Shop::default());
        let recovery = once.recovery().only(["pay"]).provide(shop.clone()).manual().unwrap();
        trial.recover(&recovery, once.task_scope(pay(&shop))).await;
        let status = once.operation("pay").status::<usize, Failure>(&1).await.unwrap();
        assert_eq!((shop.effects.all().len(), status), (1, once::Status::Complete(shop.gate.runs())), "{trial}");
    });
    assert_eq!(points.await.len(), 8);
}
