//! The flood test: clients send `background` requests faster than they can be run, to a server with little memory.
//! It is killed halfway, and started again. `scripts/load-test` runs it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::{Json, Router, http::StatusCode, routing};
use clap::Parser;
use futures_util::future::{join, join_all};
use once::{BoxError, idempotent, step_in_transaction};
use once_tests::{Kind, Opened, Process, Server, post};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use tokio::time::{Instant, sleep};

const CLIENTS: i64 = 64;
const INPUT_BYTES: usize = 50_000;
const MEMORY_CAP: usize = 512 << 20;
/// The allocator and the connections' buffers may still grow by this much once the server is warm.
const SLACK: usize = 24 << 20;

#[derive(Parser)]
struct Arguments {
    /// How long the flood lasts
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Be the server, on this store
    #[arg(long, hide = true)]
    serve: Option<String>,
    /// How many jobs the server runs at a time
    #[arg(long, hide = true, default_value_t = 2)]
    slots: usize,
}

#[derive(Serialize, Deserialize)]
struct Job {
    number: i64,
    text: String,
}

#[idempotent(name = "job", background)]
async fn job(Json(job): Json<Job>) -> Result<(), StatusCode> {
    let insert = async |tx: &mut PgConnection| {
        let query = sqlx::query("INSERT INTO done VALUES ($1, $2)").bind(job.number).bind(job.text.len() as i64);
        Ok::<_, BoxError>(query.execute(tx).await.map(drop)?)
    };
    step_in_transaction("insert", insert).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

async fn serve(url: &str, slots: usize) -> anyhow::Result<()> {
    let once = Opened::new(url, 20).await.builder().lease(Duration::from_secs(5)).build()?;
    once.install()?;
    once.recovery().concurrency(slots).start()?;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, Router::new().route("/", routing::post(job))).await?)
}

fn start(url: &str, slots: &str) -> anyhow::Result<(Process, SocketAddr)> {
    let mut command = Command::new("prlimit");
    command.arg(format!("--data={MEMORY_CAP}")).arg(std::env::current_exe()?);
    Ok(Process::serve(command.args(["--serve", url, "--slots", slots])))
}

fn resident_bytes(server: &Process) -> anyhow::Result<usize> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id()))?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(kibibytes.context("the server has died")?.parse::<usize>()? << 10)
}

/// Sends until the server has gone, and returns the numbers of the jobs that got a 202.
async fn client(address: SocketAddr, numbers: impl Iterator<Item = i64>) -> Vec<i64> {
    // Random, so that the database cannot compress it.
    let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(INPUT_BYTES).collect();
    let mut accepted = Vec::new();
    for number in numbers {
        let request = post("/").key(number.to_string()).json(format!(r#"{{"number":{number},"text":"{text}"}}"#));
        let Ok(answer) = request.try_to(address).await else { break };
        accepted.extend((answer.status == 202).then_some(number));
    }
    accepted
}

/// Floods a new server for `time`, and kills it while requests are in flight.
async fn flood(url: &str, first_number: i64, time: Duration) -> anyhow::Result<Vec<i64>> {
    let (mut server, address) = start(url, "2")?;
    let numbers = |client| (first_number + client..).step_by(CLIENTS as usize);
    let clients = join_all((0..CLIENTS).map(|at| client(address, numbers(at))));
    let watch = async move {
        let mut samples = Vec::new();
        for _ in 0..3 {
            sleep(time / 3).await;
            samples.push(resident_bytes(&server));
        }
        server.kill();
        samples.into_iter().collect::<anyhow::Result<Vec<_>>>()
    };
    let (accepted, samples) = join(clients, watch).await;
    let (accepted, samples) = (accepted.concat(), samples?);
    let mebibytes: Vec<_> = samples.iter().map(|bytes| bytes >> 20).collect();
    println!("{} jobs accepted in {time:?}; resident MiB after each third: {mebibytes:?}", accepted.len());
    ensure!(samples[2] <= samples[0] + SLACK, "the server's memory grows");
    Ok(accepted)
}

async fn count(pool: &PgPool, query: &'static str) -> anyhow::Result<i64> {
    Ok(sqlx::query_scalar(query).fetch_one(pool).await?)
}

async fn run(seconds: u64) -> anyhow::Result<()> {
    const UNFINISHED: &str = "SELECT count(*) FROM once_records WHERE record IS NULL";
    let database = Server::start(Kind::Postgres).await;
    let url = database.url();
    let pool = PgPool::connect(&url).await?;
    sqlx::raw_sql("CREATE TABLE done (number BIGINT, bytes BIGINT)").execute(&pool).await?;
    let half = Duration::from_secs(seconds) / 2;
    let accepted = [flood(&url, 0, half).await?, flood(&url, 1 << 32, half).await?].concat();

    let mut left = count(&pool, UNFINISHED).await?;
    println!("{left} jobs are unfinished");
    ensure!(left > CLIENTS, "the flood left no queue");
    let _server = start(&url, "16")?;
    let mut progress_at = Instant::now();
    while left > 0 {
        ensure!(progress_at.elapsed() < once_tests::PATIENCE, "{left} jobs are stuck");
        sleep(Duration::from_millis(500)).await;
        let now_left = count(&pool, UNFINISHED).await?;
        if std::mem::replace(&mut left, now_left) > now_left {
            progress_at = Instant::now();
        }
    }

    let whole = sqlx::query_scalar("SELECT number FROM done WHERE bytes = $1").bind(INPUT_BYTES as i64);
    let done: Vec<i64> = whole.fetch_all(&pool).await?;
    let distinct: HashSet<_> = done.iter().collect();
    let never_run = accepted.iter().filter(|number| !distinct.contains(number)).count();
    let run_twice = done.len() - distinct.len();
    println!("{} jobs got a 202; {never_run} never ran, and {run_twice} ran twice", accepted.len());
    ensure!(never_run == 0 && run_twice == 0, "a job did not run exactly once");
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Arguments::parse() {
        Arguments { serve: Some(url), slots, .. } => serve(&url, slots).await,
        Arguments { seconds, .. } => run(seconds).await,
    }
}
