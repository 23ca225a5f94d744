//! Processes that die in the middle of a transaction.

use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};

use futures_util::future::join_all;
use once_tests::{Kind, Process, Server, Sql, eventually, on_stores, post};
use tempfile::NamedTempFile;
use tokio::sync::watch;

use crate::millis;
use crate::pair::{Pair, Setup};

on_stores! {
    after_a_kill_the_retry_has_no_lease_to_wait_out: postgres, pgbouncer, mysql, sqlite, other_drivers;
    random_kills_leave_every_order_exactly_once: other_drivers;
}

async fn after_a_kill_the_retry_has_no_lease_to_wait_out(kind: Kind) {
    // The lease is an hour.
    let mut pair = Pair::start(kind, Setup::CALM).await;
    let sql = Sql::connect(&pair.server.url()).await;
    sql.run("CREATE TABLE orders (amount INTEGER)").await;
    pair.begin_on_a("/book").await;
    pair.process_a.kill();
    let retry = async || Some(post("/book").key("k").to(pair.b).await).filter(|answer| answer.status != 409);
    assert_eq!(eventually("the server has seen the connection close", retry).await.status, 200);
    assert_eq!((pair.count("run"), sql.number("SELECT COUNT(*) FROM orders").await), (2, 1));
}

/// The crash test's program knows only sqlx, so this kills `fault-app` while its clients retry.
async fn random_kills_leave_every_order_exactly_once(kind: Kind) {
    const KILLS: usize = 8;
    let server = Server::start(kind).await;
    let sql = Sql::connect(&server.url()).await;
    sql.run("CREATE TABLE orders (amount INTEGER NOT NULL)").await;
    let log = NamedTempFile::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_fault-app"));
    command.arg(server.url()).arg(log.path()).args(["--lease-ms=300", "--store-timeout-ms=30000"]);
    let mut start = || tokio::task::block_in_place(|| Process::serve(&mut command));
    let (mut process, address) = start();
    let address = watch::Sender::new(address);
    let next_amount = AtomicI64::new(0);
    let was_cut_off = AtomicBool::new(false);
    let is_over = AtomicBool::new(false);

    let client = async |path: &str| {
        while !is_over.load(SeqCst) {
            let amount = next_amount.fetch_add(2, SeqCst);
            eventually("the order is placed", async || {
                let address = *address.borrow();
                let answer = post(path).key(amount.to_string()).json(amount).try_to(address).await;
                was_cut_off.fetch_or(answer.is_err(), SeqCst);
                answer.ok().filter(|answer| answer.status == 200)
            })
            .await;
        }
    };
    let killer = async {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..KILLS {
            tokio::time::sleep(millis(random.u64(100..600))).await;
            process.kill();
            let restarted = start();
            process = restarted.0;
            address.send_replace(restarted.1);
        }
        is_over.store(true, SeqCst);
    };
    tokio::join!(join_all(["/order", "/order-in-steps"].repeat(3).into_iter().map(client)), killer);
    assert!(was_cut_off.load(SeqCst), "no kill met a request");
    assert_eq!(sql.numbers("SELECT amount FROM orders ORDER BY 1").await, Vec::from_iter(0..next_amount.load(SeqCst)));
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
