//! First calls over loopback: wrk on one thread, against a server on one thread.

use std::net::SocketAddr;
use std::process::Command;

use once_rig::{Kind, Process, Server, post};

use crate::arms::Arm;
use crate::workload::{AUTHORIZATION, BODY, take_runs};
use crate::{median, spread, subprocess, table};

const ROUNDS: usize = 7;

pub async fn serve(arm: Arm, url: Option<String>) {
    let router =
        arm.build(url.as_deref()).await.router.route("/runs", axum::routing::post(async || take_runs().to_string()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    println!("listening on http://{}", listener.local_addr().unwrap());
    axum::serve(listener, router.into_make_service()).await.unwrap();
}

#[derive(Clone, Copy, Default)]
struct Measured {
    per_second: f64,
    p99_ms: f64,
}

async fn load(address: SocketAddr, connections: usize) -> Measured {
    let (script, prefix) = (concat!(env!("CARGO_MANIFEST_DIR"), "/first_calls.lua"), uuid::Uuid::new_v4().to_string());
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", "-d3s", &format!("-c{connections}"), "-s", script, &format!("http://{address}")]);
    let output =
        String::from_utf8(wrk.args(["--", &prefix[..24], &BODY, AUTHORIZATION]).output().unwrap().stdout).unwrap();
    let numbers: Vec<f64> =
        output.lines().last().unwrap().split_whitespace().map(|number| number.parse().unwrap()).collect();
    let [requests, micros, p99, failed] = numbers[..] else { panic!("{output}") };

    // wrk leaves up to one request unanswered on each connection.
    let runs: f64 = post("/runs").to(address).await.text().parse().unwrap();
    assert!(failed == 0.0 && (requests..=requests + connections as f64).contains(&runs), "{runs} runs\n{output}");
    Measured { per_second: requests / micros * 1e6, p99_ms: p99 / 1e3 }
}

/// Every turn has a new process, and a new store if `store` names one. Ratios are to the first arm.
async fn compare(title: &str, arms: &[Arm], store: Option<Kind>, connections: usize) {
    let mut rounds = vec![vec![Measured::default(); arms.len()]; ROUNDS];
    for (round, results) in rounds.iter_mut().enumerate() {
        for arm in (0..arms.len()).map(|turn| (turn + round) % arms.len()) {
            let server = if let Some(kind) = store { Some(Server::start(kind).await) } else { None };
            let (_process, address) =
                Process::serve(subprocess(["serve", &arms[arm].to_string()]).args(server.as_ref().map(Server::url)));
            results[arm] = load(address, connections).await;
        }
    }
    let title = format!("{title}, {connections} connections: medians of {ROUNDS} rounds of 3 s");
    table(&title, &["Arm", "First calls a second", &format!("× {}", arms[0]), "p99, ms"]);
    for (arm, name) in arms.iter().enumerate() {
        let rate = median(rounds.iter().map(|round| round[arm].per_second));
        let ratio = spread(rounds.iter().map(|round| round[arm].per_second / round[0].per_second));
        let p99 = median(rounds.iter().map(|round| round[arm].p99_ms));
        println!("| {name} | {rate:.0} | {ratio} | {p99:.2} |");
    }
}

pub async fn memory() {
    compare("HTTP, in memory", &[Arm::Bare, Arm::Attribute, Arm::Layer, Arm::Idempotent], None, 64).await;
}

pub async fn redis() {
    compare("HTTP, on Redis", &[Arm::Idempotent, Arm::Attribute, Arm::Layer], Some(Kind::Redis), 64).await;
}

pub async fn postgres() {
    compare("HTTP, on PostgreSQL", &[Arm::BareTransaction, Arm::Lease, Arm::Transaction], Some(Kind::Postgres), 16)
        .await;
}
