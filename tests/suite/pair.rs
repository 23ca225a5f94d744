//! Two application processes on one store.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use once_tests::{Answer, Kind, Process, Server, eventually, post};
use tempfile::NamedTempFile;
use tokio::task::JoinHandle;

pub(super) const LEASE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy)]
pub(super) struct Setup {
    pub(super) lease: Duration,
    pub(super) store_timeout: Duration,
    pub(super) hold: bool,
}

impl Setup {
    /// Neither deadline passes within a test.
    pub(super) const CALM: Self = Self { lease: crate::HOUR, store_timeout: Duration::from_secs(30), hold: false };
    pub(super) const SHORT_LEASE: Self = Self { lease: LEASE, ..Self::CALM };
    pub(super) const SHORT_TIMEOUT: Self = Self { store_timeout: Duration::from_secs(1), ..Self::CALM };
}

pub(super) struct Pair {
    pub(super) a: SocketAddr,
    pub(super) b: SocketAddr,
    pub(super) process_a: Process,
    _process_b: Process,
    pub(super) server: Server,
    log: NamedTempFile,
}

impl Pair {
    pub(super) async fn start(kind: Kind, setup: Setup) -> Self {
        let (server, log) = (Server::start_for_faults(kind).await, NamedTempFile::new().unwrap());
        let [(process_a, a), (_process_b, b)] = [(); 2].map(|()| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_fault-app"));
            command.arg(server.url()).arg(log.path()).args(setup.hold.then_some("--hold"));
            command.arg(format!("--lease-ms={}", setup.lease.as_millis()));
            Process::serve(command.arg(format!("--store-timeout-ms={}", setup.store_timeout.as_millis())))
        });
        Self { a, b, process_a, _process_b, server, log }
    }

    /// How often the two have logged `run`, or an incident's name.
    pub(super) fn count(&self, event: &str) -> usize {
        std::fs::read_to_string(self.log.path()).unwrap().lines().filter(|line| *line == event).count()
    }

    /// Starts key `k` on A, and returns once it has had its side effect.
    pub(super) async fn begin_on_a(&self, path: &str) -> JoinHandle<Option<Answer>> {
        let call = post(path).key("k").header("x-wait", "1").try_to(self.a);
        let task = tokio::spawn(async { call.await.ok() });
        eventually("the work has begun", async || (self.count("run") == 1).then_some(())).await;
        task
    }

    pub(super) async fn finish_on_a(&self, first: JoinHandle<Option<Answer>>) -> Answer {
        post("/open").to(self.a).await;
        let answer = first.await.unwrap().unwrap();
        assert!(answer.status == 200 && !answer.replayed(), "{answer:?}");
        answer
    }
}

/// Retries as a client would, while the answer is "in progress" or "unavailable".
pub(super) async fn settled(address: SocketAddr, key: &str) -> Answer {
    let attempt =
        async || Some(post("/work").key(key).to(address).await).filter(|answer| ![409, 503].contains(&answer.status));
    eventually("the key has settled", attempt).await
}
