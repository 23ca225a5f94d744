//! The stored format. A release must read what an earlier one stored, so the golden files never change.
//!
//! The `reads` tests hold for ever. The `writes` tests say what this build stores, and a new format may replace them.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::hash::{BuildHasherDefault, Hasher};
use std::path::Path;

use axum::http::StatusCode;
use axum::{Extension, Json, Router, routing};
use once::codec::{Codec, MessagePack};
use once::store::{Entry, MemoryStore, MySqlStore, PostgresStore, SqliteStore, State, Store};
use once::{Compare, Fingerprint, IdempotencyLayer, Namespace, Once, OnceBuilder, RecordId, idempotent};
use once_tests::{Call, Planted, post};
use serde::Serialize;

use crate::codecs::{Host, READY};
use crate::functions::PayError;

pub(super) fn read(name: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(name)).unwrap()
}

#[track_caller]
pub(super) fn assert_golden(name: &str, found: &str) {
    assert!(read(name) == found, "{name} differs; this build gives:\n-----\n{found}-----");
}

#[test]
fn ids_and_derived_keys() {
    let mut text = String::new();
    for namespace in [Namespace::Handlers, Namespace::Layer, Namespace::Function("shop::ship")] {
        for scope in [None, Some("user-7")] {
            let id = RecordId::new(namespace, scope, "key-1");
            writeln!(text, "{id} {} {namespace:?} {scope:?}", id.derived_key("bank")).unwrap();
        }
    }
    assert_golden("v1/ids.txt", &text);
}

#[test]
fn value_fingerprints() {
    #[derive(Serialize)]
    struct Order {
        id: u64,
        note: Option<&'static str>,
    }
    #[derive(Serialize)]
    struct Cents(i32);
    #[derive(Serialize)]
    struct Pair(u8, u8);
    #[derive(Serialize)]
    struct Marker;
    #[derive(Serialize)]
    enum Shape {
        Unit,
        Newtype(u8),
        Tuple(u8, u8),
        Struct { side: u8 },
    }
    macro_rules! lines {
        ($($name:literal: $value:expr),* $(,)?) => {
            [$(format!("{} {}\n", Fingerprint::of_value(&$value).unwrap(), $name)),*].concat()
        };
    }
    let text = lines! {
        "unit": (), "bools": (true, false), "integers": (7_u8, -7_i64, 256_u16, u128::MAX, i128::MIN),
        "floats": (1.5_f32, -0.0_f64, f64::NAN), "text": ('é', "tea"), "bytes": c"tea", "options": (None::<u8>, Some(1)),
        "sequence": vec![1, 2], "map": BTreeMap::from([("tea", 2), ("milk", 1), ("jam", 3)]),
        "structs": (Order { id: 1, note: None }, Cents(-1), Pair(1, 2), Marker),
        "variants": [Shape::Unit, Shape::Newtype(1), Shape::Tuple(1, 2), Shape::Struct { side: 1 }],
        "readable": std::net::Ipv4Addr::LOCALHOST,
    };
    assert_golden("v1/values.txt", &text);
}

#[idempotent(max_response = "16B")]
async fn respond(headers: axum::http::HeaderMap, _: String) -> axum::response::Response {
    use axum::response::IntoResponse;
    match headers.get("x-respond").map(|value| value.as_bytes()) {
        Some(b"large") => (StatusCode::ACCEPTED, "more than sixteen bytes").into_response(),
        Some(b"events") => [("content-type", "text/event-stream")].into_response(),
        _ => (StatusCode::CREATED, [("location", "/orders/1")], Json([1])).into_response(),
    }
}

#[idempotent(scope = "user-7", fingerprint = amount)]
async fn chosen(Json(amount): Json<u8>) {}

#[idempotent(key = key, store_err = |_| true)]
async fn pay(key: &str, amount: u8) -> Result<BTreeMap<String, u8>, PayError> {
    if amount > 0 { Ok([("paid".into(), amount)].into()) } else { Err(PayError::Declined) }
}

/// Makes one call of each kind, and returns each one's id and answer.
async fn calls(once: &Once) -> Vec<(RecordId, String)> {
    let app = Router::new()
        .route("/", routing::post(respond))
        .route("/chosen", routing::post(chosen))
        .layer(Extension(once.clone()));
    let upload = "--b\r\nContent-Disposition: form-data; name=\"f\"\r\n\r\ndata\r\n--b--\r\n";
    let requests: [(&str, Option<&str>, Call); 6] = [
        ("plain", None, post("/?dry=1").body("body")),
        (
            "credentials",
            None,
            post("/").header("x-api-key", "k").header("cookie", "a=1; b=2").header("authorization", "Bearer t"),
        ),
        ("multipart", None, post("/").header("content-type", "multipart/form-data; boundary=b").body(upload)),
        ("large", None, post("/").header("x-respond", "large")),
        ("events", None, post("/").header("x-respond", "events")),
        ("chosen", Some("user-7"), post("/chosen").json(5)),
    ];
    let mut answers = Vec::new();
    for (key, scope, call) in requests {
        answers.push((RecordId::new(Namespace::Handlers, scope, key), format!("{:?}", call.key(key).to(&app).await)));
    }
    for (key, amount) in [("value", 5), ("error", 0)] {
        let id = RecordId::new(Namespace::Function("suite::stores::golden::pay"), None, key);
        answers.push((id, format!("{:?}", once.task_scope(pay(key, amount)).await)));
    }
    answers
}

