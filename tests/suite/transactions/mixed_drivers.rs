//! Services on different drivers that share a table.

use axum::Router;
use futures_util::future::join_all;
use once_tests::{Kind, on_stores, post};

use super::bank::Bank;

on_stores! {
    every_driver_is_refused_and_then_replays: postgres, other_drivers;
    all_drivers_racing_run_each_key_once: postgres;
}

async fn a_branch_on_each_driver(bank: &Bank) -> Vec<Router> {
    let drivers = [Kind::Postgres, Kind::SeaOrm, Kind::Diesel, Kind::DieselBb8, Kind::TokioPostgres];
    join_all(drivers.map(|driver| bank.branch_on(driver, |builder| builder))).await
}

async fn every_driver_is_refused_and_then_replays(kind: Kind) {
    let bank = Bank::open(kind).await;
    let branches = a_branch_on_each_driver(&bank).await;
    for (run, path) in (1..).zip(["/lease", "/", "/serializable"]) {
        let call = || post(path).key(path);
        bank.work.hold();
        let first = call().spawn(&bank.app);
        bank.work.started(run).await;
        for branch in &branches {
            assert_eq!(call().to(branch).await.status, 409);
        }
        bank.work.open();
        first.await.unwrap().assert_ran(&format!("run {run}"));
        for branch in &branches {
            call().to(branch).await.assert_replay(&format!("run {run}"));
        }
    }
    assert_eq!((bank.rows().await, bank.work.runs()), ((2, 3), 3));
}

async fn all_drivers_racing_run_each_key_once(kind: Kind) {
    let bank = Bank::open(kind).await;
    let branches = a_branch_on_each_driver(&bank).await;
    for key in 0..30 {
        for path in ["/lease", "/"] {
            let answers = join_all(branches.iter().map(|branch| post(path).key(format!("{path}{key}")).spawn(branch)));
            assert!(answers.await.into_iter().all(|answer| matches!(answer.unwrap().status, 200 | 409)));
        }
    }
    assert_eq!((bank.rows().await, bank.work.runs()), ((30, 60), 60));
}
