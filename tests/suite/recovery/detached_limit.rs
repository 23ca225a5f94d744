//! `detached_limit` ends work that is stuck, and not work that is long.

use std::time::Duration;

use axum::extract::State;
use axum::{Extension, Json, Router, routing};
use futures_util::FutureExt;
use once::{Error, idempotent, step, step_at_most_once};
use once_tests::{Events, post};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::{Shop, on_a_manual_clock};
use crate::millis;
use crate::steps::Outcome;

#[idempotent(name = "limit::part", key = number, skip(shop))]
async fn part(shop: &Shop, number: u32) -> Outcome {
    sleep(millis(800)).await;
    shop.effects.add("call")
}

async fn many_parts(shop: &Shop, as_calls: bool) -> Outcome {
    for number in 0..8 {
        if as_calls {
            part(shop, number).await?;
        } else {
            step_at_most_once(number, async |_| (sleep(millis(800)).await, shop.effects.add("step")).1).await?;
        }
    }
    Ok(0)
}

#[idempotent(name = "limit::long", background, detached_limit = "3s")]
async fn long(State(shop): State<Shop>, Json(as_calls): Json<bool>) -> String {
    many_parts(&shop, as_calls).await.is_ok().to_string()
}

#[idempotent(name = "limit::detached", key = 1, skip(shop), detach, detached_limit = "3s")]
async fn detached(shop: Shop) -> Outcome {
    many_parts(&shop, false).await
}

#[idempotent(name = "limit::slow", background, detached_limit = "3s")]
async fn slow(State(shop): State<Shop>, Json(seconds): Json<u64>) -> Result<String, Error> {
    let work = async |_| {
        shop.gate.run().await;
        sleep(Duration::from_secs(seconds)).await;
        Ok("true".to_owned())
    };
    step("slow", work).await
}

/// Runs one request to its end. Returns its shop, and how often it was cancelled.
async fn finish(path: &str, body: impl ToString + Copy) -> (Shop, usize) {
    let ((builder, clock, _), shop, events) = (on_a_manual_clock(), Shop::default(), Events::default());
    let once = builder().runtime(Handle::current()).observer(events.clone()).build().unwrap();
    once.recovery().only(["limit::long", "limit::slow"]).provide(shop.clone()).start().unwrap();
    let routes = Router::new().route("/long", routing::post(long)).route("/slow", routing::post(slow));
    let app = routes.layer(Extension(once.clone())).with_state(shop.clone());
    assert_eq!(post(path).key("k").json(body).to(&app).await.status, 202);
    for _ in 0..60 {
        sleep(millis(1000)).await;
        clock.advance(millis(1000));
    }
    post(path).key("k").json(body).to(&app).await.assert_replay("true");
    (shop, events.count("interrupted"))
}

#[tokio::test(start_paused = true)]
async fn the_limit_starts_again_when_a_step_or_a_guarded_call_ends() {
    for as_calls in [false, true] {
        let (shop, cancelled) = finish("/long", as_calls).await;
        assert_eq!((shop.effects.all().len(), cancelled), (8, 0));
    }
    let (once, shop) = (once::Once::builder().build().unwrap(), Shop::default());
    assert!(once.task_scope(detached(shop.clone())).now_or_never().is_none());
    once.drain().await;
    assert_eq!(shop.effects.all().len(), 8);
}

#[tokio::test(start_paused = true)]
async fn the_limit_doubles_with_each_attempt_that_it_ends() {
    for (seconds, attempts) in [(2, 1), (4, 2), (11, 3), (13, 4)] {
        let (shop, cancelled) = finish("/slow", seconds).await;
        assert_eq!((shop.gate.runs(), cancelled), (attempts, attempts - 1), "{seconds} s");
    }
}
