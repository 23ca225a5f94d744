//! Runs every example, and checks that it does what its hint says.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use once_rig::{Kind, Process, Server, eventually, post};
use serde_json::json;

fn start(program: &str, argument: Option<&str>, directory: &std::path::Path) -> (Process, SocketAddr) {
    Process::serve(Command::new(program).args(argument).env("PORT", "0").current_dir(directory))
}

macro_rules! example {
    ($name:literal) => {
        start(env!(concat!("CARGO_BIN_EXE_", $name)), None, ".".as_ref())
    };
}

#[tokio::test]
async fn payments() {
    let (_server, address) = example!("payments");
    let pay = |key, amount| post("/charges").key(key).json(json!({ "amount": amount })).to(address);
    pay("one", 100).await.assert_ran(r#"{"id":1,"amount":100}"#);
    pay("one", 100).await.assert_replay(r#"{"id":1,"amount":100}"#);
    pay("one", 999).await.assert_problem(422, "idempotency_key_conflict");
    pay("two", 100).await.assert_ran(r#"{"id":2,"amount":100}"#);
}

#[test]
fn worker() {
    let output = String::from_utf8(Command::new(env!("CARGO_BIN_EXE_worker")).output().unwrap().stdout).unwrap();
    let acknowledged: Vec<_> = output.lines().filter(|line| line.contains("acknowledged")).collect();
    assert_eq!((output.matches("collects").count(), &acknowledged[..2]), (2, &acknowledged[2..]));
}

#[tokio::test]
async fn streaming() {
    let (_server, address) = example!("streaming");
    let call = |path| post(path).key(path).to(address);
    let export = call("/exports").await;
    call("/exports").await.assert_replay(export.text());
    let (one, other) = tokio::join!(call("/events"), call("/events"));
    assert!(one.text().starts_with("data: 1,") && other.text().starts_with("data: 1,") && one.body != other.body);
}

#[tokio::test]
async fn webhooks() {
    let (_server, address) = example!("webhooks");
    let signed = |path, body: serde_json::Value| {
        let mac = Hmac::<sha2::Sha256>::new_from_slice(b"example").unwrap().chain_update(body.to_string());
        post(path).header("x-signature", hex::encode(mac.finalize().into_bytes())).json(body)
    };
    let push = || signed("/push", json!({})).header("X-Delivery", "d").to(address);
    let first = push().await;
    push().await.assert_replay(first.text());

    let event = |attempt| json!({ "id": "evt_1", "invoice": "in_7", "attempt": attempt });
    let forged = async || post("/billing").header("x-signature", "00").json(event(1)).to(address).await.status;
    assert_eq!(forged().await, 401);
    // The sender gives up on each delivery after a second, so only a replay can be in time.
    let mut attempts = 0;
    let deliver = async || {
        attempts += 1;
        let answer = tokio::time::timeout(Duration::from_secs(1), signed("/billing", event(attempts)).to(address));
        answer.await.ok().filter(|answer| answer.status != 409)
    };
    let answer = eventually("a delivery is answered", deliver).await;
    assert!(answer.replayed() && answer.text().starts_with("sent receipt") && forged().await == 401);
}

#[tokio::test]
async fn envelope() {
    let (_server, address) = example!("envelope");
    assert_eq!(post("/reports/3").to(address).await.json()["error"]["code"], "IDEMPOTENCY_KEY_MISSING");
    post("/reports/3").key("a").to(address).await;
    assert_eq!(post("/reports/3").key("a").to(address).await.headers["x-idempotent-replayed"], "true");
    assert_eq!(
        post("/reports/999").key("b").to(address).await.json()["error"]["code"],
        "IDEMPOTENCY_RESPONSE_TOO_LARGE"
    );
}

async fn cluster(kind: Kind) {
    let store = Server::start(kind).await;
    let [one, other] = [(); 2].map(|()| start(env!("CARGO_BIN_EXE_cluster"), Some(&store.url()), ".".as_ref()));
    let first = post("/orders").key("k").to(one.1).await;
    post("/orders").key("k").to(other.1).await.assert_replay(first.text());
}

async fn ledger(url: Option<&str>) {
    let (directory, mut receipts) = (tempfile::tempdir().unwrap(), Vec::new());
    for _restart in 0..2 {
        let (_server, address) = start(env!("CARGO_BIN_EXE_ledger"), url, directory.path());
        let send = |key, to| {
            post("/transfers").key(key).json(json!({ "from": "checking", "to": to, "amount": 100 })).to(address)
        };
        receipts.push(send("one", "savings").await.json());
        assert_eq!(send("two", "nowhere").await.status, 404);
        assert_eq!(
            post("/accounts").method("GET").to(address).await.json(),
            json!({ "checking": 900, "savings": 100 })
        );
    }
    assert_eq!(receipts[0], receipts[1]);
}

#[tokio::test]
async fn cluster_and_ledger_on_sqlite() {
    cluster(Kind::Sqlite).await;
    ledger(None).await;
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn cluster_and_ledger_on_servers() {
    cluster(Kind::Redis).await;
    cluster(Kind::Postgres).await;
    ledger(Some(&Server::start(Kind::Postgres).await.url())).await;
}

#[test]
fn hello_is_the_readmes_first_example() {
    let (_, program) = include_str!("../src/bin/hello.rs").split_once("\n\n").unwrap();
    assert_eq!(include_str!("../../README.md").split("```").nth(1).unwrap(), format!("rust,no_run\n{program}"));
}

#[test]
#[ignore = "needs curl, Node and Stripe's SDK: run scripts/test-all"]
fn hello_charges_once_replays_and_refuses_a_reused_key_for_real_clients() {
    let (_server, address) = start(env!("CARGO_BIN_EXE_hello"), Some("127.0.0.1:0"), ".".as_ref());
    let run = |program, arguments: String| {
        let output = Command::new(program).args(arguments.split(' ')).env("no_proxy", "127.0.0.1").output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let curl =
        |amount| run("curl", format!("-s http://{address}/v1/charges -H Idempotency-Key:one -d amount={amount}"));
    let first = curl(100);
    assert!(
        first.contains(r#""amount":"100""#) && curl(100) == first && curl(999).contains("idempotency_key_conflict")
    );

    let with = |key, header| {
        run("curl", format!("-s http://{address}/v1/charges -H Idempotency-Key:{key} -H {header} -d amount=100"))
    };
    assert!(with("two", "X-Tenant-Id:a").contains("amount") && with("two", "X-Tenant-Id:b").contains("key_conflict"));
    let first = with("three", "X-Request-Id:a");
    assert!(first.contains("amount") && with("three", "X-Request-Id:b") == first);

    let output = run("node", format!("../tests/clients/reuse.cjs {}", address.port()));
    let [first, retry, reused] = output.lines().collect::<Vec<_>>()[..] else { panic!("{output}") };
    assert_eq!((first.len(), retry, reused), (36, first, "threw 422 idempotency_key_conflict"));
}

async fn checkout_on(url: Option<&str>) {
    let directory = tempfile::tempdir().unwrap();
    let (_server, address) = start(env!("CARGO_BIN_EXE_checkout"), url, directory.path());
    let buy = |key, item, amount| post("/checkout").key(key).json(json!({ "item": item, "amount": amount }));
    assert_eq!(buy("one", "tea", 100).header("x-fail", "1").to(address).await.status, 502);
    let receipt = buy("one", "tea", 100).to(address).await;
    buy("one", "tea", 100).to(address).await.assert_replay(receipt.text());
    for _ in 0..2 {
        assert_eq!(buy("two", "tea", 5000).to(address).await.status, 402);
        assert_eq!(buy("three", "teapot", 300).to(address).await.status, 410);
    }
    let statement = post("/bank").method("GET").to(address).await.json();
    assert_eq!(statement[0], format!("charged 100 for order {}", receipt.json()["order"]));
    assert_eq!((&statement[2], statement.get(3)), (&json!("refunded ch_2"), None));
}

#[tokio::test]
async fn checkout() {
    checkout_on(None).await;
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn checkout_on_postgres() {
    checkout_on(Some(&Server::start(Kind::Postgres).await.url())).await;
}
