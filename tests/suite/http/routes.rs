//! What the layer does once it knows a route, and where it cannot know one.

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::IntoResponse;
use axum::{Extension, Router, routing};
use once::store::{ManualClock, MemoryStore};
use once::{Fingerprint, IdempotencyLayer, OnInterrupt, Once, idempotent, no_idempotency};
use once_tests::{Events, Fault, Faulty, Front, Logs, Planted, Work, post};
use tower::{Layer, ServiceExt};

use crate::HOUR;

async fn plain(Extension(work): Extension<Work>) -> String {
    work.answer().await
}

#[idempotent]
async fn annotated(Extension(work): Extension<Work>) -> String {
    work.answer().await
}

#[no_idempotency]
async fn free(Extension(work): Extension<Work>) -> String {
    work.answer().await
}

fn routes(work: &Work) -> Router {
    Router::new()
        .route("/plain", routing::post(plain))
        .route("/annotated", routing::post(annotated))
        .route("/free", routing::post(free))
        .route("/free/{id}", routing::post(free))
        .layer(Extension(work.clone()))
}

fn layer() -> IdempotencyLayer {
    IdempotencyLayer::new(Once::builder().build().unwrap())
}

/// The layer around all of `router`. Unlike `Router::layer`, it runs before any routing.
async fn send_to_whole(layer: &IdempotencyLayer, router: &Router, path: &str) -> (u16, bool) {
    let request = Request::post(path).header("idempotency-key", path).body(String::new()).unwrap();
    let response = layer.layer(router.clone()).oneshot(request).await.unwrap();
    (response.status().as_u16(), response.headers().contains_key("idempotency-replayed"))
}

#[tokio::test]
async fn a_key_that_a_plain_route_used_does_not_refuse_a_known_route() {
    let nested: fn(Router) -> Router = |app| Router::new().nest("/v1", app);
    for (prefix, mount) in
        [("", (|app| app) as fn(_) -> _), ("/v1", nested), ("/v1", |app| Router::new().nest_service("/v1", app))]
    {
        let work = Work::default();
        let (app, call) = (mount(routes(&work).layer(layer())), |path| post(&format!("{prefix}{path}")));
        // Any request shows what a route is, with or without a key.
        call("/free/1").to(&app).await;
        call("/annotated").key("other").to(&app).await;

        call("/plain").key("k").to(&app).await.assert_ran("run 3");
        call("/free/2").key("k").to(&app).await.assert_ran("run 4");
        call("/annotated").key("k").to(&app).await.assert_ran("run 5");
        call("/annotated").key("k").to(&app).await.assert_replay("run 5");
        call("/plain").key("k").to(&app).await.assert_replay("run 3");
    }
}

#[tokio::test]
async fn a_known_route_is_free_of_the_layers_limits_and_store() {
    let (store, events, work) = (Faulty::default(), Events::default(), Work::default());
    let builder = Once::builder().store(store.clone()).observer(events.clone()).require_key(true).max_body(1);
    let app = routes(&work).layer(IdempotencyLayer::new(builder.build().unwrap()));
    post("/free").key("k").to(&app).await;
    store.fail("claim", Fault::Refuse);
    for call in [post("/free"), post("/free").key(""), post("/free").key("k").body("large")] {
        assert_eq!(call.to(&app).await.status, 200);
    }
    assert_eq!((work.runs(), events.count("claim"), events.count("bypassed")), (4, 1, 4));
}

#[tokio::test]
async fn what_middleware_answers_on_a_known_route_is_not_stored() {
    let deny = async |request: Request, next: Next| match request.headers().contains_key("x-deny") {
        true => StatusCode::FORBIDDEN.into_response(),
        false => next.run(request).await,
    };
    for path in ["/annotated", "/free"] {
        let app = routes(&Work::default()).layer(middleware::from_fn(deny)).layer(layer());
        // Stored, since the route is not known yet, and never replayed once it is.
        assert_eq!(post(path).key("early").header("x-deny", "1").to(&app).await.status, 403);
        post(path).key("other").to(&app).await.assert_ran("run 1");
        assert_eq!(post(path).key("k").header("x-deny", "1").to(&app).await.status, 403);
        post(path).key("k").to(&app).await.assert_ran("run 2");
        post(path).key("early").to(&app).await.assert_ran("run 3");
    }
}

