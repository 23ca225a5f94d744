//! What each kind of request and response leads to.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::AppendHeaders;
use futures_util::{StreamExt, stream};
use once::Once;
use once::http::OnOversize;
use once::store::{ManualClock, MemoryStore};
use once_tests::{Front, on_both_fronts, post, serve};

use crate::{HOUR, millis};

on_both_fronts! {
    a_retry_gets_the_first_status_headers_and_body,
    requests_without_a_key_or_a_guarded_method_all_run,
    a_required_key_that_is_missing_is_a_400,
    malformed_keys_are_a_400_that_names_the_cause,
    only_final_statuses_are_stored,
    an_answer_that_asks_for_the_request_again_is_not_stored,
    a_body_over_the_limit_is_a_413_before_any_claim,
    a_100_mib_chunked_body_is_refused_without_being_read,
    a_body_that_breaks_off_leaves_the_key_usable,
    an_oversize_response_is_delivered_and_never_run_again,
    an_oversize_response_can_be_rejected_instead,
    the_ttl_counts_from_completion_and_a_replay_does_not_extend_it,
    the_builders_names_filters_and_envelope_apply,
}

async fn a_retry_gets_the_first_status_headers_and_body(front: Front) {
    let app = front.scripted(Once::builder(), async |run, _| {
        let kept = [("location", "/orders/1"), ("cache-control", "no-store"), ("link", "a"), ("link", "b")];
        let dropped =
            [("set-cookie", "id=1"), ("date", "x"), ("connection", "x-hop"), ("x-hop", "1"), ("keep-alive", "1")];
        (StatusCode::CREATED, AppendHeaders(kept), AppendHeaders(dropped), format!("run {run}"))
    });
    let first = post("/").key("k").to(&app).await;
    first.assert_ran("run 1");
    assert_eq!(first.headers["set-cookie"], "id=1");

    let retry = post("/").key("k").to(&app).await;
    retry.assert_replay("run 1");
    assert_eq!(retry.status, 201);
    for name in ["location", "cache-control", "link", "content-type", "content-length"] {
        assert_eq!(retry.headers.get_all(name), first.headers.get_all(name), "{name}");
    }
    for name in ["set-cookie", "date", "connection", "x-hop", "keep-alive"] {
        assert!(!retry.headers.contains_key(name), "{name}");
    }
    assert_eq!(app.work.runs(), 1);
}

async fn requests_without_a_key_or_a_guarded_method_all_run(front: Front) {
    let app = front.app(Once::builder().max_body(4));
    post("/").body("over the limit").to(&app).await.assert_ran("run 1");
    post("/").body("over the limit").to(&app).await.assert_ran("run 2");
    post("/").method("GET").key("k").to(&app).await.assert_ran("run 3");
    post("/").method("GET").key("").to(&app).await.assert_ran("run 4");
    assert_eq!((app.events.count("claim"), app.events.count("bypassed")), (0, 4));

    for method in ["PUT", "PATCH", "DELETE"] {
        let first = post("/").method(method).key(method).to(&app).await;
        post("/").method(method).key(method).to(&app).await.assert_replay(first.text());
    }
    assert_eq!(app.work.runs(), 7);
}

async fn a_required_key_that_is_missing_is_a_400(front: Front) {
    let app = front.app(Once::builder().require_key(true));
    let answer = post("/").to(&app).await;
    answer.assert_problem(400, "idempotency_key_missing");
    assert_eq!(answer.headers["content-type"], "application/problem+json");
    let fields: Vec<_> = answer.json().as_object().unwrap().keys().cloned().collect();
    assert!(["type", "title", "status", "detail", "code"].iter().all(|field| fields.contains(&field.to_string())));
    post("/").method("GET").to(&app).await.assert_ran("run 1");
}

