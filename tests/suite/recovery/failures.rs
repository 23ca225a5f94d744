//! An unfinished key keeps its latest failure, and one that no caller gets is logged.

use std::time::SystemTime;

use axum::http::StatusCode;
use axum::{Extension, Router, routing};
use futures_util::TryStreamExt;
use once::{BoxError, Keyring, Namespace, Once, RecordId, Resolution, Status, idempotent, step};
use once_tests::{AnyStore, Fault, Logs, on_every_store, post};

use super::{Job, on_a_manual_clock};
use crate::HOUR;

on_every_store! {
    the_latest_failure_replaces_the_one_before_and_goes_with_the_result,
}

/// Its step fails in this many attempts.
fn failing(failures: u32) -> Job {
    Job::new(move |shop, _| async move {
        let attempt = once::attempt().number();
        let fail = || Err(once::Error::InvalidKey(format!("is number {attempt:04}").leak()).into());
        step("charge", async |_| if attempt <= failures { fail() } else { shop.effects.add("charge") }).await
    })
}

async fn the_latest_failure_replaces_the_one_before_and_goes_with_the_result(store: &AnyStore) {
    let (job, began) = (failing(2), SystemTime::now() - HOUR);
    let instance = job.on(store.builder().encryption(Keyring::new([7; 32])));
    for attempt in 1..=2 {
        instance.call().await.unwrap_err();
        let failure = instance.report().await.failure.unwrap();
        assert_eq!((failure.attempt, failure.step.as_deref()), (attempt, Some("charge")));
        assert!(failure.text.contains(&format!("number 000{attempt}")) && failure.time > began, "{failure:?}");
    }
    let listed: Vec<_> = instance.once.unfinished().map_ok(|key| key.id).try_collect().await.unwrap();
    assert_eq!(listed, [instance.id]);
    let without_the_keyring = store.builder().build().unwrap().describe(instance.id).await.unwrap().unwrap();
    assert_eq!(without_the_keyring.failure, None);
    assert_eq!((instance.call().await.unwrap(), instance.report().await.failure), (1, None));
}

#[tokio::test]
async fn a_thousand_failures_store_no_more_than_two_and_none_outlasts_its_key() {
    let (builder, _, store) = on_a_manual_clock();
    let (instance, mut used) = (failing(1000).on(builder()), Vec::new());
    for _ in 0..1000 {
        instance.call().await.unwrap_err();
        used.push(store.inner.used_bytes());
    }
    assert_eq!(used[1], used[999]);
    instance.call().await.unwrap();
    instance.once.forget(instance.id).await.unwrap();
    assert_eq!(store.inner.used_bytes(), 0);
    for resolves in [false, true] {
        instance.call().await.unwrap_err();
        if resolves {
            instance.once.resolve(instance.id, Resolution::value(&1)).await.unwrap();
        }
        instance.once.forget(instance.id).await.unwrap();
        assert_eq!(store.inner.used_bytes(), 0);
    }
}

#[tokio::test]
async fn a_failure_that_cannot_be_stored_changes_nothing_else() {
    for fault in [Fault::Refuse, Fault::LoseReply] {
        let ((builder, clock, store), job) = (on_a_manual_clock(), failing(1));
        let instance = job.on(builder());
        store.fail("failure", fault);
        instance.call().await.unwrap_err();
        let listed: Vec<_> = instance.once.unfinished().try_collect().await.unwrap();
        assert!(matches!(&listed[..], [key] if key.failure.is_none()), "{listed:?}");
        clock.advance(HOUR);
        assert_eq!((instance.run_due().await, instance.status().await), (1, Status::Complete(1)));
    }
}