async fn layer_calls(once: &Once) -> Vec<(RecordId, String)> {
    let created = async || (StatusCode::CREATED, [("location", "/orders/1")], Json([1]));
    let app = Router::new().route("/", routing::post(created)).layer(IdempotencyLayer::new(once.clone()));
    let call = post("/?dry=1").key("layer").header("authorization", "Bearer t").body("body");
    vec![(RecordId::new(Namespace::Layer, None, "layer"), format!("{:?}", call.to(&app).await))]
}

/// Calls that version 2 stores in another way than version 1 did.
async fn changed_calls(once: &Once) -> Vec<(RecordId, String)> {
    let app = Router::new().route("/", routing::post(async || "ok")).layer(IdempotencyLayer::new(once.clone()));
    let form = post("/").header("content-type", "application/x-www-form-urlencoded").body("b=1&a=%32");
    let requests = [
        ("cookies", post("/").header("cookie", "AWSALB=1; session=a")),
        ("json", post("/?b=1&a=2").json(r#"{"b": [1.0, null], "a": "\u00e9"}"#)),
        ("form", form),
    ];
    let mut answers = Vec::new();
    for (key, call) in requests {
        answers.push((RecordId::new(Namespace::Layer, None, key), format!("{:?}", call.key(key).to(&app).await)));
    }
    #[derive(Serialize)]
    struct Order {
        note: Option<u8>,
        id: u8,
    }
    let operation = once.operation("op");
    let result = operation.execute("struct", &Order { note: None, id: 1 }, async || Ok::<_, once::Error>(1)).await;
    answers.push((RecordId::new(Namespace::Function("op"), None, "struct"), format!("{result:?}")));
    answers
}

/// Calls whose fingerprints or values version 3 stores in another way than version 2 did.
async fn caller_calls(once: &Once) -> Vec<(RecordId, String)> {
    let app = Router::new().route("/", routing::post(async || "ok")).layer(IdempotencyLayer::new(once.clone()));
    let requests = [
        ("nobody", post("/")),
        ("tenant", post("/").header("x-tenant-id", "a").header("stripe-account", "acct_1")),
        ("user", post("/").header("x-forwarded-user", "ann").header("authorization", "Bearer t")),
        ("host", post("/").header("x-forwarded-host", "Shop.example:443")),
    ];
    let mut answers = Vec::new();
    for (key, call) in requests {
        answers.push((RecordId::new(Namespace::Layer, None, key), format!("{:?}", call.key(key).to(&app).await)));
    }
    /// Gives a set the same order in every build.
    #[derive(Default)]
    struct LastByte(u8);
    impl Hasher for LastByte {
        fn write(&mut self, bytes: &[u8]) {
            self.0 = bytes[0];
        }

        fn finish(&self) -> u64 {
            self.0.into()
        }
    }
    let set: HashSet<u8, BuildHasherDefault<LastByte>> = [0, 1, 2].into_iter().collect();
    let result = once.operation("op").execute("set", &("first", set), async || Ok::<_, once::Error>(1)).await;
    answers.push((RecordId::new(Namespace::Function("op"), None, "set"), format!("{result:?}")));
    answers
}

/// Requests with headers that count in only one of versions 3 and 4, or in another way.
async fn gateway_calls(once: &Once) -> Vec<(RecordId, String)> {
    let app = Router::new().route("/", routing::post(async || "ok")).layer(IdempotencyLayer::new(once.clone()));
    let token = "eyJhbGciOiJub25lIn0.eyJpc3MiOiJnYXRlIiwic3ViIjoiYW5uIiwiaWF0IjoxfQ.";
    let requests = [
        ("token", post("/").header("x-jwt-assertion", token)),
        ("certificate", post("/").header("x-forwarded-client-cert", "By=spiffe://app;Hash=01;URI=spiffe://gate")),
        ("shop", post("/").header("x-shop-id", "tea").header("x-functions-key", "k")),
        ("network", post("/").header("x-geoip-org", "isp").header("x-user-timezone", "UTC")),
    ];
    let mut answers = Vec::new();
    for (key, call) in requests {
        answers.push((RecordId::new(Namespace::Layer, None, key), format!("{:?}", call.key(key).to(&app).await)));
    }
    answers
}

/// The entries that `calls` leave, a line each.
async fn written(builder: OnceBuilder, calls: impl AsyncFn(&Once) -> Vec<(RecordId, String)>) -> String {
    let (once, mut text) = (builder.build().unwrap(), String::new());
    for (id, _) in calls(&once).await {
        let Some(Entry { fingerprint, state: State::Completed(record), .. }) = once.inspect(id).await.unwrap() else {
            panic!("{id}")
        };
        writeln!(text, "{id} {fingerprint} {}", hex::encode(record)).unwrap();
    }
    text
}

/// Loads a golden file into a store, and checks that `calls` replay from it without running.
async fn assert_reads(
    name: &str,
    builder: OnceBuilder,
    replays: usize,
    calls: impl AsyncFn(&Once) -> Vec<(RecordId, String)>,
) {
    let store = MemoryStore::new();
    for line in read(name).lines() {
        let [id, fingerprint, record] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let fingerprint = Fingerprint::from_bytes(hex::FromHex::from_hex(fingerprint).unwrap());
        Planted::new(id.parse().unwrap(), fingerprint).completed(&store, &hex::decode(record).unwrap()).await;
    }
    let (events, fresh) = (once_tests::Events::default(), Once::builder().build().unwrap());
    let reader = builder.store(store).observer(events.clone()).build().unwrap();
    calls(&fresh).await;
    assert_eq!(calls(&reader).await, calls(&fresh).await, "{name}");
    assert_eq!((events.count("acquired"), events.count("replayed")), (0, replays), "{name}");
}

type WithSomeNull = ([Option<Option<u8>>; 3], Result<Host, ()>);
const WITH_SOME_NULL: WithSomeNull = ([None, Some(None), Some(Some(7))], Ok(READY));

fn by_content() -> OnceBuilder {
    Once::builder().compare(Compare::Content)
}

#[tokio::test]
async fn reads_version_1() {
    for builder in [Once::builder, by_content] {
        assert_reads("v1/records.txt", builder(), 6, calls).await;
        assert_reads("v1/layer.txt", builder(), 1, layer_calls).await;
        assert_reads("v1/changed.txt", builder(), 4, changed_calls).await;
    }
}

#[tokio::test]
async fn reads_version_2() {
    for builder in [Once::builder, by_content] {
        assert_reads("v2/callers.txt", builder(), 5, caller_calls).await;
    }
    assert_reads("v2/changed.txt", by_content(), 4, changed_calls).await;
    let stored = hex::decode(read("v2/readable.txt").trim()).unwrap();
    assert_eq!(Codec::<Host>::decode(&MessagePack, &stored).unwrap(), READY);
}

#[tokio::test]
async fn reads_version_3() {
    for builder in [Once::builder, by_content] {
        assert_reads("v3/records.txt", builder(), 6, calls).await;
        assert_reads("v3/callers.txt", builder(), 5, caller_calls).await;
        assert_reads("v3/gateways.txt", builder(), 4, gateway_calls).await;
    }
    assert_reads("v3/content.txt", by_content(), 4, changed_calls).await;
    let stored = hex::decode(read("v3/explicit_some.txt").trim()).unwrap();
    assert_eq!(Codec::<WithSomeNull>::decode(&MessagePack, &stored).unwrap(), WITH_SOME_NULL);
}

#[tokio::test]
async fn reads_version_4() {
    for builder in [Once::builder, by_content] {
        assert_reads("v4/records.txt", builder(), 6, calls).await;
        assert_reads("v4/callers.txt", builder(), 5, caller_calls).await;
        assert_reads("v4/gateways.txt", builder(), 4, gateway_calls).await;
    }
    assert_reads("v4/content.txt", by_content(), 4, changed_calls).await;
}

#[tokio::test]
async fn writes_version_4() {
    assert_golden("v4/records.txt", &written(Once::builder(), calls).await);
    assert_golden("v4/callers.txt", &written(Once::builder(), caller_calls).await);
    assert_golden("v4/gateways.txt", &written(Once::builder(), gateway_calls).await);
    assert_golden("v4/content.txt", &written(by_content(), changed_calls).await);
    assert_golden("v3/explicit_some.txt", &(hex::encode(MessagePack.encode(&WITH_SOME_NULL).unwrap()) + "\n"));
    assert_golden("v2/readable.txt", &(hex::encode(MessagePack.encode(&READY).unwrap()) + "\n"));
}

#[tokio::test]
async fn schemas() {
    let schemas = [
        ("v4/postgres", PostgresStore::new(sqlx::Pool::connect_lazy("postgres://127.0.0.1").unwrap()).schema()),
        ("v3/mysql", MySqlStore::new(sqlx::Pool::connect_lazy("mysql://127.0.0.1").unwrap()).schema()),
        ("v3/sqlite", SqliteStore::new(sqlx::Pool::connect_lazy("sqlite::memory:").unwrap()).schema()),
    ];
    for (database, schema) in schemas {
        assert_golden(&format!("{database}.sql"), &schema);
    }
}

#[tokio::test]
async fn the_status_of_an_unfinished_key() {
    let (store, hour) = (MemoryStore::new(), crate::HOUR);
    let once =
        Once::builder().store(store.clone()).on_interrupt(once::OnInterrupt::Hold).ttl(hour).resume_within(hour * 2);
    let key = crate::steps::Key::new(once.build());
    for _ in 0..3 {
        key.fail_after(once::step("a", async |_| Ok(1))).await;
    }
    let row = store.read(&key.id).await.unwrap().unwrap().found.row;
    assert_golden(
        "v3/status.txt",
        &(hex::encode(row.status).replacen(&hex::encode(row.owner.as_bytes()), " OWNER ", 1) + "\n"),
    );
}
