#![deny(warnings, clippy::pedantic)]
#![allow(clippy::unused_async)]

use ::once::{idempotent, no_idempotency};
use axum::body::Bytes;
use axum::extract::{FromRef, Path, Query, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Form, Json, Router, debug_handler};
use serde::{Deserialize, Serialize};

/// Must not be mistaken for the crate.
mod once {}

#[derive(Debug, Serialize, Deserialize)]
struct Point {
    x: u8,
}

#[derive(Clone, FromRef)]
struct App {
    name: String,
    number: u8,
}

#[idempotent]
async fn nothing() {}

#[idempotent]
async fn diverges(_: Bytes) -> StatusCode {
    panic!()
}

#[idempotent(scope = a, fingerprint = x)]
async fn patterns(_: Method, Path((a, mut b)): Path<(u8, u8)>, Json(Point { x }): Json<Point>) -> String {
    b += x;
    b.to_string()
}

#[idempotent(ttl = "7d", max_body = "8MiB", require_key = false)]
async fn whole_request(State(name): State<String>, mut request: Request) -> Response {
    request.headers_mut().clear();
    name.into_response()
}

#[idempotent]
async fn optional(
    _query: Query<Point>,
    _user: Option<Extension<u8>>,
    body: Result<Form<Point>, axum::extract::rejection::FormRejection>,
) -> impl IntoResponse {
    body.map(|Form(point)| Json(point))
}

#[idempotent]
async fn opaque(headers: HeaderMap) -> Result<impl IntoResponse, StatusCode> {
    if headers.is_empty() {
        return Ok("none");
    }
    headers.get("a").ok_or(StatusCode::NOT_FOUND)?;
    Ok("some")
}

#[idempotent]
async fn generic<T: ToString, B>(State(state): State<T>, Json(body): Json<B>) -> Result<Json<B>, String>
where
    B: Serialize,
{
    Some(Json(body)).filter(|_| state.to_string().is_empty()).ok_or_else(String::new)
}

#[idempotent]
#[allow(clippy::too_many_arguments)]
#[rustfmt::skip]
async fn sixteen(_: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: Uri, _: String) {}

#[debug_handler]
#[tracing::instrument(skip(app))]
#[idempotent]
async fn attributes_above(State(app): State<App>, Json(point): Json<Point>) -> String {
    format!("{}{}", app.name, point.x)
}

#[idempotent(scope = app.number)]
#[debug_handler]
#[tracing::instrument(skip(app), fields(x = point.x), ret)]
async fn attributes_below(State(app): State<App>, Json(point): Json<Point>) -> impl IntoResponse {
    format!("{}{}", app.name, point.x)
}

#[idempotent]
#[debug_handler]
async fn debugged_nothing() {}

#[no_idempotency]
#[debug_handler]
#[tracing::instrument]
async fn opted_out(_: Method, Json(Point { x }): Json<Point>) -> Result<impl IntoResponse, StatusCode> {
    Ok(x.checked_sub(1).ok_or(StatusCode::GONE)?.to_string())
}

#[idempotent(transaction = tx, isolation = "repeatable read")]
#[debug_handler]
#[tracing::instrument(skip(tx))]
async fn transactional(_: Method, tx: &mut sqlx::PgConnection, body: String) -> StatusCode {
    sqlx::query("SELECT $1").bind(body).execute(tx).await.map_or(StatusCode::BAD_GATEWAY, |_| StatusCode::OK)
}

mod renamed {
    use ::once as retries;

    #[retries::idempotent(crate = ::once)]
    pub(super) mod block {
        pub(crate) async fn guarded() {}

        #[no_idempotency]
        pub(crate) async fn free() {}
    }
}

fn main() {
    let _: Router<App> = Router::new()
        .route("/a", post(nothing).put(diverges).patch(patterns).delete(whole_request))
        .route("/b", post(optional).put(opaque).patch(generic::<u8, Point>).delete(sixteen))
        .route("/c", post(attributes_above).put(attributes_below).patch(debugged_nothing).delete(opted_out))
        .route("/d", post(transactional).put(renamed::block::guarded).patch(renamed::block::free));
}
