//! Metrics and logs.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::extract::Request;
use axum::response::IntoResponse;
use axum::{Router, routing};
use once::observe::OpenTelemetry;
use once::store::MemoryStore;
use once::{Fingerprint, IdempotencyLayer, OnInterrupt, Once, OnceBuilder};
use once_tests::{Fault, Faulty, Front, Logs, Planted, Work, post};
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};

/// Causes every outcome.
async fn exercise(builder: impl Fn() -> OnceBuilder) {
    let (store, work) = (Faulty::default(), Work::held());
    let slow = work.clone();
    let handler = async move |request: Request| match request.uri().path() {
        "/slow" => slow.answer().await.into_response(),
        "/large" => "too large to keep".into_response(),
        "/events" => [("content-type", "text/event-stream")].into_response(),
        "/panic" => std::panic::resume_unwind(Box::new(())),
        _ => ().into_response(),
    };
    let guard = |builder: OnceBuilder| {
        let once = builder.build().unwrap();
        (Router::new().fallback(routing::any(handler.clone())).layer(IdempotencyLayer::new(once.clone())), once)
    };
    let strict =
        builder().store(store.clone()).require_key(true).max_body(8).max_response(8).on_interrupt(OnInterrupt::Hold);
    let (app, once) = guard(strict.scope(|head| head.headers.contains_key("x-nobody").then_some("")));

    let first = post("/slow").key("slow").spawn(&app);
    work.started(1).await;
    post("/slow").key("slow").to(&app).await;
    work.open();
    first.await.unwrap();
    for path in ["/slow", "/large", "/large", "/events", "/events", "/panic", "/panic"] {
        let _ = post(path).key(&path[1..]).spawn(&app).await;
        once.drain().await;
    }
    let fingerprint = Fingerprint::of_request(&"POST".parse().unwrap(), &"/".parse().unwrap(), None, b"");
    Planted::new(Front::Layer.id("corrupt"), fingerprint).completed(&store, b"?").await;
    let broken = Body::from_stream(futures_util::stream::iter([Err::<&str, _>("reset")]));
    let calls = [
        post("/").method("GET"),
        post("/"),
        post("/").key(""),
        post("/").key("slow"),
        post("/").key("corrupt"),
        post("/").key("k").header("x-nobody", "1"),
        post("/").key("k").body("over the limit"),
        post("/").key("k").body(broken),
    ];
    for call in calls {
        call.to(&app).await;
    }
    store.fail("claim", Fault::Refuse);
    post("/").key("k").to(&app).await;
    post("/").key("k").to(&guard(builder().store(store).fail_open(true)).0).await;
    post("/").key("k").to(&guard(builder().store(MemoryStore::new())).0).await;
    once.operation("").execute("k", &(), async || Ok::<_, once::Error>(())).await.unwrap_err();
}

