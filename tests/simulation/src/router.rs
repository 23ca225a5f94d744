//! The way to the work through an axum `Router`, which is called as a service.

use axum::body::{Body, to_bytes};
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{self, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use once::store::StoreError;
use once::{Error, IdempotencyLayer, Once, idempotent};
use tower::ServiceExt;

use crate::callers::{Reply, Request};
use crate::service::{CALLER, Handle};
use crate::settings::Front;
use crate::work::{Failure, Work};
use crate::world::{CallId, Key};

/// The router for keys with this work, unless callers use the executor.
pub(crate) fn build(work: &Work, once: &Once, service: Handle) -> Option<Router> {
    let route = match work.front {
        Front::Executor => return None,
        Front::Handler if work.recovers => post(recovered).layer(Extension(once.clone())),
        Front::Handler => post(annotated).layer(Extension(once.clone())),
        Front::Background => post(background).layer(Extension(once.clone())),
        Front::Layer => post(plain).layer(IdempotencyLayer::new(once.clone())),
    };
    Some(Router::new().route("/{key}", route).with_state(service))
}

/// The name under which recovery knows the handler of this work.
pub(crate) fn handler_name(work: &Work) -> Option<&'static str> {
    match work.front {
        Front::Handler => Some("recovered"),
        Front::Background => Some("background"),
        Front::Executor | Front::Layer => None,
    }
}

async fn plain(State(service): State<Handle>, Path(key): Path<Key>, Json(input): Json<u8>) -> Response {
    respond(service.work(key, input).await)
}

#[idempotent]
async fn annotated(State(service): State<Handle>, Path(key): Path<Key>, Json(input): Json<u8>) -> Response {
    respond(service.work(key, input).await)
}

#[idempotent(name = "recovered", recover)]
async fn recovered(State(service): State<Handle>, Path(key): Path<Key>, Json(input): Json<u8>) -> Response {
    respond(service.work(key, input).await)
}

#[idempotent(name = "background", background)]
async fn background(State(service): State<Handle>, Path(key): Path<Key>, Json(input): Json<u8>) -> Response {
    respond(service.work(key, input).await)
}

fn respond(result: Result<u32, Failure>) -> Response {
    match result {
        Ok(answer) => answer.to_string().into_response(),
        Err(Failure::Declined(answer)) => (StatusCode::PAYMENT_REQUIRED, answer.to_string()).into_response(),
        Err(Failure::Own) => StatusCode::BAD_GATEWAY.into_response(),
        Err(Failure::Once(error)) => error.into_response(),
    }
}

pub(crate) async fn send(router: &Router, call: CallId, request: Request) -> Reply {
    let mut head = http::Request::post(format!("/{}", request.key)).header("idempotency-key", request.key);
    if !request.is_malformed {
        head = head.header(CONTENT_TYPE, "application/json");
    }
    let request = head.body(Body::from(request.input.to_string())).unwrap();
    let Ok(response) = CALLER.scope(call, router.clone().oneshot(request)).await;
    let (head, body) = response.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    let body = str::from_utf8(&body).unwrap();
    let result = match head.status.as_u16() {
        202 => return Reply::Accepted,
        415 => return Reply::Rejected,
        200 => Ok(body.parse().unwrap()),
        402 => Err(Failure::Declined(body.parse().unwrap())),
        502 => Err(Failure::Own),
        status => Err(Failure::Once(refusal(status, body))),
    };
    Reply::Result { result, is_replay: head.headers.contains_key("idempotency-replayed") }
}

/// The error that a rejection stands for.
fn refusal(status: u16, body: &str) -> Error {
    match status {
        409 => Error::InProgress,
        422 => Error::Mismatch,
        503 => StoreError::new("a 503").into(),
        500 if body.contains("idempotency_outcome_unknown") => Error::OutcomeUnknown,
        500 if body.contains("idempotency_step_failed") => Error::StepFailed("a step".into()),
        _ => Error::Codec(format!("{status} {body}").into()),
    }
}
