//! What only the attribute on a handler does: extractors, options and blocks.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::extract::{FromRequest, FromRequestParts, Multipart, Path, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::{Extension, Json, Router, routing};
use once::store::{ManualClock, MemoryStore};
use once::{Once, idempotent};
use once_tests::{Faulty, Work, post};
use serde::{Deserialize, Deserializer, Serialize};

use crate::HOUR;

/// Takes `name.token`, unless the token is `revoked`.
pub(super) struct User(pub(super) String);

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        match head.headers.get("authorization").and_then(|value| value.to_str().ok()?.split_once('.')) {
            Some((name, token)) if token != "revoked" => Ok(Self(name.to_owned())),
            _ => Err(StatusCode::FORBIDDEN),
        }
    }
}

fn app(routes: Router<Work>) -> (Router, Work, ManualClock) {
    let (work, clock) = (Work::default(), ManualClock::new());
    let once = Once::builder().store(MemoryStore::builder().clock(clock.clone()).build()).build().unwrap();
    (routes.layer(Extension(once)).with_state(work.clone()), work, clock)
}

fn route<T: 'static>(handler: impl axum::handler::Handler<T, Work>) -> (Router, Work, ManualClock) {
    app(Router::new().route("/", routing::post(handler)))
}

#[tokio::test]
async fn authentication_guards_the_replay_in_any_place() {
    #[idempotent(scope = user.0)]
    async fn head(user: User, State(work): State<Work>, _body: String) -> String {
        work.answer().await
    }
    #[idempotent(scope = name)]
    async fn last(State(work): State<Work>, User(name): User) -> String {
        work.answer().await
    }
    for (app, work, _) in [route(head), route(last)] {
        let call = |token| post("/").key("k").header("authorization", token).to(&app);
        call("u1.a").await.assert_ran("run 1");
        call("u2.a").await.assert_ran("run 2");
        call("u1.refreshed").await.assert_replay("run 1");
        assert_eq!(call("u1.revoked").await.status, 403);
        call(".a").await.assert_problem(400, "invalid_idempotency_scope");
        assert_eq!(work.runs(), 2);
    }
}

#[tokio::test]
async fn a_body_extractor_that_checks_a_signature_runs_before_the_replay_whatever_its_name() {
    struct Json;
    impl<S: Sync> FromRequest<S> for Json {
        type Rejection = StatusCode;

        async fn from_request(request: Request, _: &S) -> Result<Self, StatusCode> {
            request.headers().get("signature").map(|_| Self).ok_or(StatusCode::FORBIDDEN)
        }
    }
    #[idempotent]
    async fn hook(State(work): State<Work>, _: Json) -> String {
        work.answer().await
    }
    let (app, ..) = route(hook);
    assert_eq!(post("/").key("k").to(&app).await.status, 403);
    post("/").key("k").header("signature", "good").to(&app).await.assert_ran("run 1");
    assert_eq!(post("/").key("k").to(&app).await.status, 403);
}

#[tokio::test]
async fn a_rejected_body_leaves_the_key_usable_and_a_replay_is_not_parsed() {
    static PARSED: AtomicUsize = AtomicUsize::new(0);
    struct Amount;
    impl<'de> Deserialize<'de> for Amount {
        fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
            PARSED.fetch_add(1, Ordering::SeqCst);
            u32::deserialize(input).map(|_| Self)
        }
    }
    #[idempotent(on_interrupt = "hold")]
    async fn pay(State(work): State<Work>, Json(_): Json<Amount>) -> String {
        work.answer().await
    }
    let (app, ..) = route(pay);
    let rejected = post("/").key("k").json("true").to(&app).await;
    assert!(rejected.status == 422 && rejected.text().starts_with("Failed to deserialize"));
    post("/").key("k").json(5).to(&app).await.assert_ran("run 1");
    post("/").key("k").json(5).to(&app).await.assert_replay("run 1");
    assert_eq!(PARSED.load(Ordering::SeqCst), 2);
}