#[tokio::test]
async fn the_opentelemetry_exporter_gets_every_outcomes_count() {
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    exercise(|| Once::builder().observer(OpenTelemetry::new(&provider.meter("test")))).await;
    let key = crate::steps::Key::new(Once::builder().observer(OpenTelemetry::new(&provider.meter("test"))).build());
    key.fail_after(crate::steps::Effects::default().step("a name from data")).await;
    key.once.forget_step(key.id, "a name from data").await.unwrap();
    provider.force_flush().unwrap();

    let mut found = BTreeMap::new();
    let exported = exporter.get_finished_metrics().unwrap();
    for metric in exported.last().unwrap().scope_metrics().flat_map(|scope| scope.metrics()) {
        match metric.data() {
            AggregatedMetrics::U64(MetricData::Sum(sum)) => found.extend(sum.data_points().map(|point| {
                let attribute = point.attributes().next().unwrap();
                (format!("{} {}={}", metric.name(), attribute.key, attribute.value), point.value())
            })),
            AggregatedMetrics::U64(MetricData::Gauge(gauge)) => {
                found.extend(gauge.data_points().map(|point| (metric.name().to_owned(), point.value().min(1))));
            }
            AggregatedMetrics::F64(MetricData::Histogram(histogram)) => {
                found.extend(histogram.data_points().map(|point| (metric.name().to_owned(), point.count().min(1))));
            }
            other => panic!("{other:?}"),
        }
    }
    let once_each = "replayed bypassed failed_open in_progress mismatch missing_key invalid_key invalid_scope \
                     request_too_large request_unreadable response_too_large not_replayable outcome_unknown \
                     store_unavailable record_unreadable misconfigured";
    let outcomes = once_each.split(' ').map(|outcome| (outcome, 1)).chain([("acquired", 6)]);
    let mut expected: BTreeMap<_, _> =
        outcomes.map(|(outcome, count)| (format!("once.requests outcome={outcome}"), count)).collect();
    expected.extend(
        [
            "once.incidents kind=interrupted",
            "once.steps outcome=ran",
            "once.interventions action=forget_step",
            "once.memory.usage",
            "once.store.duration",
        ]
        .map(|name| (name.to_owned(), 1)),
    );
    assert_eq!(found, expected);
}

#[tokio::test]
async fn the_log_names_an_interrupted_record_and_holds_no_secret() {
    let logs = Logs::default();
    let app = Front::Attribute.scripted(Once::builder(), async |run, _| {
        if run == 1 { std::panic::resume_unwind(Box::new(())) } else { "secret" }
    });
    let calls = async {
        for _ in 0..3 {
            let call = post("/").key("secret").header("authorization", "secret").body("secret").to(&app);
            let _ = futures_util::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(call)).await;
        }
    };
    logs.capture(calls).await;
    let log = logs.text();
    assert!(
        log.contains(&Front::Attribute.id("secret").to_string()) && log.contains("replayed") && !log.contains("secret"),
        "{log}"
    );
}

#[tokio::test]
async fn recovery_reports_the_due_and_the_parked_keys_as_gauges() {
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    let clock = once::store::ManualClock::new();
    let store = once_tests::Faulty::over(once::store::MemoryStore::builder().clock(clock.clone()).build());
    let once = Once::builder().store(store.clone()).build().unwrap();
    let fails = async |()| once::step("a", async |_| Err::<(), _>(once::Error::InvalidScope)).await;
    let [due, parked] =
        [2, 1].map(|limit| once.operation(&format!("at most {limit}")).max_attempts(limit).recover(fails).unwrap());
    once.recovery().concurrency(0).start().unwrap();
    for (key, work) in [&due, &due, &parked].into_iter().enumerate() {
        work.execute(&key, ()).await.unwrap_err();
    }
    clock.advance(std::time::Duration::from_secs(60));

    let watcher = Once::builder().store(store).observer(OpenTelemetry::new(&provider.meter("test"))).build().unwrap();
    watcher.recovery().concurrency(0).start().unwrap();
    let gauges = async || {
        provider.force_flush().unwrap();
        let (exported, mut found) = (exporter.get_finished_metrics().unwrap(), Vec::new());
        for metric in exported.last()?.scope_metrics().flat_map(|scope| scope.metrics()) {
            match metric.data() {
                AggregatedMetrics::U64(MetricData::Gauge(gauge)) => found.extend(gauge.data_points().map(|point| {
                    format!("{} {} {}", metric.name(), point.attributes().next().unwrap().value, point.value())
                })),
                AggregatedMetrics::F64(MetricData::Gauge(gauge)) => {
                    found.extend(gauge.data_points().map(|point| format!("{} {:.0}", metric.name(), point.value())));
                }
                _ => {}
            }
        }
        found.sort();
        Some(found).filter(|found| !found.is_empty())
    };
    let expected = ["once.backlog.keys due 2", "once.backlog.keys parked 1", "once.backlog.oldest_age 60"];
    assert_eq!(once_tests::eventually("the backlog is reported", gauges).await, expected);
}
