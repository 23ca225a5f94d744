//! Runs every example, and checks that it does what its hint says.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::Arc;

use once_rig::{Kind, Process, Server, eventually, post};
use serde_json::json;
use tokio::sync::Notify;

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

#[tokio::test]
async fn at_its_signal_a_server_stops_accepting_and_finishes_the_work_in_hand() {
    let [begun, may_end] = [(); 2].map(|()| Arc::new(Notify::new()));
    let gates = (begun.clone(), may_end.clone());
    let handler = async move || {
        gates.0.notify_one();
        gates.1.notified().await;
        "done"
    };
    let once = once::Once::builder().build().unwrap();
    let app = axum::Router::new().route("/", axum::routing::post(handler));
    let app = app.layer(once::IdempotencyLayer::new(once.clone()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let clients = async {
        let first = post("/").key("k").spawn(address);
        let is_refused = async || tokio::net::TcpStream::connect(address).await.is_err().then_some(());
        eventually("it stops accepting", is_refused).await;
        may_end.notify_one();
        first.await.unwrap().assert_ran("done");
    };
    tokio::join!(once_examples::serve_until(listener, app, &once, begun.notified()), clients).0.unwrap();
}

#[test]
fn worker() {
    let output = String::from_utf8(Command::new(env!("CARGO_BIN_EXE_worker")).output().unwrap().stdout).unwrap();
    let acknowledged: Vec<_> = output.lines().filter(|line| line.contains("acknowledged")).collect();
    assert_eq!((output.matches("collects").count(), &acknowledged[..2]), (2, &acknowledged[2..]));
}

#[test]
fn after_sigterm_the_worker_finishes_its_order_and_requeues_the_rest() {
    let mut worker = Command::new(env!("CARGO_BIN_EXE_worker")).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(worker.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().contains("collects"));
    Command::new("sh").args(["-c", &format!("kill {}", worker.id())]).status().unwrap();
    let endings: Vec<_> = lines.map(|line| line.split([':', ',']).nth(1).unwrap().trim().to_owned()).collect();
    assert_eq!(endings, ["acknowledged", "requeued", "acknowledged", "requeued"]);
    assert!(worker.wait().unwrap().success());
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

#[tokio::test]
async fn checkout_refunds_on_its_last_attempt_even_across_a_deploy() {
    let directory = tempfile::tempdir().unwrap();
    let deploy = || start(env!("CARGO_BIN_EXE_checkout"), None, directory.path());
    let buy = |key, item, amount| post("/checkout").key(key).json(json!({ "item": item, "amount": amount }));
    let (mut server, address) = deploy();
    let receipt = buy("one", "tea", 100).to(address).await;
    buy("one", "tea", 100).to(address).await.assert_replay(receipt.text());
    assert_eq!(buy("two", "tea", 5000).to(address).await.status, 402);
    assert_eq!(buy("three", "piano", 900).to(address).await.status, 502);
    assert!(server.terminate());

    let (_server, address) = deploy();
    let statement = async || post("/bank").method("GET").to(address).await.json();
    eventually("recovery refunds", async || statement().await.get(2).cloned()).await;
    let late_retry = async || Some(buy("three", "piano", 900).to(address).await).filter(|answer| answer.status != 409);
    let answer = eventually("the key is complete", late_retry).await;
    assert!(answer.status == 410 && answer.replayed());
    assert_eq!(statement().await, json!(["charged 100 for order 1", "charged 900 for order 3", "refunded ch_2"]));
}

#[test]
fn the_checkout_demo_finishes_its_order_with_one_charge() {
    let output = Command::new(env!("CARGO_BIN_EXE_checkout")).arg("--demo").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let states: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("  order: ")).collect();
    let bank = r#"bank: ["charged 100 for order 1"]"#;
    assert_eq!(states, [format!("pending; {bank}"), format!("sent; {bank}")], "{output:?}");
}