async fn malformed_keys_are_a_400_that_names_the_cause(front: Front) {
    let app = front.app(Once::builder());
    let long = "x".repeat(256);
    let cases = [
        (post("/").key(""), "empty"),
        (post("/").key(r#""""#), "empty"),
        (post("/").key(&long), "too long"),
        (post("/").key("a\tb"), "control"),
        (post("/").key("clé"), "non-ASCII"),
        (post("/").key(r#""open"#), "quote"),
        (post("/").key("one").key("two"), "twice"),
    ];
    for (call, cause) in cases {
        let answer = call.to(&app).await;
        answer.assert_problem(400, "invalid_idempotency_key");
        assert!(answer.text().contains(cause) && !answer.text().contains(&long), "{answer:?}");
    }
    post("/").key(&long[1..]).to(&app).await.assert_ran("run 1");
}

async fn only_final_statuses_are_stored(front: Front) {
    let app = front.scripted(Once::builder(), async |_, request: Request| {
        let status: StatusCode = request.uri().path()[1..].parse().unwrap();
        (status, AppendHeaders(request.uri().query().map(|_| ("retry-after", "5"))))
    });
    let stored = ["200", "202?later", "204", "303", "400", "402", "403", "404", "409", "422"].map(|case| (case, 1));
    let released = ["401", "408", "429", "409?later", "500", "502", "503"].map(|case| (case, 2));
    for (case, runs) in stored.into_iter().chain(released) {
        let before = app.work.runs();
        for _ in 0..2 {
            assert_eq!(post(&format!("/{case}")).key(case).to(&app).await.status.to_string(), case[..3]);
        }
        assert_eq!(app.work.runs() - before, runs, "{case}");
    }
}

async fn an_answer_that_asks_for_the_request_again_is_not_stored(front: Front) {
    let app = front.scripted(Once::builder(), async |_, request: Request| {
        (request.uri().path()[1..].parse().unwrap_or(StatusCode::OK), "answer")
    });
    for status in [307, 308, 405, 407, 411, 415, 421, 425, 426, 428, 431] {
        let key = status.to_string();
        assert_eq!(post(&format!("/{status}")).key(&key).to(&app).await.status, status);
        post("/moved").key(&key).to(&app).await.assert_ran("answer");
    }
}

async fn a_body_over_the_limit_is_a_413_before_any_claim(front: Front) {
    let app = front.scripted(Once::builder().max_body(8), async |_, request: Request| {
        axum::body::to_bytes(request.into_body(), 8).await.unwrap()
    });
    let unread = Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
    for call in [post("/").body("123456789"), post("/").header("content-length", "9").body(unread)] {
        call.key("k").to(&app).await.assert_problem(413, "idempotency_request_too_large");
    }
    assert_eq!(app.events.count("claim"), 0);
    post("/").key("k").body("12345678").to(&app).await.assert_ran("12345678");
}

async fn a_100_mib_chunked_body_is_refused_without_being_read(front: Front) {
    const CHUNK: usize = 64 << 10;
    let app = front.app(Once::builder());
    let upload = |pulled: Arc<AtomicUsize>| {
        let chunks = stream::repeat(Bytes::from(vec![0; CHUNK])).take((100 << 20) / CHUNK).map(move |chunk| {
            pulled.fetch_add(CHUNK, Ordering::Relaxed);
            Ok::<_, Infallible>(chunk)
        });
        post("/").key("k").body(Body::from_stream(chunks))
    };
    let pulled = Arc::<AtomicUsize>::default();
    upload(pulled.clone()).to(&app).await.assert_problem(413, "idempotency_request_too_large");
    assert_eq!(pulled.swap(0, Ordering::Relaxed), (1 << 20) + CHUNK);

    // The server hangs up on the rest, so a client that is still writing may not see the 413.
    let _ = upload(pulled.clone()).try_to(serve(&app.router).await).await;
    app.events.seen("request_too_large", 2).await;
    assert!(pulled.load(Ordering::Relaxed) < 50 << 20);
    assert_eq!(app.work.runs(), 0);
}

async fn a_body_that_breaks_off_leaves_the_key_usable(front: Front) {
    let app = front.app(Once::builder());
    let broken = Body::from_stream(stream::iter([Ok("half"), Err("reset")]));
    post("/").key("k").body(broken).to(&app).await.assert_problem(400, "idempotency_request_unreadable");
    post("/").key("k").body("half and half").to(&app).await.assert_ran("run 1");
}

async fn an_oversize_response_is_delivered_and_never_run_again(front: Front) {
    let app = front.scripted(Once::builder().max_response(4), async |_, _| (StatusCode::CREATED, "12345"));
    post("/").key("k").to(&app).await.assert_ran("12345");
    let retry = post("/").key("k").to(&app).await;
    retry.assert_problem(500, "idempotency_response_too_large");
    assert!(retry.text().contains("201"));
    assert_eq!(app.work.runs(), 1);
}

async fn an_oversize_response_can_be_rejected_instead(front: Front) {
    let builder = Once::builder().max_response(4).on_oversize(OnOversize::Reject);
    let app = front.scripted(builder, async |run, _| if run == 1 { "12345" } else { "1234" });
    post("/").key("k").to(&app).await.assert_problem(500, "idempotency_response_too_large");
    post("/").key("k").to(&app).await.assert_ran("1234");
    post("/").key("k").to(&app).await.assert_replay("1234");
}

async fn the_ttl_counts_from_completion_and_a_replay_does_not_extend_it(front: Front) {
    let clock = ManualClock::new();
    let store = MemoryStore::builder().clock(clock.clone()).build();
    let app = front.app(Once::builder().store(store).ttl(HOUR));
    // The second round is a key that expired and is claimed again.
    for run in 1..=2 {
        app.work.hold();
        let first = post("/").key("k").spawn(&app);
        app.work.started(run).await;
        clock.advance(HOUR * 5);
        post("/").key("k").to(&app).await.assert_problem(409, "idempotency_in_progress");
        app.work.open();
        first.await.unwrap().assert_ran(&format!("run {run}"));

        clock.advance(HOUR - millis(1));
        post("/").key("k").to(&app).await.assert_replay(&format!("run {run}"));
        clock.advance(millis(1));
    }
}

async fn the_builders_names_filters_and_envelope_apply(front: Front) {
    let builder = Once::builder()
        .header("X-Request-Id")
        .replayed_header("X-Idempotent-Replayed")
        .methods([Method::GET])
        .max_key_len(2)
        .retry_after(millis(2500))
        .store_if(|_| true)
        .replay_header_if(|name| name != "x-trace")
        .on_rejection(|rejection| (rejection.status(), rejection.code()));
    let app = front.scripted(builder, async |_, _| (StatusCode::BAD_GATEWAY, [("set-cookie", "a"), ("x-trace", "b")]));
    let call = |key| post("/").method("GET").header("x-request-id", key);
    app.work.hold();
    let first = call("k").spawn(&app);
    app.work.started(1).await;
    let busy = call("k").to(&app).await;
    assert_eq!((busy.status, busy.text()), (409, "idempotency_in_progress"));
    assert_eq!(busy.headers["retry-after"], "3");
    app.work.open();
    first.await.unwrap();

    let retry = call("k").to(&app).await;
    assert_eq!((retry.status, retry.headers["x-idempotent-replayed"].as_ref()), (502, &b"true"[..]));
    assert!(retry.headers.contains_key("set-cookie") && !retry.headers.contains_key("x-trace"));
    assert_eq!(call("key").to(&app).await.text(), "invalid_idempotency_key");
    assert_eq!(app.work.runs(), 1);
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let zero = millis(0);
    let cases = [
        (Once::builder().ttl(zero), "ttl"),
        (Once::builder().ttl(std::time::Duration::MAX), "ttl"),
        (Once::builder().lease(zero), "lease"),
        (Once::builder().wait(std::time::Duration::MAX), "wait"),
        (Once::builder().store_timeout(zero), "store_timeout"),
        (Once::builder().retry_after(zero), "retry_after"),
        (Once::builder().detached_limit(zero), "detached_limit"),
        (Once::builder().max_key_len(0), "max_key_len"),
        (Once::builder().max_body(0), "max_body"),
        (Once::builder().max_response(0), "max_response"),
        (Once::builder().methods([]), "methods"),
        (Once::builder().header("two words"), "header"),
        (Once::builder().replayed_header(""), "replayed_header"),
        (Once::builder().credential_headers(["a:b"]), "credential_headers"),
        (Once::builder().credential_cookies(["a=b"]), "credential_cookies"),
        (Once::builder().store(MemoryStore::builder().max_bytes(1).build()), "max_bytes"),
    ];
    for (builder, setting) in cases {
        assert_eq!(builder.build().unwrap_err().setting(), setting);
    }
}

#[tokio::test]
async fn a_problem_has_an_error_member_and_says_whether_to_retry() {
    let app = Front::Attribute.app(Once::builder());
    app.work.hold();
    let _first = post("/").key("k").spawn(&app);
    app.work.started(1).await;
    for (call, retryable) in [(post("/"), true), (post("/other"), false)] {
        let problem = call.key("k").to(&app).await.json();
        assert_eq!(problem["error"], serde_json::json!({ "code": problem["code"], "message": problem["detail"] }));
        assert_eq!(problem["retryable"], retryable);
    }
}