#[tokio::test]
async fn a_fingerprint_replaces_the_body_but_not_the_path_or_the_caller() {
    #[derive(Serialize, Deserialize)]
    struct Payment {
        amount: u32,
    }
    #[idempotent(fingerprint = payment)]
    async fn pay(State(work): State<Work>, Json(payment): Json<Payment>) -> String {
        work.answer().await
    }
    let (app, ..) = route(pay);
    post("/").key("k").json(r#"{"amount":1,"sent":1}"#).to(&app).await.assert_ran("run 1");
    post("/").key("k").json(r#"{ "sent": 2, "amount": 1 }"#).to(&app).await.assert_replay("run 1");
    for (call, amount) in [(post("/"), 2), (post("/?x"), 1), (post("/").header("cookie", "c"), 1)] {
        assert_eq!(call.key("k").json(format!(r#"{{"amount":{amount}}}"#)).to(&app).await.status, 422);
    }
}

#[tokio::test]
async fn options_override_the_builder() {
    #[idempotent(ttl = "1h", header = "X-Delivery", require_key, max_body = "4B", max_response = "5B", store_if = |response| response.status() != 404)]
    async fn hook(State(work): State<Work>, body: String) -> (StatusCode, String) {
        (body[..3].parse().unwrap(), work.answer().await + &body[3..])
    }
    let (app, work, clock) = route(hook);
    let call = |body: &'static str| post("/").header("x-delivery", body).body(body).to(&app);
    post("/").key("k").to(&app).await.assert_problem(400, "idempotency_key_missing");
    call("200!!").await.assert_problem(413, "idempotency_request_too_large");
    for body in ["500", "404", "200!"] {
        call(body).await;
    }
    call("500").await.assert_replay("run 1");
    assert_eq!(call("404").await.text(), "run 4");
    call("200!").await.assert_problem(500, "idempotency_response_too_large");
    clock.advance(HOUR);
    assert_eq!((call("500").await.text(), work.runs()), ("run 5", 5));
}

#[tokio::test]
async fn lease_and_wait_are_options_too() {
    #[idempotent(lease = "1h", wait = "1h")]
    async fn slow(State(work): State<Work>) -> String {
        work.answer().await
    }
    let (clock, work, events) = (ManualClock::new(), Work::held(), once_tests::Events::default());
    let store = Faulty::over(MemoryStore::builder().clock(clock.clone()).build());
    let once = Once::builder().store(store).observer(events.clone()).build().unwrap();
    let app = Router::new().route("/", routing::post(slow)).layer(Extension(once)).with_state(work.clone());
    let _first = post("/").key("k").spawn(&app);
    work.started(1).await;
    clock.advance(HOUR / 2);
    let retry = post("/").key("k").spawn(&app);
    events.seen("claim", 3).await;
    work.open();
    retry.await.unwrap().assert_replay("run 1");
}

#[tokio::test]
async fn the_once_option_comes_before_the_routers_instance() {
    #[idempotent(once = own)]
    async fn first(State((own, work)): State<(Once, Work)>, _body: String) -> String {
        work.answer().await
    }
    #[idempotent(once = state.0)]
    async fn last(State(state): State<(Once, Work)>) -> String {
        state.1.answer().await
    }
    let (own, routers) = (Once::builder().build().unwrap(), Once::builder().require_key(true).build().unwrap());
    let routes = Router::new().route("/first", routing::post(first)).route("/last", routing::post(last));
    let app = routes.layer(Extension(routers.clone())).with_state((own.clone(), Work::default()));
    for path in ["/first", "/last"] {
        let first = post(path).key(path).to(&app).await;
        post(path).key(path).to(&app).await.assert_replay(first.text());
        let id = once::RecordId::new(once::Namespace::Handlers, None, path);
        assert!(own.inspect(id).await.unwrap().is_some() && routers.inspect(id).await.unwrap().is_none());
    }
}

#[tokio::test]
async fn every_exit_is_recorded() {
    #[idempotent]
    async fn exits(
        State(work): State<Work>,
        Path(exit): Path<u8>,
    ) -> Result<impl axum::response::IntoResponse, StatusCode> {
        work.run().await;
        if exit == 0 {
            return Ok("early");
        }
        exit.checked_sub(2).ok_or(StatusCode::NOT_FOUND)?;
        Ok("tail")
    }
    let (app, work, _) = app(Router::new().route("/{exit}", routing::post(exits)));
    for (path, body) in [("/0", "early"), ("/1", ""), ("/2", "tail")] {
        post(path).key(path).to(&app).await;
        post(path).key(path).to(&app).await.assert_replay(body);
    }
    assert_eq!(work.runs(), 3);
}

#[tokio::test]
async fn an_unnamed_argument_lives_until_the_body_ends() {
    static ALIVE: AtomicUsize = AtomicUsize::new(0);
    struct Permit;
    impl<S: Sync> FromRequestParts<S> for Permit {
        type Rejection = ();

        async fn from_request_parts(_: &mut Parts, _: &S) -> Result<Self, ()> {
            ALIVE.fetch_add(1, Ordering::SeqCst);
            Ok(Self)
        }
    }
    impl Drop for Permit {
        fn drop(&mut self) {
            ALIVE.fetch_sub(1, Ordering::SeqCst);
        }
    }
    #[idempotent]
    async fn count(_: Permit, _: Permit) -> String {
        tokio::task::yield_now().await;
        ALIVE.load(Ordering::SeqCst).to_string()
    }
    post("/").key("k").to(&route(count).0).await.assert_ran("2");
    assert_eq!(ALIVE.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_multipart_upload_reaches_its_extractor() {
    #[idempotent]
    async fn upload(State(work): State<Work>, mut form: Multipart) -> String {
        form.next_field().await.unwrap().unwrap().text().await.unwrap() + &work.answer().await
    }
    let (app, ..) = route(upload);
    let call = |boundary| {
        let body =
            format!("--{boundary}\r\nContent-Disposition: form-data; name=\"f\"\r\n\r\nfile \r\n--{boundary}--\r\n");
        post("/")
            .key("k")
            .header("content-type", format!("multipart/form-data; boundary={boundary}"))
            .body(body)
            .to(&app)
    };
    call("a").await.assert_ran("file run 1");
    call("b").await.assert_replay("file run 1");
}

#[tokio::test]
async fn a_function_called_from_a_detached_handler_uses_the_routers_store() {
    #[idempotent(key = "only", skip(work))]
    async fn inner(work: &Work) -> Result<String, once::Error> {
        Ok(work.answer().await)
    }
    #[idempotent]
    async fn outer(State(work): State<Work>) -> Result<String, once::Error> {
        tokio::task::yield_now().await;
        inner(&work).await
    }
    for _router in 0..2 {
        let (app, work, _) = route(outer);
        assert!(futures_util::FutureExt::now_or_never(post("/").key("left").to(&app)).is_none());
        work.started(1).await;
        post("/").to(&app).await.assert_ran("run 1");
    }
}

#[idempotent(ttl = "1h", require_key)]
mod block {
    use axum::extract::State;
    use once_tests::Work;

    pub(super) async fn inherits(State(work): State<Work>) -> String {
        work.answer().await
    }

    #[idempotent(ttl = "2h")]
    pub(super) async fn overrides(State(work): State<Work>) -> String {
        work.answer().await
    }

    #[no_idempotency]
    pub(super) async fn opts_out(State(work): State<Work>) -> String {
        helper(&work).await
    }

    #[no_idempotency]
    async fn helper(work: &Work) -> String {
        work.answer().await
    }
}

#[tokio::test]
async fn an_items_own_attribute_overrides_its_block_option_by_option() {
    let routes = Router::new()
        .route("/inherits", routing::post(block::inherits))
        .route("/overrides", routing::post(block::overrides));
    let (app, _, clock) = app(routes.route("/free", routing::post(block::opts_out)));
    for path in ["/inherits", "/overrides"] {
        post(path).to(&app).await.assert_problem(400, "idempotency_key_missing");
        post(path).key(path).to(&app).await;
    }
    clock.advance(HOUR);
    post("/inherits").key("/inherits").to(&app).await.assert_ran("run 3");
    post("/overrides").key("/overrides").to(&app).await.assert_replay("run 2");
    post("/free").key("").to(&app).await.assert_ran("run 4");
    post("/free").to(&app).await.assert_ran("run 5");
}

#[tokio::test]
async fn an_impl_block_guards_its_functions_without_self() {
    struct Orders;
    #[idempotent]
    impl Orders {
        async fn create(State(work): State<Work>) -> String {
            Self.number(&work).await
        }

        async fn number(&self, work: &Work) -> String {
            work.answer().await
        }
    }
    let (app, ..) = route(Orders::create);
    post("/").key("k").to(&app).await.assert_ran("run 1");
    post("/").key("k").to(&app).await.assert_replay("run 1");
}

#[tokio::test]
async fn an_extractor_may_be_conditional() {
    #[idempotent]
    async fn guarded(
        #[cfg(not(test))] _: NoSuchType,
        #[cfg(test)] work: State<Work>,
        _body: String,
        #[cfg(not(test))] _: NoSuchType,
    ) -> String {
        work.answer().await
    }
    #[once::no_idempotency]
    async fn free(#[cfg(not(test))] _: NoSuchType, #[cfg(test)] work: State<Work>) -> String {
        work.answer().await
    }
    for ((app, work, _), runs) in [(route(guarded), 1), (route(free), 2)] {
        for _ in 0..2 {
            assert_eq!(post("/").key("k").to(&app).await.status, 200);
        }
        assert_eq!(work.runs(), runs);
    }
}

#[tokio::test]
async fn durations_and_sizes_may_be_constants() {
    const LIMIT: usize = 2;
    #[idempotent(ttl = HOUR, lease = crate::millis(500), wait = std::time::Duration::ZERO, max_body = LIMIT * 2, max_response = 64)]
    async fn handler(State(work): State<Work>) -> Result<String, once::Error> {
        Shop.ship(work.runs()).await?;
        Ok(work.answer().await)
    }
    struct Shop;
    impl Shop {
        const TTL: std::time::Duration = HOUR;

        #[idempotent(key = _order, name = "Shop::ship", ttl = Self::TTL, skip(self))]
        async fn ship(&self, _order: usize) -> Result<(), once::Error> {
            Ok(())
        }
    }
    let (app, _, clock) = route(handler);
    assert_eq!(post("/").key("k").body("12345").to(&app).await.status, 413);
    post("/").key("k").to(&app).await.assert_ran("run 1");
    post("/").key("k").to(&app).await.assert_replay("run 1");
    clock.advance(HOUR);
    post("/").key("k").to(&app).await.assert_ran("run 2");
}
