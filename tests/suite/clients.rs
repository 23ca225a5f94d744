//! Real clients, with their own retry logic, behind a proxy that loses the first response.

use axum::extract::State;
use axum::{Extension, Form, Json, Router, routing};
use once::{Once, idempotent};
use once_tests::{Events, Proxy, Work, serve};
use serde_json::{Value, json};
use tokio::process::Command;

#[idempotent(require_key)]
async fn charge(State(work): State<Work>, Form(form): Form<Value>) -> Json<Value> {
    Json(
        json!({ "object": "charge", "id": format!("ch_{}_of_{}", work.run().await, form["amount"].as_str().unwrap()) }),
    )
}

async fn gets_its_answer_from_one_run(program: &str, arguments: impl Fn(u16) -> String) {
    let (work, events) = (Work::default(), Events::default());
    let once = Once::builder().observer(events.clone()).build().unwrap();
    let app = Router::new().route("/v1/charges", routing::post(charge)).layer(Extension(once)).with_state(work.clone());
    let proxy = Proxy::to(serve(&app).await).await;
    proxy.lose_reply_to(b"POST ");

    let mut client = Command::new(program);
    client
        .args(arguments(proxy.address.port()).split(' '))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .env("no_proxy", "127.0.0.1");
    let output = client.output().await.unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("ch_1_of_100"), "{output:?}");
    assert_eq!((work.runs(), events.count("replayed")), (1, 1));
}

#[tokio::test]
#[ignore = "needs Node and Stripe's SDK: run scripts/test-all"]
async fn stripe_node() {
    gets_its_answer_from_one_run("node", |port| format!("clients/pay.cjs {port}")).await;
}

#[tokio::test]
#[ignore = "needs Python and Stripe's SDK: run scripts/test-all"]
async fn stripe_python() {
    gets_its_answer_from_one_run("python3", |port| format!("clients/pay.py {port}")).await;
}

#[tokio::test]
#[ignore = "needs curl: run scripts/test-all"]
async fn curl_retry() {
    let arguments = |port| {
        format!("--retry 3 --retry-all-errors -H Idempotency-Key:k -d amount=100 http://127.0.0.1:{port}/v1/charges")
    };
    gets_its_answer_from_one_run("curl", arguments).await;
}
