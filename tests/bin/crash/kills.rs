//! Clients that retry until they are answered, while their two servers are killed at random.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use once_tests::{Answer, PATIENCE, Process, Server, post};
use serde::Serialize;

use crate::Arguments;

const KILLS_PER_DATABASE_CRASH: u64 = 50;

/// Each request, with its first answer and the answer to one more retry.
pub type History<R> = Vec<(R, [Answer; 2])>;

#[derive(Default)]
struct Shared {
    servers: Mutex<[Option<SocketAddr>; 2]>,
    begun: AtomicU64,
    retries: AtomicU64,
    done: AtomicBool,
}

impl Shared {
    async fn send(&self, number: u64, body: &str, random: &mut Rng) -> Answer {
        let started = Instant::now();
        loop {
            let address = self.servers.lock().unwrap()[random.usize(..2)];
            if let Some(address) = address {
                match post("/").key(number.to_string()).json(body).try_to(address).await {
                    Ok(answer) if answer.status != 409 && answer.status < 500 => return answer,
                    _ => self.retries.fetch_add(1, SeqCst),
                };
            }
            assert!(started.elapsed() < PATIENCE, "request {number} is stuck");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    async fn client<R: Serialize>(self: Arc<Self>, mut random: Rng, draw: fn(u64, &mut Rng) -> R) -> History<R> {
        let mut history = Vec::new();
        while !self.done.load(SeqCst) {
            let number = self.begun.fetch_add(1, SeqCst);
            let request = draw(number, &mut random);
            let body = serde_json::to_string(&request).unwrap();
            let answers = [self.send(number, &body, &mut random).await, self.send(number, &body, &mut random).await];
            history.push((request, answers));
        }
        history
    }
}

/// The servers are this program, with its own arguments and `extra`.
pub async fn run<R: Serialize + Send + 'static>(
    arguments: &Arguments,
    store: &mut Server,
    extra: &[&str],
    draw: fn(u64, &mut Rng) -> R,
) -> anyhow::Result<History<R>> {
    let (shared, mut command) = (Arc::new(Shared::default()), Command::new(std::env::current_exe()?));
    command.args(std::env::args().skip(1)).args(["--serve", &store.url()]).args(extra);
    let mut start = |slot: usize| {
        let (process, address) = Process::serve(&mut command);
        shared.servers.lock().unwrap()[slot] = Some(address);
        process
    };
    let mut servers = [start(0), start(1)];

    let (mut random, started, mut kills, mut crashes) = (Rng::with_seed(arguments.seed), Instant::now(), 0, 0);
    let clients: Vec<_> =
        (0..arguments.clients).map(|_| tokio::spawn(shared.clone().client(random.fork(), draw))).collect();
    while (kills < arguments.kills || shared.begun.load(SeqCst) < arguments.requests)
        && !clients.iter().any(|client| client.is_finished())
    {
        tokio::time::sleep(Duration::from_micros(random.u64(10_000..150_000))).await;
        let victim = random.usize(..2);
        shared.servers.lock().unwrap()[victim] = None;
        servers[victim].kill();
        servers[victim] = start(victim);
        kills += 1;
        if kills % KILLS_PER_DATABASE_CRASH == 0 && store.url().starts_with("postgres") {
            tokio::time::sleep(Duration::from_micros(random.u64(10_000..150_000))).await;
            store.restart().await;
            crashes += 1;
        }
    }
    shared.done.store(true, SeqCst);
    let history: Vec<_> = futures_util::future::try_join_all(clients).await?.into_iter().flatten().collect();
    let (requests, retries) = (history.len(), shared.retries.load(SeqCst));
    println!(
        "{requests} requests, {kills} kills, {crashes} database crashes, {retries} retries, {:.0?}",
        started.elapsed()
    );
    Ok(history)
}
