//! Duplicates, disconnects, panics, long work, waiting and shutdown.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::FutureExt;
use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use once::store::State;
use once::{OnInterrupt, Once};
use once_tests::{Faulty, Front, eventually, on_both_fronts, post, serve};

use crate::{HOUR, millis};

const IN_PROGRESS: &str = "idempotency_in_progress";

on_both_fronts! {
    a_hundred_concurrent_duplicates_run_once,
    a_slow_key_does_not_hold_up_others,
    a_client_that_disconnects_after_the_side_effect_gets_a_replay,
    an_outer_timeout_does_not_cancel_the_handler,
    a_detached_handler_is_cancelled_at_its_limit,
    a_panic_goes_on_unchanged_and_frees_the_key,
    a_panic_under_hold_keeps_the_key_until_it_is_forgotten,
    a_handler_that_blocks_for_three_leases_runs_once,
    a_hundred_waiting_duplicates_get_the_one_result,
    when_the_first_attempt_fails_exactly_one_waiter_runs,
    waiting_is_bounded_in_time_and_number,
    drain_records_a_handler_whose_client_has_left,
}

async fn a_hundred_concurrent_duplicates_run_once(front: Front) {
    let app = front.app(Once::builder());
    let address = serve(&app.router).await;
    app.work.hold();
    let mut calls: FuturesUnordered<_> = (0..100).map(|_| post("/").key("k").spawn(address)).collect();
    for _ in 0..99 {
        let answer = calls.next().await.unwrap().unwrap();
        answer.assert_problem(409, IN_PROGRESS);
        assert_eq!(answer.headers["retry-after"], "1");
    }
    app.work.open();
    calls.next().await.unwrap().unwrap().assert_ran("run 1");
    assert_eq!(app.work.runs(), 1);
}

async fn a_slow_key_does_not_hold_up_others(front: Front) {
    let app =
        front.scripted(Once::builder(), async |run, _| if run == 1 { std::future::pending().await } else { "quick" });
    let _slow = post("/").key("slow").spawn(&app);
    app.work.started(1).await;
    for key in 0..300 {
        post("/").key(key.to_string()).to(&app).await.assert_ran("quick");
    }
}

/// A router whose requests say when the server has dropped them.
fn watched(router: &axum::Router) -> (axum::Router, tokio::sync::mpsc::Receiver<()>) {
    let (sender, dropped) = tokio::sync::mpsc::channel(1);
    let sender = Arc::new(std::sync::Mutex::new(Some(sender)));
    let watch = axum::middleware::from_fn(move |request, next: axum::middleware::Next| {
        let alive = sender.lock().unwrap().take();
        next.run(request).inspect(move |_| drop(alive))
    });
    (router.clone().layer(watch), dropped)
}

async fn a_client_that_disconnects_after_the_side_effect_gets_a_replay(front: Front) {
    let app = front.app(Once::builder());
    let (router, mut dropped) = watched(&app.router);
    let address = serve(&router).await;
    app.work.hold();
    let client = post("/").key("k").spawn(address);
    app.work.started(1).await;
    client.abort();
    dropped.recv().await;

    post("/").key("k").to(address).await.assert_problem(409, IN_PROGRESS);
    app.work.open();
    app.once.drain().await;
    post("/").key("k").to(address).await.assert_replay("run 1");
    assert_eq!(app.work.runs(), 1);
}

async fn an_outer_timeout_does_not_cancel_the_handler(front: Front) {
    let app = front.app(Once::builder());
    app.work.hold();
    assert!(tokio::time::timeout(millis(1), post("/").key("k").to(&app)).await.is_err());
    app.work.open();
    app.once.drain().await;
    post("/").key("k").to(&app).await.assert_replay("run 1");
}

async fn a_detached_handler_is_cancelled_at_its_limit(front: Front) {
    let app = front.app(Once::builder().detached_limit(millis(10)).on_interrupt(OnInterrupt::Hold));
    app.work.hold();
    assert!(post("/").key("k").to(&app).now_or_never().is_none());
    app.once.drain().await;
    post("/").key("k").to(&app).await.assert_problem(500, "idempotency_outcome_unknown");
    assert_eq!((app.work.runs(), app.events.count("interrupted")), (1, 1));
}

async fn panics_once(run: usize, _: axum::extract::Request) -> String {
    if run == 1 { std::panic::resume_unwind(Box::new(42_u8)) } else { format!("run {run}") }
}

async fn a_panic_goes_on_unchanged_and_frees_the_key(front: Front) {
    for builder in [Once::builder(), Once::builder().store(Faulty::default())] {
        let app = front.scripted(builder, panics_once);
        let panic = post("/").key("k").spawn(&app).await.unwrap_err().into_panic();
        assert_eq!(panic.downcast_ref(), Some(&42_u8));
        app.once.drain().await;
        post("/").key("k").to(&app).await.assert_ran("run 2");
    }
}

