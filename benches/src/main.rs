//! The benchmarks. Each checks how often its handler ran, and prints a Markdown table.

mod arms;
mod backlog;
mod compare;
mod executor;
mod fan_out;
mod footprint;
mod in_process;
mod jobs;
mod operator;
mod over_http;
mod parked;
mod redis_floor;
mod steps;
mod transaction;
mod workload;

use clap::{Parser, Subcommand};

use self::arms::Arm;

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    benchmark: Option<Benchmark>,
}

#[derive(Subcommand)]
enum Benchmark {
    /// First calls, replays and keyless requests, in process
    Requests,
    /// A request's cost at a million keys against 100,000
    Scale,
    /// Resident bytes for each stored key
    Memory,
    /// Time and memory for bodies of 1 to 10 MiB
    Bodies,
    /// What `compare = "content"` costs, for 1 KiB and 1 MiB of JSON
    Compare,
    /// The memory store, under wrk
    Http,
    /// The Redis store, under wrk
    Redis,
    /// The executor on Redis beside a bare `SET NX` and one script
    RedisFloor { callers: Vec<usize> },
    /// The PostgreSQL store, under wrk
    Postgres,
    /// The executor on PostgreSQL beside dbos, with 1, 16 and 64 callers, or as many as given
    Executor { callers: Vec<usize> },
    /// `transaction` on PostgreSQL beside the code that it replaces, with sqlx and tokio-postgres
    Transaction { callers: Vec<usize> },
    /// The executor on PostgreSQL with an empty table, 10,000 rows and a million
    TableSize,
    /// Three steps on PostgreSQL beside dbos, and 10 to 1,000 steps
    Steps,
    /// Two instances that finish 10,000 and 100,000 abandoned keys
    Backlog,
    /// Empty jobs on PostgreSQL beside River
    Jobs,
    /// One job that saves 10,000 and 100,000 jobs, and whose worker is killed halfway
    FanOut,
    /// Listing 100 unfinished keys among a million, and recovering one behind a million parked ones
    Listing,
    /// What sealing a record costs
    Encryption,
    /// Five minutes of steady load with a short TTL
    Soak,
    #[command(hide = true)]
    Serve { arm: Arm, url: Option<String> },
    #[command(hide = true)]
    Fill { arm: Arm },
    #[command(hide = true)]
    Upload { mib: usize },
    #[command(hide = true)]
    Recover { url: String, table: String },
    #[command(hide = true)]
    Work { url: String },
}

fn main() {
    use Benchmark::*;
    let all = || {
        vec![
            Soak,
            Requests,
            Scale,
            Memory,
            Bodies,
            Compare,
            Http,
            Redis,
            RedisFloor { callers: vec![] },
            Postgres,
            Executor { callers: vec![] },
            Transaction { callers: vec![] },
            TableSize,
            Steps,
            Backlog,
            Jobs,
            FanOut,
            Listing,
            Encryption,
        ]
    };
    for benchmark in Arguments::parse().benchmark.map_or_else(all, |one| vec![one]) {
        match benchmark {
            Requests => in_process::requests(),
            Scale => in_process::scale(),
            Memory => footprint::per_key(),
            Bodies => footprint::bodies(),
            Compare => one_thread().block_on(compare::replays()),
            Soak => one_thread().block_on(footprint::soak()),
            Http => one_thread().block_on(over_http::memory()),
            Redis => one_thread().block_on(over_http::redis()),
            RedisFloor { callers } => two_workers().block_on(redis_floor::beside_the_floor(callers)),
            Postgres => one_thread().block_on(over_http::postgres()),
            Executor { callers } => two_workers().block_on(executor::beside_dbos(callers)),
            Transaction { callers } => two_workers().block_on(transaction::beside_hand_written(callers)),
            Backlog => two_workers().block_on(backlog::clear()),
            Jobs => two_workers().block_on(jobs::beside_river()),
            FanOut => one_thread().block_on(fan_out::killed_halfway()),
            Work { url } => two_workers().block_on(fan_out::work(&url)),
            Recover { url, table } => one_thread().block_on(backlog::recover(&url, &table)),
            TableSize => two_workers().block_on(executor::table_sizes()),
            Steps => two_workers().block_on(steps::beside_dbos()),
            Listing => {
                one_thread().block_on(operator::listing());
                two_workers().block_on(parked::behind_parked_keys());
            }
            Encryption => one_thread().block_on(operator::encryption()),
            Serve { arm, url } => one_thread().block_on(over_http::serve(arm, url)),
            Fill { arm } => one_thread().block_on(footprint::fill(arm)),
            Upload { mib } => one_thread().block_on(footprint::upload(mib)),
        }
    }
}

fn one_thread() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn two_workers() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// This program again, for what needs a process to itself.
fn subprocess<'a>(arguments: impl IntoIterator<Item = &'a str>) -> std::process::Command {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args(arguments);
    command
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median, and in brackets the lower and upper quartiles.
fn spread(values: impl IntoIterator<Item = f64>) -> String {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let [low, middle, high] = [1, 2, 3].map(|quarters| values[values.len() * quarters / 4]);
    format!("{middle:.2} ({low:.2}–{high:.2})")
}

fn table(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
