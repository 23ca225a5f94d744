//! An error that becomes a response inside guarded work names that work's record, and the log names the callee's.

use futures_util::FutureExt;
use once::http::Rejection;
use once::{Error, Namespace, Once, RecordId, step_at_most_once};
use once_tests::{Front, Logs, on_both_fronts, post};

on_both_fronts! {
    a_handler_that_returns_a_callees_refusal_names_its_own_record,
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
async fn inside_work_every_error_names_that_works_record_and_the_log_each_callee() {
    let once = Once::builder().build().unwrap();
    let logs = Logs::default();
    let outer = RecordId::new(Namespace::Function("outer"), None, "k");
    let work = async {
        let errors =
            [unknown(&once, "a").await, once.task_scope(unknown(&once, "b")).await, undecodable(&once, "c").await];
        assert_eq!(errors.map(named), [Some(outer); 3]);
        // The callee's own step makes this one.
        assert_eq!(unknown::<Rejection>(&once, "d").await.record_id(), Some(id("d")));
        assert_eq!(named(Error::Mismatch), None);
    };
    logs.capture(in_work(&once, work)).await;
    assert_eq!(["a", "b", "c"].map(|key| logs.count(&format!("needs an operator id={}", id(key)))), [1; 3]);
    assert_eq!(logs.count(&format!("id={} caller={outer}", id("c"))), 1, "{}", logs.text());
}

async fn a_handler_that_returns_a_callees_refusal_names_its_own_record(front: Front) {
    let app = front.scripted(Once::builder(), async |_, _| {
        let once = Once::current().unwrap();
        let [first, _]: [Error; 2] = [unknown(&once, "a").await, unknown(&once, "b").await];
        first
    });
    let answer = post("/").key("k").to(&app).await;
    answer.assert_problem(500, "idempotency_outcome_unknown");
    assert_eq!(answer.json()["instance"], front.id("k").to_string());
}

#[tokio::test]
async fn outside_work_an_error_with_a_cause_carries_its_record_to_any_thread() {
    let once = Once::builder().build().unwrap();
    let errors = [undecodable(&once, "a").await, undecodable(&once, "b").await];
    assert_eq!(std::thread::spawn(|| errors.map(named)).join().unwrap(), [Some(id("a")), Some(id("b"))]);
}

#[tokio::test]
async fn outside_work_a_call_whose_error_type_is_a_rejection_names_its_record() {
    let once = Once::builder().build().unwrap();
    assert_eq!(unknown::<Rejection>(&once, "a").await.record_id(), Some(id("a")));
}
