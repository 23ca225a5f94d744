//! Clients that make requests, while their two servers are killed at random.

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

/// What is left when the kills end. The servers run for as long as it is kept.
pub struct Run<R> {
    pub answered: History<R>,
    /// The requests that were sent once, by number, each with its answer if that was final.
    pub sent_once: Vec<(u64, R, Option<Answer>)>,
    shared: Arc<Shared>,
    servers: Vec<Process>,
}

#[derive(Default)]
struct Shared {
    servers: Mutex<[Option<SocketAddr>; 2]>,
    next_number: AtomicU64,
    answered: AtomicU64,
    unanswered: AtomicU64,
    done: AtomicBool,
}

impl Shared {
    /// `None` unless the answer is final.
    async fn send_once(&self, number: u64, request: &impl Serialize, random: &mut Rng) -> Option<Answer> {
        let address = {
            let (servers, chosen) = (self.servers.lock().unwrap(), random.usize(..2));
            servers[chosen].or(servers[1 - chosen]).expect("one server is stopped at a time")
        };
        let answer = post("/").key(number.to_string()).json(serde_json::to_string(request).unwrap()).try_to(address);
        let answer = answer.await.ok().filter(|answer| answer.status != 409 && answer.status < 500);
        if answer.is_none() {
            self.unanswered.fetch_add(1, SeqCst);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        answer
    }

    async fn send(&self, number: u64, request: &impl Serialize, random: &mut Rng) -> Answer {
        let started = Instant::now();
        loop {
            if let Some(answer) = self.send_once(number, request, random).await {
                return answer;
            }
            assert!(started.elapsed() < PATIENCE, "request {number} is stuck");
        }
    }

    async fn client<R: Serialize>(
        self: Arc<Self>,
        mut random: Rng,
        draw: fn(u64, &mut Rng) -> R,
        retries: bool,
    ) -> Run<R> {
        let mut run = Run::new(&self);
        while !self.done.load(SeqCst) {
            let number = self.next_number.fetch_add(1, SeqCst);
            let request = draw(number, &mut random);
            if retries {
                let first = self.send(number, &request, &mut random).await;
                let retry = self.send(number, &request, &mut random).await;
                self.answered.fetch_add(1, SeqCst);
                run.answered.push((request, [first, retry]));
            } else {
                let answer = self.send_once(number, &request, &mut random).await;
                self.answered.fetch_add(answer.is_some().into(), SeqCst);
                run.sent_once.push((number, request, answer));
            }
        }
        run
    }
}

impl<R: Serialize> Run<R> {
    fn new(shared: &Arc<Shared>) -> Self {
        Self { answered: Vec::new(), sent_once: Vec::new(), shared: shared.clone(), servers: Vec::new() }
    }

    pub async fn retry(&self, number: u64, request: &R) -> Answer {
        self.shared.send(number, request, &mut Rng::with_seed(number)).await
    }
}

/// The servers are this program, with its own arguments and `extra`.
pub async fn run<R: Serialize + Send + Sync + 'static>(
    arguments: &Arguments,
    store: &mut Server,
    extra: &[&str],
    draw: fn(u64, &mut Rng) -> R,
) -> anyhow::Result<Run<R>> {
    let (shared, mut command) = (Arc::new(Shared::default()), Command::new(std::env::current_exe()?));
    command.args(std::env::args().skip(1)).args(["--serve", &store.url()]).args(extra);
    let mut start = |slot: usize| {
        let (process, address) = Process::serve(&mut command);
        shared.servers.lock().unwrap()[slot] = Some(address);
        process
    };
    let mut run = Run { servers: vec![start(0), start(1)], ..Run::new(&shared) };

    let (mut random, started, mut kills, mut crashes) = (Rng::with_seed(arguments.seed), Instant::now(), 0, 0);
    let client = |_| tokio::spawn(shared.clone().client(random.fork(), draw, !arguments.clients_send_once()));
    let clients: Vec<_> = (0..arguments.clients).map(client).collect();
    while (kills < arguments.kills || shared.answered.load(SeqCst) < arguments.requests)
        && !clients.iter().any(|client| client.is_finished())
    {
        // Clients that never wait for a retry abandon work faster than servers with shorter lives could finish it.
        let longest_pause = if arguments.clients_send_once() { 350_000 } else { 150_000 };
        tokio::time::sleep(Duration::from_micros(random.u64(10_000..longest_pause))).await;
        let victim = random.usize(..2);
        shared.servers.lock().unwrap()[victim] = None;
        anyhow::ensure!(!arguments.rolling || run.servers[victim].terminate(), "a server did not shut down cleanly");
        run.servers[victim].kill();
        run.servers[victim] = start(victim);
        kills += 1;
        if kills % KILLS_PER_DATABASE_CRASH == 0 && store.url().starts_with("postgres") && !arguments.rolling {
            tokio::time::sleep(Duration::from_micros(random.u64(10_000..150_000))).await;
            store.restart().await;
            crashes += 1;
        }
    }
    shared.done.store(true, SeqCst);
    for client in futures_util::future::try_join_all(clients).await? {
        run.answered.extend(client.answered);
        run.sent_once.extend(client.sent_once);
    }
    let (answered, unanswered) = (shared.answered.load(SeqCst), shared.unanswered.load(SeqCst));
    println!(
        "{answered} requests answered, {unanswered} calls without a final answer, {kills} kills, {crashes} database crashes, {:.0?}",
        started.elapsed()
    );
    Ok(run)
}
