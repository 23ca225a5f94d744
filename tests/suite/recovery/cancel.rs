//! Cancelling: a running step ends, and no other starts.

use axum::{Extension, Router, routing};
use once::store::State;
use once::{Error, Namespace, RecordId, Resolution, Status, idempotent, step};
use once_tests::{AnyStore, Events, Fault, on_every_store, post};

use super::{Instance, Job, Shop, on_a_manual_clock};
use crate::HOUR;
use crate::steps::{Failure, refusal};

on_every_store! {
    the_running_step_is_saved_and_a_retry_goes_on_after_it,
    work_with_no_step_left_completes,
    a_key_that_waits_is_stopped_and_can_be_resolved,
}

/// It waits at the gate inside its first step, and ignores the error of its second.
fn export() -> Job {
    Job::new(async |Shop { effects, gate }, _| {
        once::step_at_most_once("first", async |_| effects.add(format!("first {}", gate.run().await))).await?;
        effects.step("second").await.or(Ok(0))
    })
}

/// Cancels the key from `operator` while its first call is at the gate. Returns what that call gets.
async fn cancel_midway(job: &Job, instance: &Instance, operator: &once::Once) -> Result<usize, Failure> {
    job.shop.gate.hold();
    let cancel = async {
        job.shop.gate.started(1).await;
        for _ in 0..2 {
            operator.cancel(instance.id).await.unwrap();
        }
        let report = instance.report().await;
        assert!(report.is_cancelled && matches!(report.state, State::Running(_)), "{report:?}");
        assert!(matches!(operator.retry(instance.id).await, Err(Error::InProgress)));
        assert!(matches!(operator.forget(instance.id).await, Err(Error::InProgress)));
        job.shop.gate.open();
    };
    tokio::join!(instance.call(), Box::pin(cancel)).0
}

async fn the_running_step_is_saved_and_a_retry_goes_on_after_it(store: &AnyStore) {
    let (job, events) = (export(), Events::default());
    let instance = job.on(store.builder().observer(events.clone()).max_attempts(1));
    let operator = store.builder().observer(events.clone()).build().unwrap();
    assert!(matches!(refusal(cancel_midway(&job, &instance, &operator).await), Error::Cancelled));
    assert!(matches!(refusal(instance.call().await), Error::Cancelled));
    assert_eq!((instance.status().await, instance.run_due().await), (Status::Cancelled, 0));
    assert_eq!((job.effects(), instance.report().await.failure), (vec!["first 1".into()], None));
    assert_eq!(["cancel", "parked", "lease_lost", "interrupted"].map(|name| events.count(name)), [1, 0, 0, 0]);
    assert_eq!(operator.backlog().await.unwrap(), Default::default());

    operator.retry(instance.id).await.unwrap();
    assert_eq!((instance.run_due().await, job.effects()), (1, vec!["first 1".into(), "second".into()]));
    assert!(matches!(operator.cancel(instance.id).await, Err(Error::AlreadyComplete)));
}

async fn work_with_no_step_left_completes(store: &AnyStore) {
    let job = Job::new(async |shop, _| Ok(shop.gate.run().await));
    let instance = job.on(store.builder());
    assert_eq!(cancel_midway(&job, &instance, &store.builder().build().unwrap()).await.unwrap(), 1);
    assert_eq!((instance.call().await.unwrap(), job.shop.gate.runs()), (1, 1));
}

async fn a_key_that_waits_is_stopped_and_can_be_resolved(store: &AnyStore) {
    for max_attempts in [1, 9] {
        let job = Job::new(async |shop, _| step("charge", async |_| shop.effects.fail("charge")).await);
        let instance = job.on(store.builder().max_attempts(max_attempts));
        assert!(matches!(instance.once.cancel(instance.id).await, Err(Error::NotFound(_))));
        instance.call().await.unwrap_err();
        instance.once.cancel(instance.id).await.unwrap();
        instance.once.forget_step(instance.id, "charge").await.unwrap();
        let report = instance.report().await;
        assert!(matches!(report.state, State::Cancelled(_)) && report.failure.is_some(), "{report:?}");
        assert_eq!((report.due_in, report.park_reason, instance.run_due().await), (None, None, 0));
        instance.once.resolve(instance.id, Resolution::value(&9)).await.unwrap();
        assert_eq!((instance.call().await.unwrap(), job.effects().len()), (9, 1));
    }
}

#[tokio::test]
async fn a_key_whose_process_dies_before_or_after_the_cancel_is_not_recovered() {
    for has_lapsed in [false, true] {
        let ((builder, clock, _), job, events) = (on_a_manual_clock(), Job::checkout(), Events::default());
        job.die_on(builder()).await;
        let instance = job.on(builder().observer(events.clone()));
        clock.advance(HOUR * 2 * u32::from(has_lapsed));
        instance.once.cancel(instance.id).await.unwrap();
        for _ in 0..3 {
            clock.advance(HOUR * 24);
            assert_eq!((instance.run_due().await, instance.status().await), (0, Status::Cancelled));
        }
        assert_eq!((job.effects().len(), events.count("parked")), (1, 0));
    }
}

#[tokio::test]
async fn a_cancel_that_is_repeated_or_whose_reply_is_lost_holds() {
    for fault in [Fault::Repeat, Fault::LoseReply] {
        let ((builder, clock, store), job) = (on_a_manual_clock(), Job::checkout());
        job.die_on(builder()).await;
        let instance = job.on(builder());
        store.fail("take_over", fault);
        assert_eq!(instance.once.cancel(instance.id).await.is_ok(), fault == Fault::Repeat);
        store.heal();
        clock.advance(HOUR * 2);
        assert_eq!((instance.run_due().await, instance.status().await), (0, Status::Cancelled));
    }
}

#[idempotent(name = "cancelled export", background)]
async fn cancelled_export(shop: axum::extract::State<Shop>) -> String {
    shop.gate.answer().await
}

#[tokio::test]
async fn a_queued_request_never_runs_and_its_retry_is_told_so() {
    let ((builder, ..), shop) = (on_a_manual_clock(), Shop::default());
    let once = builder().build().unwrap();
    let recovery = once.recovery().only(["cancelled export"]).provide(shop.clone()).manual().unwrap();
    let app = Router::new().route("/", routing::post(cancelled_export));
    let app = app.layer(Extension(once.clone())).with_state(shop.clone());
    assert_eq!(post("/").key("k").to(&app).await.status, 202);
    once.cancel(RecordId::new(Namespace::Handlers, None, "k")).await.unwrap();
    post("/").key("k").to(&app).await.assert_problem(422, "idempotency_cancelled");
    assert_eq!((recovery.run_due().await.unwrap(), shop.gate.runs()), (0, 0));
}