#[derive(Debug, thiserror::Error)]
enum Layered {
    #[error("the mail was not sent")]
    Mail(#[source] std::io::Error),
    #[error(transparent)]
    Once(#[from] once::Error),
}

fn layered() -> Layered {
    Layered::Mail(std::io::Error::other("no route"))
}

macro_rules! error_types {
    ($($(#[$derive:meta])* $name:ident;)*) => {$(
        $(#[$derive])*
        struct $name;

        impl From<once::Error> for $name {
            fn from(_: once::Error) -> Self {
                Self
            }
        }
    )*};
}

error_types! { #[derive(Debug)] OnlyDebug; OnlyDisplay; Opaque; }

impl std::fmt::Display for OnlyDisplay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (0..1_000_000).try_for_each(|_| f.write_str("€"))
    }
}

#[tokio::test]
async fn the_text_is_the_best_that_the_errors_type_can_give() {
    macro_rules! text_of {
        ($name:literal, $type:ty, $error:expr) => {{
            #[idempotent(name = $name, key = 1, recover)]
            async fn work() -> Result<(), $type> {
                step("one", async |_| Ok::<_, once::Error>(())).await?;
                Err($error)
            }
            let once = Once::builder().build().unwrap();
            let _ = tokio::spawn(once.task_scope(async { work().await.is_ok() })).await;
            let key = once.describe(RecordId::new(Namespace::Function($name), None, "1")).await.unwrap().unwrap();
            key.failure.unwrap().text
        }};
    }
    fn panics() -> Opaque {
        panic!("order {} is odd", 7)
    }
    assert_eq!(text_of!("error", Layered, layered()), "the mail was not sent: no route");
    assert_eq!(text_of!("boxed", BoxError, layered().into()), "the mail was not sent: no route");
    assert_eq!(text_of!("anyhow", anyhow::Error, anyhow::anyhow!("inner").context("outer")), "outer: inner");
    assert_eq!(text_of!("debug", OnlyDebug, OnlyDebug), "OnlyDebug");
    assert_eq!(text_of!("display", OnlyDisplay, OnlyDisplay), "€".repeat(341));
    assert!(text_of!("opaque", Opaque, Opaque).contains("Opaque"));
    assert_eq!(text_of!("panic", Opaque, panics()), "panicked: order 7 is odd");
}

#[tokio::test]
async fn only_a_failure_that_no_caller_gets_is_logged_and_every_attempts_span_has_the_id() {
    let ((builder, clock, _), logs) = (on_a_manual_clock(), Logs::default());
    let instance = failing(2).on(builder());
    logs.capture(instance.call()).await.unwrap_err();
    clock.advance(HOUR);
    logs.capture(instance.run_due()).await;
    assert_eq!((logs.count("number 0001"), logs.count("number 0002")), (0, 1), "{}", logs.text());
    let lines =
        |text: &str| logs.text().lines().filter(|line| line.contains(text)).map(Into::into).collect::<Vec<String>>();
    assert!(lines("number 0002")[0].contains("WARN"));
    let steps = lines("idempotency step ended");
    assert!(steps.len() == 2 && steps.iter().all(|line| line.contains(&instance.id.to_string())), "{steps:?}");
}

const BODY: &str = "card 4242\nis blocked";

#[idempotent(name = "bad gateway", recover)]
async fn bad_gateway() -> (StatusCode, String) {
    step("one", async |_| Ok::<_, once::Error>(())).await.unwrap();
    (StatusCode::BAD_GATEWAY, BODY.repeat(100))
}

#[tokio::test]
async fn a_responses_body_is_kept_in_part_delivered_whole_and_never_logged() {
    let ((builder, clock, _), logs) = (on_a_manual_clock(), Logs::default());
    let once = builder().build().unwrap();
    let recovery = once.recovery().only(["bad gateway"]).manual().unwrap();
    let app = Router::new().route("/", routing::post(bad_gateway)).layer(Extension(once.clone()));
    assert_eq!(post("/").key("k").to(&app).await.body, BODY.repeat(100));
    clock.advance(HOUR);
    logs.capture(recovery.run_due()).await.unwrap();
    let key = once.describe(RecordId::new(Namespace::Handlers, None, "k")).await.unwrap().unwrap();
    let text = key.failure.unwrap().text;
    assert!(text.len() == 1024 && text.starts_with(&format!("502 Bad Gateway: {BODY}")), "{text}");
    assert_eq!((logs.count("502 Bad Gateway"), logs.count("card 4242")), (1, 0));
}
