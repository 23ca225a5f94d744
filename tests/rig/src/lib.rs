//! What the tests and benchmarks stand on. Everything listens on loopback, and stops when dropped.

mod client;
mod kind;
mod process;
mod proxy;
mod servers;

use std::time::{Duration, Instant};

pub use self::client::{Answer, Call, Target, post};
pub use self::kind::Kind;
pub use self::process::Process;
pub use self::proxy::Proxy;
pub use self::servers::Server;

/// How long anything may take before a test counts as hung.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `probe` finds something, for what gives no event to wait on.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
