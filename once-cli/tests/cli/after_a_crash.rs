//! A server is killed in the middle of two requests, and the binary alone settles both.

use std::io::Write;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::{Router, routing};
use once::{Error, Keyring, idempotent};
use once_tests::{Kind, Opened, Process, Server, eventually, on_stores, post};
use serde_json::json;

use crate::Cli;

const KEY: [u8; 32] = [7; 32];

on_stores! {
    a_held_payment_and_a_step_are_found_and_settled: redis, cluster, postgres, pgbouncer, mysql, sqlite;
}

/// Notes an effect in the file `log`. With `x-hang` it never returns.
async fn effect(log: &str, headers: &HeaderMap, name: &str) -> Result<String, Error> {
    std::fs::File::options().append(true).open(log).unwrap().write_all(format!("{name} ").as_bytes()).unwrap();
    if headers.get("x-hang").is_some_and(|step| step == name) {
        std::future::pending::<()>().await;
    }
    Ok(format!("own {name}"))
}

#[idempotent(on_interrupt = "hold")]
async fn pay(State(log): State<String>, headers: HeaderMap) -> Result<String, Error> {
    effect(&log, &headers, "payment").await
}

#[idempotent]
async fn checkout(State(log): State<String>, headers: HeaderMap) -> Result<String, Error> {
    let charge = once::step("charge", async |_| effect(&log, &headers, "charge").await).await?;
    let mail = once::step_at_most_once("mail", async |_| effect(&log, &headers, "mail").await).await?;
    Ok(format!("{charge}, {mail}"))
}

/// The server is this test program again, so that the package has no second binary to install.
fn start_shop(url: &str, log: &std::path::Path) -> (Process, SocketAddr) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", "after_a_crash::the_shop_serves", "--nocapture"])
        .env("SHOP_STORE", url)
        .env("SHOP_LOG", log);
    Process::serve(&mut command)
}

#[tokio::test]
async fn the_shop_serves() {
    let (own_log, own_store) = (tempfile::NamedTempFile::new().unwrap(), Server::start(Kind::Sqlite).await);
    let started_by_a_test = std::env::var("SHOP_STORE").ok().zip(std::env::var("SHOP_LOG").ok());
    let (url, log) = started_by_a_test.clone().unwrap_or((own_store.url(), own_log.path().display().to_string()));
    let once = Opened::new(&url, 4).await.builder().lease(Duration::from_secs(1)).encryption(Keyring::new(KEY));
    let app = Router::new().route("/pay", routing::post(pay)).route("/checkout", routing::post(checkout));
    let app = app.layer(axum::Extension(once.build().unwrap())).with_state(log);
    if started_by_a_test.is_none() {
        return post("/checkout").key("k").to(&app).await.assert_ran("own charge, own mail");
    }
    drop((own_log, own_store));
    println!("listening on http://{}", once_tests::serve(&app).await);
    std::future::pending().await
}

async fn a_held_payment_and_a_step_are_found_and_settled(kind: Kind) {
    let (server, log) = (Server::start(kind).await, tempfile::NamedTempFile::new().unwrap());
    let effects = || std::fs::read_to_string(log.path()).unwrap();
    let (mut dying, address) = start_shop(&server.url(), log.path());
    let (_survivor, other) = start_shop(&server.url(), log.path());
    for (path, step) in [("/pay", "payment"), ("/checkout", "mail")] {
        let call = post(path).key(path).header("x-hang", step).try_to(address);
        tokio::spawn(async { call.await.is_ok() });
        eventually("the effect has happened", async || effects().contains(step).then_some(())).await;
    }
    dying.kill();

    let cli = Cli { keyring: hex::encode(KEY), ..Cli::new(&server.url()) };
    let interrupted =
        async || Some(cli.json("unfinished")).filter(|keys| keys.iter().all(|key| key["state"] == "interrupted"));
    let mut keys = eventually("the leases have lapsed", interrupted).await;
    keys.sort_by_key(|key| key["operation"].to_string());
    let [steps, payment] = &keys[..] else { panic!("{keys:?}") };
    assert_eq!((&payment["operation"], &payment["attempts"]), (&json!("POST /pay"), &json!(1)));
    assert_eq!((&steps["steps"][1]["name"], &steps["steps"][1]["state"]), (&json!("mail"), &json!("outcome_unknown")));
    assert!(
        cli.run("unfinished").contains("1 saved, mail: outcome_unknown")
            && cli.json("unfinished --older-than 1h").is_empty()
    );

    let retry = |path| post(path).key(path).to(other);
    for (path, key) in [("/pay", payment), ("/checkout", steps)] {
        assert_eq!(retry(path).await.json()["instance"], key["id"]);
    }
    let [steps, payment] = [steps, payment].map(|key| key["id"].as_str().unwrap());
    cli.run(&format!(r#"resolve|{payment}|--status|201|--header|Location: /7|--body|{{"id": 7}}|--yes"#));
    cli.run(&format!(r#"resolve {steps} --step mail --value "settled" --yes"#));

    let paid = retry("/pay").await;
    assert_eq!((paid.status, paid.json(), paid.replayed()), (201, json!({ "id": 7 }), true));
    assert!(paid.headers["location"] == "/7" && paid.headers["content-type"] == "application/json");
    retry("/checkout").await.assert_ran("own charge, settled");
    assert_eq!((effects().as_str(), cli.run("unfinished").as_str()), ("payment charge mail ", "no unfinished keys\n"));
    assert_eq!(cli.json("sweep"), [json!({ "swept": 0 })]);
    cli.run("migrate");
    assert!(cli.answering("check", "").code <= 1);
}
