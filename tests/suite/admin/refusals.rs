//! An error that becomes a response later names its own record or none, and never another call's.

use futures_util::FutureExt;
use once::http::Rejection;
use once::{Error, Namespace, Once, RecordId, step_at_most_once};
use once_tests::{Front, Logs, on_both_fronts, post};

on_both_fronts! {
    a_handler_that_returns_the_first_of_two_refusals_names_neither,
}

fn id(key: &str) -> RecordId {
    RecordId::new(Namespace::Function("notify"), None, key)
}

fn named(error: Error) -> Option<RecordId> {
    Rejection::from(error).record_id()
}

/// `Error::OutcomeUnknown`, as the caller's error type.
async fn unknown<E: From<Error>>(once: &Once, key: &str) -> E {
    let mail = || step_at_most_once("mail", async |_| Err::<(), E>(Error::Mismatch.into()));
    let _ = once.operation("notify").execute(key, &(), mail).await;
    once.operation("notify").execute(key, &(), mail).await.err().unwrap()
}

/// `Error::Codec`.
async fn undecodable(once: &Once, key: &str) -> Error {
    once.operation("notify").execute(key, &(), async || Ok::<_, Error>(1)).await.unwrap();
    once.operation("notify").execute(key, &(), async || Ok::<_, Error>(vec![1])).await.unwrap_err()
}

async fn in_work(once: &Once, work: impl Future<Output = ()>) {
    once.operation("outer").execute("k", &(), || work.map(Ok::<_, Error>)).await.unwrap();
}

#[tokio::test]
async fn outside_work_only_the_log_names_a_bare_error() {
    let (once, logs) = (Once::builder().build().unwrap(), Logs::default());
    let errors = logs.capture(async { [unknown(&once, "a").await, unknown(&once, "b").await] }).await;
    assert_eq!(errors.map(named), [None, None]);
    assert_eq!(["a", "b"].map(|key| logs.count(&format!("needs an operator id={}", id(key)))), [1, 1]);
}

#[tokio::test]
async fn work_that_was_refused_over_two_records_names_neither() {
    let once = Once::builder().build().unwrap();
    let work = async { assert_eq!([unknown(&once, "a").await, unknown(&once, "b").await].map(named), [None, None]) };
    in_work(&once, work).await;
}

async fn a_handler_that_returns_the_first_of_two_refusals_names_neither(front: Front) {
    let app = front.scripted(Once::builder(), async |_, _| {
        let once = Once::current().unwrap();
        let [first, _]: [Error; 2] = [unknown(&once, "a").await, unknown(&once, "b").await];
        first
    });
    let answer = post("/").key("k").to(&app).await;
    answer.assert_problem(500, "idempotency_outcome_unknown");
    assert_eq!(answer.json().get("instance"), None);
}

#[tokio::test]
async fn work_that_was_refused_over_one_record_names_it_each_time() {
    let once = Once::builder().build().unwrap();
    let work = async {
        let errors = [unknown(&once, "a").await, once.task_scope(unknown(&once, "a")).await, Error::RecordUnreadable];
        assert_eq!(errors.map(named), [Some(id("a")), Some(id("a")), None]);
    };
    in_work(&once, work).await;
}

#[tokio::test]
async fn an_error_with_a_cause_carries_its_record_anywhere() {
    let once = Once::builder().build().unwrap();
    let errors = [undecodable(&once, "a").await, undecodable(&once, "b").await];
    assert_eq!(std::thread::spawn(|| errors.map(named)).join().unwrap(), [Some(id("a")), Some(id("b"))]);
    let work = async {
        let errors = [undecodable(&once, "c").await, unknown(&once, "d").await, undecodable(&once, "e").await];
        assert_eq!(errors.map(named), ["c", "d", "e"].map(|key| Some(id(key))));
    };
    in_work(&once, work).await;
}

#[tokio::test]
async fn a_call_whose_error_type_is_a_rejection_names_its_record() {
    let once = Once::builder().build().unwrap();
    let check = async |key| assert_eq!(unknown::<Rejection>(&once, key).await.record_id(), Some(id(key)));
    check("a").await;
    in_work(&once, async {
        check("b").await;
        check("c").await;
    })
    .await;
}

#[tokio::test]
async fn a_replayed_error_does_not_take_the_record_of_a_new_one() {
    let once = Once::builder().build().unwrap();
    let stored = once.operation("stored").store_err(|_: &Error| true);
    let call = async || stored.execute("k", &(), async || Err::<(), _>(unknown(&once, "a").await)).await.unwrap_err();
    call().await;
    in_work(&once, async { assert_eq!([call().await, unknown(&once, "b").await].map(named), [None, None]) }).await;
}
