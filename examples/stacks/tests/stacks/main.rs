//! Real servers and clients, on loopback.

mod calling;
mod fingerprint;
mod grpc_attribute;
mod grpc_layer;
mod grpc_streams;
mod payments;
mod plain_hyper;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::net::TcpListener;

/// How often the work has run.
#[derive(Clone, Default)]
struct Runs(Arc<AtomicU64>);

impl Runs {
    /// Counts a run, and returns its number.
    fn next(&self) -> u64 {
        self.0.fetch_add(1, Ordering::SeqCst) + 1
    }

    fn count(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }

    async fn reach(&self, count: u64) {
        once_rig::eventually("the work to begin", async || (self.count() >= count).then_some(())).await;
    }
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}
