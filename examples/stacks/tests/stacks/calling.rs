//! The reqwest recipe, against a guarded server.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use http::StatusCode;
use once::{IdempotencyLayer, Once};
use once_rig::Proxy;
use once_stacks::retrying::{IDEMPOTENCY_KEY, with_retries};
use reqwest_middleware::ClientWithMiddleware;
use reqwest_retry::policies::ExponentialBackoff;

use crate::{Runs, listen};

const RETRIES: u32 = 4;

struct Server {
    address: SocketAddr,
    runs: Runs,
    /// The key and the time of each request that arrived.
    attempts: Arc<Mutex<Vec<(String, Instant)>>>,
}

impl Server {
    async fn start<F>(handler: fn(u64) -> F) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        Self::behind(|_, response| response, handler).await
    }

    /// `gateway` is given the number of each attempt, and may change its response.
    async fn behind<F>(gateway: fn(usize, Response) -> Response, handler: fn(u64) -> F) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let (listener, address) = listen().await;
        let server = Self { address, runs: Runs::default(), attempts: Arc::default() };
        let (runs, attempts) = (server.runs.clone(), server.attempts.clone());
        let note = move |request: Request, next: Next| {
            let key = request.headers().get(IDEMPOTENCY_KEY).map_or("", |key| key.to_str().unwrap());
            let mut attempts = attempts.lock().unwrap();
            attempts.push((key.to_owned(), Instant::now()));
            let number = attempts.len();
            next.run(request).map(move |response| gateway(number, response))
        };
        let app = Router::new()
            .route("/charges", axum::routing::any(move || handler(runs.next())))
            .layer(IdempotencyLayer::new(Once::builder().max_response(100).build().unwrap()))
            .layer(from_fn(note));
        tokio::spawn(axum::serve(listener, app).into_future());
        server
    }

    fn keys(&self) -> Vec<String> {
        self.attempts.lock().unwrap().iter().map(|(key, _)| key.clone()).collect()
    }

    fn last_pause(&self) -> Duration {
        let [.., (_, before), (_, last)] = self.attempts.lock().unwrap()[..] else { panic!("there was no retry") };
        last - before
    }

    async fn post(&self, key: &str, body: &'static str) -> reqwest::Response {
        client().post(url(self.address)).header(IDEMPOTENCY_KEY, key).body(body).send().await.unwrap()
    }
}

fn client() -> ClientWithMiddleware {
    let backoff = ExponentialBackoff::builder().retry_bounds(Duration::from_millis(1), Duration::from_millis(5));
    with_retries(reqwest::Client::builder().no_proxy().build().unwrap(), backoff.build_with_max_retries(RETRIES))
}

fn url(address: SocketAddr) -> String {
    format!("http://{address}/charges")
}

async fn numbered(run: u64) -> String {
    format!("charge {run}")
}

#[tokio::test]
async fn a_lost_response_is_fetched_with_the_same_key() {
    let (server, client) = (Server::start(numbered).await, client());
    let proxy = Proxy::to(server.address).await;
    proxy.lose_reply_to(b"POST /charges");

    let response = client.post(url(proxy.address)).body("5").send().await.unwrap();
    assert_eq!(response.headers()["idempotency-replayed"], "true");
    assert_eq!(response.url().as_str(), url(proxy.address));
    assert_eq!((&*response.text().await.unwrap(), server.runs.count()), ("charge 1", 1));

    client.post(url(proxy.address)).body("5").send().await.unwrap();
    client.get(url(proxy.address)).send().await.unwrap();
    let [first, retry, next_action, read] = &server.keys()[..] else { panic!("{:?}", server.keys()) };
    assert!(first == retry && first != next_action && read.is_empty());
}

#[tokio::test]
async fn a_body_that_breaks_off_is_fetched_again() {
    let gateway = |attempt, response| {
        let broken = tokio::time::sleep(Duration::from_millis(100)).map(|()| Err("cut"));
        let body = Body::from_stream(stream::iter([Ok("char")]).chain(stream::once(broken)));
        if attempt == 1 { Response::new(body) } else { response }
    };
    let server = Server::behind(gateway, numbered).await;
    assert_eq!(server.post("k", "5").await.text().await.unwrap(), "charge 1");
    assert_eq!((server.keys().len(), server.runs.count()), (2, 1));
}

#[tokio::test]
async fn a_409_is_waited_out() {
    let server =
        Server::start(|run| tokio::time::sleep(Duration::from_millis(900)).then(move |()| numbered(run))).await;
    let duplicate = server.runs.reach(1).then(|()| server.post("k", "5"));
    let (_, duplicate) = tokio::join!(server.post("k", "5"), duplicate);
    assert_eq!((&*duplicate.text().await.unwrap(), server.runs.count()), ("charge 1", 1));
    assert!(server.keys().len() >= 3 && server.last_pause() >= Duration::from_secs(1));
}

#[tokio::test]
async fn retry_after_may_be_a_date_and_a_long_one_is_not_waited_for() {
    let server = Server::start(|run| async move {
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(2));
        (StatusCode::TOO_MANY_REQUESTS, [("retry-after", if run == 1 { date } else { u64::MAX.to_string() })])
    })
    .await;
    assert_eq!((server.post("k", "5").await.status().as_u16(), server.runs.count()), (429, 2));
    assert!(server.last_pause() >= Duration::from_millis(900));
}

#[tokio::test]
async fn a_problem_that_is_not_retryable_ends_the_attempts() {
    let server = Server::start(|_| async { "too long to keep".repeat(10) }).await;
    server.post("k", "5").await;
    for (body, status, code) in [("5", 500, "idempotency_response_too_large"), ("6", 422, "idempotency_key_conflict")] {
        let response = server.post("k", body).await;
        assert_eq!(response.status(), status);
        assert!(response.text().await.unwrap().contains(code));
    }
    assert_eq!((server.keys().len(), server.runs.count()), (3, 1));
}

#[tokio::test]
async fn a_handlers_own_failure_is_retried_and_its_own_conflict_is_not() {
    for (server, status, attempts) in [
        (Server::start(|_| async { StatusCode::BAD_GATEWAY }).await, 502, RETRIES + 1),
        (Server::start(|_| async { StatusCode::CONFLICT }).await, 409, 1),
    ] {
        assert_eq!(server.post("k", "5").await.status(), status);
        assert_eq!((server.keys().len(), server.runs.count()), (attempts as usize, attempts.into()));
    }
}

#[tokio::test]
async fn a_step_that_runs_again_sends_the_same_key() {
    let server = Server::start(numbered).await;
    let (checkout, keys) = (Once::builder().build().unwrap().operation("checkout"), Mutex::new(Vec::new()));
    let attempt = |fails: bool| {
        let (server, keys) = (&server, &keys);
        checkout.execute("order-1", &(), move || {
            once::step("charge", async move |step| {
                keys.lock().unwrap().push(step.key().to_owned());
                let charge = server.post(step.key(), "5").await.text().await?;
                anyhow::ensure!(!fails, "failed before the result was saved");
                Ok(charge)
            })
        })
    };
    attempt(true).await.unwrap_err();
    assert_eq!(attempt(false).await.unwrap(), "charge 1");
    assert_eq!((server.keys(), server.runs.count()), (keys.lock().unwrap().clone(), 1));
}

#[test]
fn the_example_charges_once_for_each_call() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_calling")).output().unwrap();
    let expected = "charge 1 of 250 cents\ncharge 2 of 990 cents\nthe server made 2 charges\n";
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{}", String::from_utf8_lossy(&output.stderr));
}
