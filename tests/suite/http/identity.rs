//! Which requests are the same, and whose they are.

use std::convert::Infallible;

use axum::Router;
use axum::body::Body;
use axum::http::{Method, Uri};
use once::{Fingerprint, Once};
use once_tests::{Front, on_both_fronts, post, seeded, serve};
use proptest::prelude::*;

const CONFLICT: &str = "idempotency_key_conflict";

on_both_fronts! {
    quoted_and_bare_keys_are_one_and_case_counts,
    equal_keys_that_a_proxy_folded_into_one_header_are_one_key,
    a_record_that_was_stored_under_a_folded_header_still_replays,
    a_quoted_keys_parameters_do_not_count,
    another_request_under_the_key_is_a_422_also_while_it_runs,
    a_nested_routers_prefix_counts,
    chunks_and_multipart_boundaries_do_not_count,
    without_a_scope_other_credentials_get_a_422,
    with_a_scope_each_caller_has_its_own_keys_across_token_refreshes,
    the_credential_headers_can_be_changed,
}

async fn quoted_and_bare_keys_are_one_and_case_counts(front: Front) {
    let app = front.app(Once::builder());
    post("/").key("Ab:c/d= e").to(&app).await.assert_ran("run 1");
    post("/").header("IDEMPOTENCY-KEY", r#""Ab:c/d= e""#).to(&app).await.assert_replay("run 1");
    post("/").key("Ab:c/d= e").key(r#""Ab:c/d= e""#).to(&app).await.assert_replay("run 1");
    post("/").key("ab:c/d= e").to(&app).await.assert_ran("run 2");
}

async fn equal_keys_that_a_proxy_folded_into_one_header_are_one_key(front: Front) {
    let app = front.app(Once::builder().max_key_len(4));
    post("/").key("K, K").to(&app).await.assert_ran("run 1");
    for retry in ["K", "K,K", "K , K, K", r#""K", "K""#, r#""K";v=1, K"#, r#"K, "K""#] {
        post("/").key(retry).to(&app).await.assert_replay("run 1");
    }
    post("/").key("K, K").key("K").to(&app).await.assert_replay("run 1");
    post("/").key(r#""K", "L""#).to(&app).await.assert_problem(400, "invalid_idempotency_key");
    // Other commas belong to the key.
    post("/").key("K, L").to(&app).await.assert_ran("run 2");
    post("/").key("K, L, K, L").to(&app).await.assert_replay("run 2");
}

async fn a_record_that_was_stored_under_a_folded_header_still_replays(front: Front) {
    let app = front.app(Once::builder());
    // The quoted form has the id that format version 1 gave to the bare one.
    post("/").key(r#""K, K""#).to(&app).await.assert_ran("run 1");
    post("/").key("K, K").to(&app).await.assert_replay("run 1");
}

async fn a_quoted_keys_parameters_do_not_count(front: Front) {
    let app = front.app(Once::builder());
    post("/").key(r#""K";v=1"#).to(&app).await.assert_ran("run 1");
    for retry in ["K", r#""K"; note="a;b, c";flag"#] {
        post("/").key(retry).to(&app).await.assert_replay("run 1");
    }
    post("/").key(r#""K" v=1"#).to(&app).await.assert_problem(400, "invalid_idempotency_key");
}

async fn another_request_under_the_key_is_a_422_also_while_it_runs(front: Front) {
    let app = front.app(Once::builder());
    let body = |last: u8| [vec![b'x'; 900 << 10], vec![last]].concat();
    app.work.hold();
    let mut first = Some(post("/a?dry=1").key("k").body(body(1)).spawn(&app));
    app.work.started(1).await;
    for _ in ["running", "completed"] {
        let others = [
            post("/a").body(body(1)),
            post("/b?dry=1").body(body(1)),
            post("/a?dry=1").body(body(2)),
            post("/a?dry=1").method("PUT").body(body(1)),
        ];
        for other in others {
            other.key("k").to(&app).await.assert_problem(422, CONFLICT);
        }
        app.work.open();
        if let Some(first) = first.take() {
            first.await.unwrap();
        }
    }
    post("/a?dry=1").key("k").body(body(1)).to(&app).await.assert_replay("run 1");
}

async fn a_nested_routers_prefix_counts(front: Front) {
    let app = front.app(Once::builder());
    let router = Router::new().nest("/eu", app.router.clone()).nest("/us", app.router);
    post("/eu/pay").key("k").to(&router).await.assert_ran("run 1");
    post("/us/pay").key("k").to(&router).await.assert_problem(422, CONFLICT);
}

fn multipart(boundary: &str, file: &str) -> String {
    format!("--{boundary}\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n{file}\r\n--{boundary}--\r\n")
}

async fn chunks_and_multipart_boundaries_do_not_count(front: Front) {
    let app = front.app(Once::builder());
    let address = serve(&app.router).await;
    let chunked = Body::from_stream(futures_util::stream::iter(["he", "l", "lo"].map(Ok::<_, Infallible>)));
    post("/").key("chunks").body("hello").to(address).await.assert_ran("run 1");
    post("/").key("chunks").body(chunked).to(address).await.assert_replay("run 1");

    let upload =
        |media_type: &str, body| post("/").key("upload").header("content-type", media_type).body(body).to(address);
    upload("multipart/form-data; boundary=one", multipart("one", "data")).await.assert_ran("run 2");
    upload(r#"Multipart/Form-Data; Boundary="Two:2""#, multipart("Two:2", "data")).await.assert_replay("run 2");
    upload("multipart/form-data; boundary=one", multipart("one", "date")).await.assert_problem(422, CONFLICT);
}

async fn without_a_scope_other_credentials_get_a_422(front: Front) {
    let app = front.app(Once::builder());
    let address = serve(&app.router).await;
    for header in ["authorization", "x-api-key", "cookie"] {
        let first = post("/").key(header).header(header, "first").to(address).await;
        for other in [post("/").header(header, "second"), post("/")] {
            let answer = other.key(header).to(address).await;
            answer.assert_problem(422, CONFLICT);
            assert!(answer.text().contains("`scope`"));
        }
        post("/").key(header).header(header, "first").to(address).await.assert_replay(first.text());
    }
    post("/").key("split").header("cookie", "a=1; b=2").to(address).await.assert_ran("run 4");
    post("/").key("split").header("cookie", "a=1").header("cookie", "b=2").to(address).await.assert_replay("run 4");
}

async fn with_a_scope_each_caller_has_its_own_keys_across_token_refreshes(front: Front) {
    let user_of_token = |head: &axum::http::request::Parts| {
        Some(head.headers.get("authorization")?.to_str().ok()?.split_once('.')?.0.to_owned())
    };
    let app = front.app(Once::builder().scope(user_of_token));
    let address = serve(&app.router).await;
    let call = |token, key| post("/").key(key).header("authorization", token).to(address);
    call("u1.old", "2k").await.assert_ran("run 1");
    call("u2.old", "2k").await.assert_ran("run 2");
    call("u1.new", "2k").await.assert_replay("run 1");
    call("u2.new", "2k").await.assert_replay("run 2");
    call("u12.old", "k").await.assert_ran("run 3");
    call(".nobody", "2k").await.assert_problem(400, "invalid_idempotency_scope");
    // With no scope, the credentials count again.
    call("opaque", "2k").await.assert_ran("run 4");
    call("other", "2k").await.assert_problem(422, CONFLICT);
}

async fn the_credential_headers_can_be_changed(front: Front) {
    let app = front.app(Once::builder().credential_headers(["X-Client-Cert"]));
    let call =
        |certificate, cookie| post("/").key("k").header("x-client-cert", certificate).header("cookie", cookie).to(&app);
    call("one", "a").await.assert_ran("run 1");
    call("one", "b").await.assert_replay("run 1");
    call("two", "a").await.assert_problem(422, CONFLICT);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn request_fingerprints_are_equal_only_for_equal_requests(
        requests in prop::array::uniform2(("(P|p)A?", "/a?(\\?a?)?", "/?a?")),
    ) {
        let [one, other] = requests.clone().map(|(method, uri, body)| {
            Fingerprint::of_request(&method.parse().unwrap(), &uri.parse().unwrap(), None, body.as_bytes())
        });
        let [first, second] = requests.map(|(method, uri, body)| (method.to_uppercase(), uri, body));
        prop_assert_eq!(one == other, first == second);
    }

    #[test]
    fn a_multipart_fingerprint_follows_the_content_alone(
        uploads in prop::array::uniform2(("[A-Z0-9]{1,12}", "[a\r\n-]{0,2}")),
    ) {
        let [one, other] = uploads.each_ref().map(|(boundary, file)| {
            let media_type = format!("multipart/form-data; boundary={boundary}");
            Fingerprint::of_request(&Method::POST, &Uri::default(), Some(&media_type), multipart(boundary, file).as_bytes())
        });
        prop_assert_eq!(one == other, uploads[0].1 == uploads[1].1);
    }
}

#[tokio::test]
async fn a_store_failure_does_not_fail_open_for_a_record_under_a_folded_header() {
    let store = once_tests::Faulty::default();
    let app = Front::Attribute.app(Once::builder().store(store.clone()).fail_open(true));
    post("/").key(r#""K, K""#).to(&app).await.assert_ran("run 1");
    store.fail("claim", once_tests::Fault::Refuse);
    assert_eq!((post("/").key("K, K").to(&app).await.status, app.work.runs()), (503, 1));
}
