//! A server built from the last release and one built from today's code share a store, as in a deployment.

use std::net::SocketAddr;
use std::process::Command;

use once_tests::{Kind, Process, Server, eventually, post};

async fn runs(address: SocketAddr) -> usize {
    post("/runs").to(address).await.text().parse().unwrap()
}

async fn each_excludes_and_replays_the_other(kind: Kind) {
    let release = std::env::var("ONCE_TEST_RELEASE_APP").expect("scripts/test-all builds the release's server");
    let server = Server::start(kind).await;
    let [(_old, old), (_new, new)] = [&release, env!("CARGO_BIN_EXE_release-app")]
        .map(|program| Process::serve(Command::new(program).arg(server.url())));
    let routes = ["handler", "layer", "function", "transaction"];
    for route in &routes[..if kind == Kind::Redis { 3 } else { 4 }] {
        for (owner, other) in [(old, new), (new, old)] {
            let key = format!("{route}-{owner}");
            let call = |body| post(&format!("/{route}/{key}?a=1")).key(&key).header("cookie", "session=a").body(body);
            let before = [runs(owner).await, runs(other).await];
            let first = call("wait").spawn(owner);
            eventually("the work has begun", async || (runs(owner).await > before[0]).then_some(())).await;
            // On SQLite a duplicate of a transaction waits for the one writer instead.
            if (kind, *route) != (Kind::Sqlite, "transaction") {
                call("wait").to(other).await.assert_problem(409, "idempotency_in_progress");
            }
            post("/open").to(owner).await;
            let (first, retry) = (first.await.unwrap(), call("wait").to(other).await);
            assert_eq!((first.status, retry.status, first.text()), (200, 200, retry.text()));
            call("other").to(other).await.assert_problem(422, "idempotency_key_conflict");
            assert_eq!([runs(owner).await, runs(other).await], [before[0] + 1, before[1]]);
        }
    }
}

#[tokio::test]
#[ignore = "needs servers and the release's source: run scripts/test-all"]
async fn the_release_and_todays_code_exclude_and_replay_each_other() {
    for kind in [Kind::Redis, Kind::Postgres, Kind::Sqlite] {
        each_excludes_and_replays_the_other(kind).await;
    }
}
