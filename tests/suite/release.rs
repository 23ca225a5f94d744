//! A server built from the last release and one built from today's code share a store, as in a deployment.
//!
//! Today's replays what the release stored. The release may refuse what today's stored, and never runs it again.

use std::net::SocketAddr;
use std::process::Command;

use futures_util::TryStreamExt;
use once::Resolution;
use once_tests::{Kind, Opened, Process, Server, eventually, post};

async fn runs(address: SocketAddr) -> usize {
    post("/runs").to(address).await.text().parse().unwrap()
}

async fn each_excludes_the_other(kind: Kind) {
    let release = std::env::var("ONCE_TEST_RELEASE_APP").expect("scripts/test-all builds the release's server");
    let server = Server::start(kind).await;
    let [(_old, old), (_new, new)] = [&release, env!("CARGO_BIN_EXE_release-app")]
        .map(|program| Process::serve(Command::new(program).arg(server.url())));
    let routes = ["handler", "layer", "function", "transaction"];
    for route in &routes[..if kind == Kind::Redis { 3 } else { 4 }] {
        for (owner, other) in [(old, new), (new, old)] {
            let key = format!("{route}-{owner}");
            let call = |body| post(&format!("/{route}/{key}?a=1")).key(&key).header("cookie", "session=a").body(body);
            // The release takes a request's newer fingerprint for another request's.
            let is_refused = other == old && *route != "function";
            let before = [runs(owner).await, runs(other).await];
            let first = call("wait").spawn(owner);
            eventually("the work has begun", async || (runs(owner).await > before[0]).then_some(())).await;
            // On SQLite a duplicate of a transaction waits for the one writer instead.
            if (kind, *route) != (Kind::Sqlite, "transaction") {
                let status = call("wait").to(other).await.status;
                assert!(status == 409 || (is_refused && status == 422), "{route}: {status}");
            }
            post("/open").to(owner).await;
            let (first, retry) = (first.await.unwrap(), call("wait").to(other).await);
            assert_eq!((first.status, retry.status), (200, if is_refused { 422 } else { 200 }));
            assert!(is_refused || first.body == retry.body);
            call("other").to(other).await.assert_problem(422, "idempotency_key_conflict");
            assert_eq!([runs(owner).await, runs(other).await], [before[0] + 1, before[1]]);
        }
    }
}

/// The release dies in held work. Today's server refuses the retry, and then replays the resolution.
async fn a_key_that_the_release_held_is_settled(kind: Kind) {
    let (release, today) = (std::env::var("ONCE_TEST_RELEASE_APP").unwrap(), env!("CARGO_BIN_EXE_release-app"));
    let server = Server::start(kind).await;
    let [(mut dying, old), (_new, new)] =
        [&release, today].map(|program| Process::serve(Command::new(program).arg(server.url())));
    let call = || post("/held").key("k").body("wait");
    let first = call().try_to(old);
    tokio::spawn(async { first.await.is_ok() });
    eventually("the work has begun", async || (runs(old).await == 1).then_some(())).await;
    dying.kill();
    let refusal = async || Some(call().to(new).await).filter(|answer| answer.status != 409);
    eventually("the lease has lapsed", refusal).await.assert_problem(500, "idempotency_outcome_unknown");

    let once = Opened::new(&server.url(), 1).await.builder().build().unwrap();
    let keys: Vec<_> = once.unfinished().try_collect().await.unwrap();
    assert_eq!((keys.len(), keys[0].operation.as_deref()), (1, None));
    once.resolve(keys[0].id, Resolution::response("settled")).await.unwrap();
    call().to(new).await.assert_replay("settled");
    assert_eq!(runs(new).await, 0);
}

#[tokio::test]
#[ignore = "needs servers and the release's source: run scripts/test-all"]
async fn the_release_and_todays_code_never_run_each_others_keys() {
    for kind in [Kind::Redis, Kind::Postgres, Kind::Sqlite] {
        each_excludes_the_other(kind).await;
        a_key_that_the_release_held_is_settled(kind).await;
    }
}
