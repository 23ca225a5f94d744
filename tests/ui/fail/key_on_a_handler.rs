use axum::Json;
use axum::http::StatusCode;
use once::idempotent;

#[derive(serde::Deserialize)]
struct Event {
    id: String,
}

#[idempotent(key = event.id)]
async fn webhook(Json(event): Json<Event>) -> StatusCode {
    if event.id.is_empty() { StatusCode::BAD_REQUEST } else { StatusCode::OK }
}

fn main() {}
