//! Services on different drivers that share a table.

use futures_util::future::join_all;
use once_driver_tests::{App, Database, Driver, on_each_driver};

on_each_driver! {
    every_other_driver_is_refused_and_then_replays,
}

async fn every_other_driver_is_refused_and_then_replays(driver: Driver) {
    let database = Database::start().await;
    let others = join_all(Driver::ALL.map(|other| database.app(other, 1))).await;
    for (path, script) in
        [("/lease", "wait"), ("/transaction", "insert 1 | wait"), ("/serializable", "insert 2 | wait")]
    {
        let app = database.app(driver, 1).await;
        let first = app.send(path, path, script);
        app.started(1).await;
        for other in &others {
            assert_eq!(other.send(path, path, script).await.status, 409);
        }
        app.open();
        first.await.assert_ran("1");
        for other in &others {
            other.send(path, path, script).await.assert_replay("1");
        }
    }
    assert_eq!((database.orders().await, others.iter().map(App::runs).sum::<usize>()), (vec![1, 2], 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn all_drivers_racing_run_each_key_once() {
    let database = Database::start().await;
    let apps = join_all(Driver::ALL.map(|driver| database.app(driver, 2))).await;
    for key in 0..30 {
        for (path, script) in [("/lease", String::new()), ("/transaction", format!("insert {key}"))] {
            let answers = join_all(apps.iter().map(|app| app.send(path, &format!("{path}{key}"), &script))).await;
            assert!(answers.iter().all(|answer| matches!(answer.status, 200 | 409)));
        }
    }
    assert_eq!((database.orders().await, apps.iter().map(App::runs).sum::<usize>()), (Vec::from_iter(0..30), 60));
}
