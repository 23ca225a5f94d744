//! Which attempts count, and what recovered work may take from live requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json, Router, routing};
use futures_util::{FutureExt, stream};
use once::{Compare, Error, IdempotencyLayer, Namespace, Once, RecordId, Status, idempotent, step};
use once_tests::{Events, Fault, Kind, Opened, Server, Work, eventually, on_stores, post};

use super::{Job, Shop, on_a_manual_clock};
use crate::steps::transactions::{order, orders_table};
use crate::steps::{Failure, Key, Outcome};
use crate::{HOUR, millis};

on_stores! {
    recovered_work_waits_for_its_half_of_the_pool: postgres, mysql, other_drivers;
}

/// Its charge always fails, and its last attempt undoes.
async fn buy(State(shop): State<Shop>, Json(_): Json<u32>) -> Result<&'static str, StatusCode> {
    let charge = step("charge", async |_| shop.effects.fail("charge")).await;
    if charge.is_err() && !once::attempt().is_last() {
        return Err(StatusCode::BAD_GATEWAY);
    }
    shop.effects.step("undo").await.map(|_| "undone").map_err(|_| StatusCode::BAD_GATEWAY)
}

#[idempotent]
async fn annotated_buy(shop: State<Shop>, amount: Json<u32>) -> Result<&'static str, StatusCode> {
    buy(shop, amount).await
}

#[tokio::test]
async fn a_retry_that_an_extractor_rejects_is_no_attempt() {
    for path in ["/layered", "/annotated"] {
        let once = on_a_manual_clock().0().max_attempts(2).build().unwrap();
        let shop = Shop::default();
        let app = Router::new()
            .route("/layered", routing::post(buy))
            .layer(IdempotencyLayer::new(once.clone()))
            .route("/annotated", routing::post(annotated_buy))
            .layer(Extension(once))
            .with_state(shop.clone());
        assert_eq!(post(path).key("k").json(7).to(&app).await.status, 502);
        for _ in 0..3 {
            assert_eq!(post(path).key("k").body("7").to(&app).await.status, 415, "{path}");
        }
        post(path).key("k").json(7).to(&app).await.assert_ran("undone");
        assert_eq!(shop.effects.all(), ["charge", "charge", "undo"]);
    }
}

#[tokio::test]
async fn a_store_that_fails_a_step_does_not_park_the_key_even_in_its_last_attempt() {
    let (builder, clock, store) = on_a_manual_clock();
    let job = Job::checkout();
    let instance = job.on(builder().max_attempts(1));
    store.fail("append", Fault::Refuse);
    assert!(matches!(instance.call().await, Err(Failure::Once(Error::Store(_)))));
    store.heal();
    instance.once.drain().await;
    clock.advance(HOUR);
    assert_eq!((instance.run_due().await, instance.status().await), (1, Status::Complete(2)));
    assert_eq!(job.effects(), ["charge 7", "mail"]);
}

#[tokio::test]
async fn max_attempts_parks_work_that_crashed_only_if_it_has_steps() {
    for has_step in [false, true] {
        let (builder, clock, _) = on_a_manual_clock();
        let instance = || builder().max_attempts(1).lease(HOUR).build();
        let key = Key::new(instance());
        let work = Work::held();
        let mut dying = Box::pin(key.run(async {
            if has_step {
                step("charge", async |_| Outcome::Ok(0)).await?;
            }
            Ok(work.run().await)
        }));
        tokio::select! { _ = &mut dying => unreachable!(), () = work.started(1) => {} }
        std::mem::forget(dying);
        clock.advance(HOUR);
        work.open();
        let retry = key.on(instance()).run(work.run().map(Ok)).await;
        assert_eq!(matches!(retry, Err(Failure::Once(Error::OutcomeUnknown))), has_step, "{retry:?}");
        assert_eq!(work.runs(), if has_step { 1 } else { 2 });
    }
}

#[idempotent(name = "counting::export", background)]
async fn export(State(shop): State<Shop>, Json(_): Json<u32>) -> Body {
    Body::from_stream(stream::once(async move { Ok::<_, Error>(shop.gate.answer().await) }))
}

fn exports(once: &Once, shop: &Shop) -> (Router, once::recovery::Recovery) {
    let app = Router::new().route("/", routing::post(export)).layer(Extension(once.clone())).with_state(shop.clone());
    (app, once.recovery().only(["counting::export"]).provide(shop.clone()))
}

#[tokio::test]
async fn a_queued_keys_retry_after_a_switch_to_content_gets_a_202_and_is_no_attempt() {
    let (builder, ..) = on_a_manual_clock();
    let shop = Shop::default();
    for compare in [Compare::Bytes, Compare::Content] {
        let once = builder().compare(compare).max_attempts(1).build().unwrap();
        let (app, recovery) = exports(&once, &shop);
        recovery.manual().unwrap();
        assert_eq!(post("/").key("k").json(" 7").to(&app).await.status, 202);
        let report = once.describe(RecordId::new(Namespace::Handlers, None, "k")).await.unwrap().unwrap();
        assert_eq!((report.attempts, report.park_reason), (Some(0), None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_streams_keeps_its_slot_until_its_stream_ends() {
    let once = on_a_manual_clock().0().runtime(tokio::runtime::Handle::current()).build().unwrap();
    let shop = Shop { gate: Work::held(), ..Shop::default() };
    let (app, recovery) = exports(&once, &shop);
    recovery.concurrency(2).start().unwrap();
    for key in 0..30 {
        assert_eq!(post("/").key(key.to_string()).json(7).to(&app).await.status, 202);
    }
    tokio::time::sleep(millis(5000)).await;
    assert_eq!(shop.gate.runs(), 2);
    shop.gate.open();
    shop.gate.started(30).await;
    once.shutdown().await;
    post("/").key("0").json(7).to(&app).await.assert_replay("run 1");
    assert_eq!(shop.gate.runs(), 30);
}

async fn recovered_work_waits_for_its_half_of_the_pool(kind: Kind) {
    const JOBS: usize = 12;
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 4).await;
    let orders = orders_table(&server).await;
    let events = Events::default();
    let timeout = millis(1500);
    let once = store.builder().observer(events.clone()).store_timeout(timeout).max_attempts(2).build().unwrap();
    let gate = Work::held();
    let waiting = Arc::new(AtomicUsize::new(0));
    let shared = Arc::new((store.clone(), gate.clone(), waiting.clone()));
    let work = move |(): ()| {
        let shared = shared.clone();
        async move {
            let (store, gate, waiting) = &*shared;
            step("first", async |_| if once::attempt().number() == 1 { Err(Failure::Own) } else { Ok(0) }).await?;
            waiting.fetch_add(1, SeqCst);
            order(store, "order", gate.run().map(Ok)).await
        }
    };
    let job = once.operation("job").recover(work).unwrap();
    once.recovery().only(["job"]).start().unwrap();
    for key in 0..JOBS {
        job.execute(&key, ()).await.unwrap_err();
    }
    eventually("every job is in its last attempt", async || (waiting.load(SeqCst) == JOBS).then_some(())).await;
    gate.started(2).await;
    // No event shows that a deadline has not fired.
    tokio::time::sleep(timeout + millis(200)).await;
    Key::new(Ok(once.clone())).run(order(&store, "live", async { Ok(0) })).await.unwrap();
    assert_eq!(gate.runs(), 2);
    gate.open();
    eventually("every job has committed", async || (orders().await == JOBS as i64 + 1).then_some(())).await;
    once.shutdown().await;
    assert_eq!((gate.runs(), waiting.load(SeqCst), events.count("parked")), (JOBS, JOBS, 0));
}
