//! Work that calls a guarded function, and turns its refusal into a failure of its own.

use axum::http::StatusCode;
use futures_util::FutureExt;
use once::{Error, Once};
use once_tests::{Fault, Faulty, Front, Work, on_both_fronts, post};

use crate::functions::PayError;

on_both_fronts! {
    a_failure_that_follows_a_retryable_refusal_is_not_stored,
    a_refusal_reaches_the_handler_through_other_functions_and_task_scopes,
    a_failure_after_the_refused_call_went_through_is_stored,
}

async fn pay(once: &Once, work: &Work) -> Result<usize, Error> {
    once.operation("pay").execute("k", &(), async || Ok(work.run().await)).await
}

async fn a_failure_that_follows_a_retryable_refusal_is_not_stored(front: Front) {
    let (store, payment) = (Faulty::default(), Work::held());
    let (inner, shared) = (Once::builder().store(store.clone()).build().unwrap(), payment.clone());
    let other_caller = inner.clone();
    let app = front.scripted(Once::builder(), move |_, _| {
        let (inner, payment) = (inner.clone(), shared.clone());
        async move { pay(&inner, &payment).await.map(|run| format!("paid {run}")).map_err(|_| StatusCode::CONFLICT) }
    });
    let retry = async {
        payment.started(1).await;
        assert_eq!(post("/").key("k").to(&app).await.status, 409);
        store.fail("claim", Fault::Refuse);
        assert_eq!(post("/").key("k").to(&app).await.status, 409);
        store.heal();
        payment.open();
    };
    tokio::join!(pay(&other_caller, &payment), retry).0.unwrap();
    post("/").key("k").to(&app).await.assert_ran("paid 1");
    assert_eq!((app.work.runs(), payment.runs()), (3, 1));
}

async fn a_refusal_reaches_the_handler_through_other_functions_and_task_scopes(front: Front) {
    let (inner, payment) = (Once::builder().build().unwrap(), Work::held());
    let (shared, other_caller) = (payment.clone(), inner.clone());
    let app = front.scripted(Once::builder(), move |_, _| {
        let (inner, payment) = (inner.clone(), shared.clone());
        async move {
            let order = inner.operation("order").store_err(|_: &PayError| true);
            let order = order.execute("k", &(), async || pay(&inner, &payment).await.map_err(|_| PayError::Declined));
            inner.task_scope(order).await.map(|run| format!("paid {run}")).map_err(|_| StatusCode::BAD_REQUEST)
        }
    });
    let mut running = Box::pin(pay(&other_caller, &payment));
    assert!((&mut running).now_or_never().is_none());
    assert_eq!(post("/").key("k").to(&app).await.status, 400);
    payment.open();
    running.await.unwrap();
    post("/").key("k").to(&app).await.assert_ran("paid 1");
}

async fn a_failure_after_the_refused_call_went_through_is_stored(front: Front) {
    let app = front.scripted(Once::builder(), async |_, _| {
        let (store, payment) = (Faulty::default(), Work::default());
        let inner = Once::builder().store(store.clone()).build().unwrap();
        store.fail("claim", Fault::Refuse);
        pay(&inner, &payment).await.unwrap_err();
        store.heal();
        pay(&inner, &payment).await.unwrap();
        (StatusCode::PAYMENT_REQUIRED, "declined")
    });
    post("/").key("k").to(&app).await;
    post("/").key("k").to(&app).await.assert_replay("declined");
}
