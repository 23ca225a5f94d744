//! PgBouncer, where it behaves unlike the server behind it.

use std::time::Duration;

use futures_util::future::join_all;
use once::{Error, Once};
use once_tests::{Opened, Server, Work};

const LEASE: Duration = Duration::from_secs(3);

async fn call(once: &Once, key: usize, work: &Work) -> Result<usize, Error> {
    once.operation("op").lease(LEASE).execute(&key, &(), async || Ok(work.run().await)).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server: run scripts/test-all"]
async fn connections_that_a_pooler_closed_while_idle_are_replaced() {
    let (server, work) = (Server::start_pgbouncer("client_idle_timeout = 1").await, Work::default());
    let once = Opened::new(&server.url(), 1).await.builder().build().unwrap();
    for result in join_all((0..8).map(|key| call(&once, key, &work))).await {
        result.unwrap();
    }
    server.pooler_has_no_clients().await;
    assert_eq!((call(&once, 8, &work).await.unwrap(), work.runs()), (9, 9));
}
