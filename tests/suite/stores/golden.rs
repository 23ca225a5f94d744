//! Format version 1. A release must read what an earlier one stored, so these files never change.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use axum::http::StatusCode;
use axum::{Extension, Json, Router, routing};
use once::store::{Claim, Entry, MemoryStore, MySqlStore, Owner, PostgresStore, RedisStore, SqliteStore, State, Store};
use once::{Fingerprint, Namespace, Once, RecordId, idempotent};
use once_tests::{Call, Kind, Opened, Server, Sql, on_stores, post, with_store};
use serde::Serialize;

use crate::HOUR;
use crate::functions::PayError;

fn read(name: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/v1").join(name)).unwrap_or_default()
}

#[track_caller]
fn assert_golden(name: &str, found: &str) {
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
    assert_golden("ids.txt", &text);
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
    assert_golden("values.txt", &text);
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

#[tokio::test]
async fn records_are_written_as_pinned_and_pinned_records_replay() {
    let writer = Once::builder().build().unwrap();
    let mut text = String::new();
    for (id, _) in calls(&writer).await {
        let Some(Entry { fingerprint, state: State::Completed(record), .. }) = writer.inspect(id).await.unwrap() else {
            panic!("{id}")
        };
        writeln!(text, "{id} {fingerprint} {}", hex::encode(record)).unwrap();
    }
    assert_golden("records.txt", &text);

    let store = MemoryStore::new();
    for line in read("records.txt").lines() {
        let [id, fingerprint, record] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let claim = Claim::new(
            id.parse().unwrap(),
            Fingerprint::from_bytes(hex::FromHex::from_hex(fingerprint).unwrap()),
            HOUR,
            HOUR,
        );
        store.claim(&claim).await.and(store.complete(&claim, &hex::decode(record).unwrap()).await).unwrap();
    }
    let events = once_tests::Events::default();
    let reader = Once::builder().store(store).observer(events.clone()).build().unwrap();
    assert_eq!(calls(&reader).await, calls(&writer).await);
    assert_eq!((events.count("acquired"), events.count("replayed")), (0, 6));
}

#[tokio::test]
async fn schemas() {
    assert_golden(
        "postgres.sql",
        &PostgresStore::new(sqlx::Pool::connect_lazy("postgres://127.0.0.1").unwrap()).schema(),
    );
    assert_golden("mysql.sql", &MySqlStore::new(sqlx::Pool::connect_lazy("mysql://127.0.0.1").unwrap()).schema());
    assert_golden("sqlite.sql", &SqliteStore::new(sqlx::Pool::connect_lazy("sqlite::memory:").unwrap()).schema());
}

fn fixed_claim() -> Claim {
    let mut claim = Claim::new(RecordId::from_bytes([b'i'; 32]), Fingerprint::from_bytes([b'f'; 32]), HOUR, HOUR);
    claim.owner = Owner::from_bytes([b'o'; 16]);
    claim
}

on_stores! {
    redis_values: redis;
    rows_count_milliseconds_since_1970: postgres, mysql, sqlite;
}

async fn redis_values(kind: Kind) {
    let (server, claim) = (Server::start(kind).await, fixed_claim());
    let (store, key) = (RedisStore::connect(&server.url()).await.unwrap(), format!("once:{}", claim.id));
    let value = async || server.tell_redis(&format!("GET {key}")).await.concat().escape_debug().to_string();
    store.claim(&claim).await.unwrap();
    let running = value().await;
    store.complete(&claim, b"record").await.unwrap();
    assert_golden("redis.txt", &format!("{key}\n{running}\n{}\n", value().await));
}

async fn rows_count_milliseconds_since_1970(kind: Kind) {
    let (server, claim) = (Server::start(kind).await, fixed_claim());
    let sql = Sql::connect(&server.url()).await;
    sql.run(&read(&format!("{kind:?}.sql").to_lowercase())).await;
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let before = now();
    with_store!(Opened::unmigrated(&server.url(), 1).await, |store| store.claim(&claim).await.unwrap());
    for column in ["lease_until - 3600000", "expires_at - 7200000"] {
        assert!((before - 1..=now() + 1).contains(&sql.number(&format!("SELECT {column} FROM once_records")).await));
    }
}
