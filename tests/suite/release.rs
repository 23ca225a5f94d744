//! A server built from the last release and one built from today's code share a store, as in a deployment.

use std::net::SocketAddr;
use std::process::Command;

use futures_util::TryStreamExt;
use once::Resolution;
use once_tests::{Kind, Opened, Process, Server, eventually, post};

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

/// Each kind of server dies in held work. The other refuses the retry, and then replays the resolution.
async fn a_key_that_either_held_is_settled_for_the_other(kind: Kind) {
    let (release, today) = (std::env::var("ONCE_TEST_RELEASE_APP").unwrap(), env!("CARGO_BIN_EXE_release-app"));
    let server = Server::start(kind).await;
    for (programs, operation) in [([&release, today], None), ([today, &release], Some("POST /held"))] {
        let [(mut dying, owner), (_other, other)] =
            programs.map(|program| Process::serve(Command::new(program).arg(server.url())));
        let call = || post("/held").key(owner.to_string()).body("wait");
        let first = call().try_to(owner);
        tokio::spawn(async { first.await.is_ok() });
        eventually("the work has begun", async || (runs(owner).await == 1).then_some(())).await;
        dying.kill();
        let refusal = async || Some(call().to(other).await).filter(|answer| answer.status != 409);
        eventually("the lease has lapsed", refusal).await.assert_problem(500, "idempotency_outcome_unknown");

        let once = Opened::new(&server.url(), 1).await.builder().build().unwrap();
        let keys: Vec<_> = once.unfinished().try_collect().await.unwrap();
        assert_eq!((keys.len(), keys[0].operation.as_deref()), (1, operation));
        once.resolve(keys[0].id, Resolution::response("settled")).await.unwrap();
        call().to(other).await.assert_replay("settled");
        assert_eq!(runs(other).await, 0);
    }
}

#[tokio::test]
#[ignore = "needs servers and the release's source: run scripts/test-all"]
async fn the_release_and_todays_code_exclude_and_replay_each_other() {
    for kind in [Kind::Redis, Kind::Postgres, Kind::Sqlite] {
        each_excludes_and_replays_the_other(kind).await;
        a_key_that_either_held_is_settled_for_the_other(kind).await;
    }
}