#[tokio::test]
async fn a_claim_that_died_before_its_handover_does_not_hold_a_known_route() {
    let clock = ManualClock::new();
    let store = MemoryStore::builder().clock(clock.clone()).build();
    let fingerprint = Fingerprint::of_request(&"POST".parse().unwrap(), &"/annotated".parse().unwrap(), None, b"");
    Planted::new(Front::Layer.id("k"), fingerprint).running(&store, HOUR).await;
    clock.advance(HOUR);
    let once = Once::builder().store(store).on_interrupt(OnInterrupt::Hold).build().unwrap();
    let app = routes(&Work::default()).layer(IdempotencyLayer::new(once));
    post("/annotated").key("other").to(&app).await;
    post("/annotated").key("k").to(&app).await.assert_ran("run 2");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_on_a_routes_first_request_waits_for_no_timer() {
    let (work, started) = (Work::held(), tokio::time::Instant::now());
    let app = routes(&work).layer(layer());
    let _first = post("/plain").key("k").spawn(&app);
    work.started(1).await;
    assert_eq!(post("/plain").key("k").to(&app).await.status, 409);
    assert_eq!(post("/free").key("k").to(&app).await.status, 422);
    assert!(started.elapsed().is_zero());
}

#[tokio::test]
async fn an_annotated_route_under_the_layer_gives_one_warning_and_a_declared_one_none() {
    let (work, logs) = (Work::default(), Logs::default());
    let merged = Router::new().route("/merged", routing::post(free)).layer(Extension(work.clone()));
    let app = routes(&work).layer(layer().except("/free")).merge(merged);
    for path in ["/plain", "/annotated", "/free", "/merged"].repeat(3) {
        logs.capture(post(path).key(path).to(&app)).await;
    }
    assert_eq!((logs.count("WARN"), logs.count("`.except(..)` route=\"/annotated\"")), (1, 1), "{}", logs.text());
}

#[tokio::test]
async fn plain_handlers_stay_guarded_where_one_route_leads_to_several() {
    let work = Work::default();
    let inner = || routes(&work).fallback(free.layer(Extension(work.clone())));
    let apps = [
        ("/v1", Router::new().nest_service("/v1", inner())),
        ("", Router::new().fallback_service(inner())),
        ("", Router::new().route("/{*rest}", routing::any_service(inner()))),
    ];
    for (prefix, app) in apps {
        let (app, call) = (app.layer(layer()), |path| post(&format!("{prefix}{path}")).key(path));
        for path in ["/free", "/annotated", "/elsewhere"] {
            assert_eq!(call(path).to(&app).await.status, 200);
        }
        let first = call("/plain").to(&app).await;
        call("/plain").to(&app).await.assert_replay(first.text());
    }
    let layer = layer();
    for (path, replayed) in [("/free", false), ("/free", false), ("/plain", false), ("/plain", true)] {
        assert_eq!(send_to_whole(&layer, &inner(), path).await, (200, replayed));
    }
}

#[tokio::test]
async fn what_a_layer_learns_of_one_router_or_method_does_not_unguard_another() {
    let (layer, work) = (layer(), Work::default());
    let app = |handlers| Router::new().route("/", handlers).layer(Extension(work.clone())).layer(layer.clone());
    let (one, other) = (app(routing::post(free).put(plain)), app(routing::post(plain)));
    post("/").key("first").to(&one).await;
    for (app, method) in [(&other, "POST"), (&one, "PUT")] {
        let first = post("/").method(method).key(method).to(app).await;
        post("/").method(method).key(method).to(app).await.assert_replay(first.text());
    }
}

#[tokio::test]
async fn a_handler_that_dispatches_to_both_kinds_is_reported_and_guarded_from_then_on() {
    let dispatch = async |State(()): State<()>, request: Request| match request.headers().contains_key("x-free") {
        true => free.call(request, ()).await,
        false => plain.call(request, ()).await,
    };
    let app = Router::new().route("/", routing::post(dispatch)).layer(Extension(Work::default())).layer(layer());
    let logs = Logs::default();
    for (key, header) in [("a", "x-free"), ("b", "x-plain"), ("c", "x-free"), ("d", "x-plain")] {
        logs.capture(post("/").key(key).header(header, "1").to(&app)).await;
    }
    post("/").key("d").to(&app).await.assert_replay("run 4");
    assert_eq!(logs.count("may have run unguarded"), 1);
}

#[tokio::test]
async fn a_plain_handler_on_a_route_that_seemed_annotated_runs_once_whatever_it_answers() {
    for status in [200, 303, 402, 404, 422] {
        let dispatch = async move |request: Request| match request.headers().contains_key("x-annotated") {
            true => annotated.call(request, ()).await,
            false => (StatusCode::from_u16(status).unwrap(), plain.call(request, ()).await).into_response(),
        };
        let app = Router::new().route("/", routing::post(dispatch)).layer(Extension(Work::default())).layer(layer());
        post("/").key("a").header("x-annotated", "1").to(&app).await.assert_ran("run 1");
        for (key, run) in [("b", "run 2"), ("c", "run 3")] {
            let first = post("/").key(key).body("body").to(&app).await;
            assert_eq!((first.status, first.text()), (status, run));
            post("/").key(key).body("body").to(&app).await.assert_replay(run);
        }
        post("/").key("a").header("x-annotated", "1").to(&app).await.assert_replay("run 1");
    }
}

#[tokio::test]
async fn no_such_route_is_not_stored_and_a_handlers_own_404_is() {
    let own = || Router::new().route("/own", routing::post(async || (StatusCode::NOT_FOUND, "no such order")));
    let before_deploy = [
        ("", own()),
        ("", own().fallback(async || (StatusCode::NOT_FOUND, "no such page"))),
        ("", own().route("/plain", routing::get(async || ()))),
        ("", own().route("/plain", routing::post(async |_: axum::Json<u8>| ()))),
        ("/v1", Router::new().nest_service("/v1", own())),
    ];
    for (prefix, old) in before_deploy {
        let (layer, call) = (layer(), |path| post(&format!("{prefix}{path}")).key(path));
        let (old, new) = (old.layer(layer.clone()), routes(&Work::default()));
        let new = if prefix.is_empty() { new } else { Router::new().nest(prefix, new) }.layer(layer);
        assert!([404, 405, 415].contains(&call("/plain").to(&old).await.status));
        call("/plain").to(&new).await.assert_ran("run 1");
        call("/own").to(&old).await;
        call("/own").to(&old).await.assert_replay("no such order");
    }
    let layer = layer();
    for (path, replayed) in [("/none", false), ("/none", false), ("/own", false), ("/own", true)] {
        assert_eq!(send_to_whole(&layer, &own(), path).await, (404, replayed));
    }
    let bare = Router::new().route("/", routing::post(async || StatusCode::NOT_FOUND)).layer(layer);
    post("/").key("k").to(&bare).await;
    post("/").key("k").to(&bare).await.assert_replay("");
}

#[tokio::test]
async fn an_exception_outside_its_router_works_as_a_whole_path_and_is_otherwise_reported() {
    let routes = Router::new().route("/up", routing::post(async || ())).route("/up/{id}", routing::post(async || ()));
    let nested = Router::new().nest_service("/v1", routes.clone());
    for (except, router, path, works) in [
        ("/up", &routes, "/up", true),
        ("/up/{id}", &routes, "/up/1", false),
        ("/v1/up", &nested, "/v1/up", true),
        ("/up", &nested, "/v1/up", false),
        ("/v1", &nested, "/v1/up", false),
    ] {
        let (layer, logs) = (layer().except(except), Logs::default());
        logs.capture(send_to_whole(&layer, router, path)).await;
        assert_eq!(logs.capture(send_to_whole(&layer, router, path)).await, (200, !works));
        assert_eq!(logs.count("`except` does not apply"), usize::from(!works));
    }
}
