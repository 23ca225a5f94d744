//! The crash test: clients make transfers and retry until answered, while two servers are killed
//! at random moments, and PostgreSQL now and then. Run it with `scripts/crash-test`.

mod audit;
mod bank;

use std::net::SocketAddr;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::Parser;
use once_tests::{Answer, Kind, PATIENCE, Process, Server, Sql, post};

use self::bank::Transfer;

const CLIENTS: usize = 8;
const KILLS_PER_DATABASE_CRASH: u64 = 50;

#[derive(Parser)]
struct Arguments {
    /// The least number of transfers
    #[arg(long, default_value_t = 10_000)]
    transfers: u64,
    /// The least number of kills
    #[arg(long, default_value_t = 1000)]
    kills: u64,
    /// Draws the transfers, the victims and the pauses
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Use a lease instead. The run then passes only if it finds duplicates
    #[arg(long)]
    without_transaction: bool,
    /// Be one of the servers, on this database
    #[arg(long, hide = true)]
    serve: Option<String>,
}

#[derive(Default)]
struct Shared {
    servers: Mutex<[Option<SocketAddr>; 2]>,
    begun: AtomicU64,
    retries: AtomicU64,
    done: AtomicBool,
}

impl Shared {
    async fn send(&self, transfer: &Transfer, random: &mut fastrand::Rng) -> Answer {
        let started = Instant::now();
        loop {
            let address = self.servers.lock().unwrap()[random.usize(..2)];
            let call = post("/transfers").key(transfer.number.to_string()).json(serde_json::json!(transfer));
            if let Some(address) = address {
                match call.try_to(address).await {
                    Ok(answer) if answer.status != 409 && answer.status < 500 => return answer,
                    _ => self.retries.fetch_add(1, SeqCst),
                };
            }
            assert!(started.elapsed() < PATIENCE, "transfer {} is stuck", transfer.number);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Each transfer, with its first answer and the answer to one more retry.
    async fn client(self: Arc<Self>, mut random: fastrand::Rng) -> Vec<(Transfer, [Answer; 2])> {
        let mut history = Vec::new();
        while !self.done.load(SeqCst) {
            let transfer = Transfer::draw(self.begun.fetch_add(1, SeqCst), &mut random);
            let answers = [self.send(&transfer, &mut random).await, self.send(&transfer, &mut random).await];
            history.push((transfer, answers));
        }
        history
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let arguments = Arguments::parse();
    if let Some(url) = &arguments.serve {
        return bank::serve(url, arguments.without_transaction).await.map(|()| ExitCode::SUCCESS);
    }
    let (mut database, shared) = (Server::start(Kind::Postgres).await, Arc::new(Shared::default()));
    Sql::connect(&database.url()).await.run(&bank::schema()).await;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--serve", &database.url()]).args(arguments.without_transaction.then_some("--without-transaction"));
    let mut start = |slot: usize| {
        let (process, address) = Process::serve(&mut command);
        shared.servers.lock().unwrap()[slot] = Some(address);
        process
    };
    let mut servers = [start(0), start(1)];

    let (mut random, started, mut kills) = (fastrand::Rng::with_seed(arguments.seed), Instant::now(), 0);
    let clients: Vec<_> = (0..CLIENTS).map(|_| tokio::spawn(shared.clone().client(random.fork()))).collect();
    while (kills < arguments.kills || shared.begun.load(SeqCst) < arguments.transfers)
        && !clients.iter().any(|client| client.is_finished())
    {
        tokio::time::sleep(Duration::from_micros(random.u64(10_000..150_000))).await;
        let victim = random.usize(..2);
        shared.servers.lock().unwrap()[victim] = None;
        servers[victim].kill();
        servers[victim] = start(victim);
        kills += 1;
        if kills % KILLS_PER_DATABASE_CRASH == 0 {
            tokio::time::sleep(Duration::from_micros(random.u64(10_000..150_000))).await;
            database.restart().await;
        }
    }
    shared.done.store(true, SeqCst);
    let history: Vec<_> = futures_util::future::try_join_all(clients).await?.into_iter().flatten().collect();

    let (crashes, retries) = (kills / KILLS_PER_DATABASE_CRASH, shared.retries.load(SeqCst));
    println!(
        "{} transfers, {kills} kills, {crashes} database crashes, {retries} retries, {:.0?}",
        history.len(),
        started.elapsed()
    );
    let findings = audit::audit(&database.url(), &history).await?;
    println!("{findings:#?}");
    let passed =
        if arguments.without_transaction { findings.duplicated > 0 } else { findings == audit::Findings::default() };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
