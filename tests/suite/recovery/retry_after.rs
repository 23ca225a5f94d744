//! A provider says when to come back.

use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Router, routing};
use once::{Status, idempotent, step};
use once_tests::post;

use super::{Job, Shop, on_a_manual_clock};
use crate::HOUR;
use crate::steps::Failure;

const SECOND: Duration = Duration::from_secs(1);

#[idempotent(name = "rate limited", background)]
async fn rate_limited(State(shop): State<Shop>, wait: String) -> impl IntoResponse {
    shop.gate.run().await;
    (StatusCode::TOO_MANY_REQUESTS, [("retry-after", wait)])
}

#[tokio::test]
async fn a_handlers_retry_after_is_the_least_wait_as_seconds_or_as_a_date() {
    let date = httpdate::fmt_http_date(SystemTime::now() + HOUR);
    for (header, too_early, in_time) in
        [("60", 59, 60), (" 60 ", 59, 60), (&*date, 3000, 3600), ("soon", 0, 1), ("-5", 0, 1)]
    {
        let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
        let once = builder().build().unwrap();
        let recovery = once.recovery().only(["rate limited"]).provide(shop.clone()).manual().unwrap();
        let app = Router::new().route("/", routing::post(rate_limited)).layer(Extension(once)).with_state(shop.clone());
        let mut runs = Vec::new();
        for wait in [0, too_early, in_time - too_early] {
            clock.advance(SECOND * wait);
            // The sender's own retries do not shorten the wait.
            assert_eq!(post("/").key("k").body(header.to_owned()).to(&app).await.status, 202);
            recovery.run_due().await.unwrap();
            runs.push(shop.gate.runs());
        }
        assert_eq!(runs, [1, 1, 2], "{header}");
    }
}

#[tokio::test]
async fn the_last_attempt_comes_in_time_however_long_the_wait() {
    let (builder, clock, _) = on_a_manual_clock();
    let job = Job::new(async |shop, _| {
        once::retry_after(Duration::MAX);
        step("charge", async |_| if once::attempt().is_last() { Ok(7) } else { shop.effects.fail("charge") }).await
    });
    let instance = job.on(builder());
    instance.call().await.unwrap_err();
    clock.advance(HOUR * 23);
    assert_eq!(instance.run_due().await, 0);
    clock.advance(SECOND * 51 * 60);
    assert_eq!((instance.run_due().await, instance.status().await), (1, Status::Complete(7)));
}

#[tokio::test]
async fn a_callees_wait_holds_for_its_caller_only_if_it_fails() {
    for (callee_fails, due_in) in [(true, 60), (false, 1)] {
        let (builder, ..) = on_a_manual_clock();
        let job = Job::new(move |_, _| async move {
            let charge = async || {
                once::retry_after(SECOND * 60);
                if callee_fails { Err(Failure::Own) } else { Ok(1) }
            };
            once::Once::current().unwrap().operation("charge").execute("k", &(), charge).await?;
            Err(Failure::Own)
        });
        let instance = job.on(builder());
        instance.call().await.unwrap_err();
        assert_eq!(instance.report().await.due_in.unwrap().as_secs_f64().ceil(), f64::from(due_in));
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_was_asked_for_early_in_a_long_attempt_leaves_time_for_the_last() {
    let (builder, ..) = on_a_manual_clock();
    let job = Job::new(async |shop, _| {
        once::retry_after(Duration::MAX);
        step("charge", async |_| {
            tokio::time::sleep(SECOND * 30).await;
            shop.effects.fail("charge")
        })
        .await
    });
    let instance = job.on(builder().resume_within(SECOND * 100).runtime(tokio::runtime::Handle::current()));
    instance.call().await.unwrap_err();
    let report = instance.once.describe(instance.id).await.unwrap().unwrap();
    assert_eq!(report.due_in.map(|wait| wait.as_secs_f64().round()), Some(20.0), "the last must begin by 50 s");
}
