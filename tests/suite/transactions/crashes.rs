//! Processes that die in the middle of a transaction.

use std::process::Command;

use once_tests::{Kind, Sql, eventually, on_stores, post};

use crate::pair::{Pair, Setup};

on_stores! {
    after_a_kill_the_retry_has_no_lease_to_wait_out: postgres, pgbouncer, mysql, sqlite;
}

async fn after_a_kill_the_retry_has_no_lease_to_wait_out(kind: Kind) {
    // The lease is an hour.
    let mut pair = Pair::start(kind, Setup::CALM).await;
    let sql = Sql::connect(&pair.server.url()).await;
    sql.run("CREATE TABLE entries (amount INTEGER)").await;
    pair.begin_on_a("/book").await;
    pair.process_a.kill();
    let retry = async || Some(post("/book").key("k").to(pair.b).await).filter(|answer| answer.status != 409);
    assert_eq!(eventually("the server has seen the connection close", retry).await.status, 200);
    assert_eq!((pair.count("run"), sql.number("SELECT COUNT(*) FROM entries").await), (2, 1));
}

pub(crate) fn crash_test(arguments: &str) {
    let output = Command::new(env!("CARGO_BIN_EXE_crash")).args(arguments.split(' ')).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{report}");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs a server: run scripts/test-all"]
fn random_kills_leave_every_transfer_exactly_once() {
    crash_test("--requests 500 --kills 60 --seed 1");
}

#[test]
#[ignore = "needs a server: run scripts/test-all"]
fn the_same_kills_without_a_transaction_leave_duplicates() {
    crash_test("--requests 500 --kills 60 --seed 1 --without-transaction");
}
