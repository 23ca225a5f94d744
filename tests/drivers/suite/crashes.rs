//! A server is killed at random while clients retry.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use once_driver_tests::{Database, Driver, on_each_driver};
use once_rig::{Process, eventually, post};
use tokio::sync::watch;

const KILLS: usize = 8;
const CLIENTS: usize = 6;

on_each_driver! {
    random_kills_leave_every_order_exactly_once,
}

async fn random_kills_leave_every_order_exactly_once(driver: Driver) {
    let database = Database::start().await;
    let arguments = [format!("{driver:?}"), database.server.url()];
    let start = || {
        tokio::task::block_in_place(|| Process::serve(Command::new(env!("CARGO_BIN_EXE_driver-app")).args(&arguments)))
    };
    let (mut process, address) = start();
    let address = watch::channel(address).0;
    let (next, cut_off, is_over) = (AtomicI32::new(0), AtomicI32::new(0), AtomicBool::new(false));

    let client = async |path: &str, separator: &str| {
        while !is_over.load(SeqCst) {
            let first = next.fetch_add(2, SeqCst);
            let script = format!("insert {first} | sleep 5{separator}nested-commit {}", first + 1);
            eventually("the order is placed", async || {
                let address = *address.borrow();
                let answer = post(path).key(first.to_string()).body(script.clone()).try_to(address).await;
                answer.inspect_err(|_| _ = cut_off.fetch_add(1, SeqCst)).ok().filter(|answer| answer.status == 200)
            })
            .await;
        }
    };
    let clients = (0..CLIENTS).map(|at| if at % 2 == 0 { client("/transaction", "|") } else { client("/steps", "\n") });
    let killer = async {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..KILLS {
            tokio::time::sleep(Duration::from_millis(random.u64(100..600))).await;
            process.kill();
            let restarted = start();
            process = restarted.0;
            address.send_replace(restarted.1);
        }
        is_over.store(true, SeqCst);
    };
    tokio::join!(futures_util::future::join_all(clients), killer);
    assert!(cut_off.load(SeqCst) > 0, "no kill met a request");
    assert_eq!(database.orders().await, Vec::from_iter(0..next.load(SeqCst)));
}