async fn a_panic_under_hold_keeps_the_key_until_it_is_forgotten(front: Front) {
    for builder in [Once::builder(), Once::builder().store(Faulty::default())] {
        let app = front.scripted(builder.on_interrupt(OnInterrupt::Hold), panics_once);
        assert!(post("/").key("k").spawn(&app).await.is_err());
        app.once.drain().await;
        post("/").key("k").to(&app).await.assert_problem(500, "idempotency_outcome_unknown");

        let entry = app.once.inspect(front.id("k")).await.unwrap().unwrap();
        assert!(matches!(entry.state, State::Interrupted(_)));
        assert!(app.once.forget(front.id("k")).await.unwrap());
        post("/").key("k").to(&app).await.assert_ran("run 2");
    }
}

async fn a_handler_that_blocks_for_three_leases_runs_once(front: Front) {
    let lease = millis(600);
    for builder in [Once::builder(), Once::builder().store(Faulty::default())] {
        let done = Arc::new(AtomicBool::new(false));
        let finished = done.clone();
        let app = front.scripted(builder.lease(lease), move |run, _| {
            if run == 1 {
                std::thread::sleep(lease * 3);
                finished.store(true, Ordering::SeqCst);
            }
            async move { format!("run {run}") }
        });
        // The handler blocks the only thread of its runtime.
        let first = post("/").key("k").to(once_tests::Target::from(&app));
        let first = tokio::task::spawn_blocking(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(first)
        });
        app.work.started(1).await;
        let address = serve(&app.router).await;
        eventually("the handler has ended", async || {
            post("/").key("k").to(address).await;
            done.load(Ordering::SeqCst).then_some(())
        })
        .await;
        first.await.unwrap().assert_ran("run 1");
        assert_eq!((app.work.runs(), app.events.count("lease_lost")), (1, 0));
    }
}

async fn a_hundred_waiting_duplicates_get_the_one_result(front: Front) {
    for builder in [Once::builder(), Once::builder().store(Faulty::default())] {
        let app = front.app(builder.wait(HOUR));
        let address = serve(&app.router).await;
        app.work.hold();
        let calls: Vec<_> = (0..101).map(|_| post("/").key("k").spawn(address)).collect();
        app.events.seen("claim", 201).await;
        app.work.open();
        for answer in join_all(calls).await {
            assert_eq!(answer.unwrap().text(), "run 1");
        }
        assert_eq!((app.work.runs(), app.events.count("replayed")), (1, 100));
    }
}

async fn when_the_first_attempt_fails_exactly_one_waiter_runs(front: Front) {
    let app = front.scripted(Once::builder().wait(HOUR), async |run, _| {
        if run == 1 { Err(axum::http::StatusCode::BAD_GATEWAY) } else { Ok(format!("run {run}")) }
    });
    app.work.hold();
    let first = post("/").key("k").spawn(&app);
    app.work.started(1).await;
    let waiters: Vec<_> = (0..20).map(|_| post("/").key("k").spawn(&app)).collect();
    app.events.seen("claim", 41).await;
    app.work.open();
    assert_eq!(first.await.unwrap().status, 502);
    for answer in join_all(waiters).await {
        assert_eq!(answer.unwrap().text(), "run 2");
    }
    assert_eq!(app.work.runs(), 2);
}

async fn waiting_is_bounded_in_time_and_number(front: Front) {
    for builder in [Once::builder().wait(millis(30)), Once::builder().wait(HOUR).max_waiters(0)] {
        let app = front.app(builder);
        app.work.hold();
        let _first = post("/").key("k").spawn(&app);
        app.work.started(1).await;
        post("/").key("k").to(&app).await.assert_problem(409, IN_PROGRESS);
        assert_eq!(app.work.runs(), 1);
    }
}

async fn drain_records_a_handler_whose_client_has_left(front: Front) {
    let app = front.app(Once::builder().store(Faulty::default()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let work = app.work.clone();
    let server = axum::serve(listener, app.router.clone()).with_graceful_shutdown(async move { work.started(1).await });
    let server = tokio::spawn(server.into_future());
    app.work.hold();
    let client = post("/").key("k").spawn(address);
    app.work.started(1).await;
    client.abort();
    server.await.unwrap().unwrap();

    assert!(app.once.drain().now_or_never().is_none());
    app.work.open();
    app.once.drain().await;
    let entry = app.once.inspect(front.id("k")).await.unwrap().unwrap();
    assert!(matches!(entry.state, State::Completed(_)));
}
