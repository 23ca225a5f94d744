//! cargo run -p once-examples --bin envelope
//!
//! Rejections in an API's own JSON shape, with its own header name and size rule.

use axum::extract::Path;
use axum::{Json, Router, routing::post};
use once::http::OnOversize;
use once::{IdempotencyLayer, Once};
use serde_json::{Value, json};

async fn report(Path(rows): Path<u16>) -> Json<Value> {
    Json(json!({ "success": true, "data": (0..rows).collect::<Vec<_>>() }))
}

const HINT: &str = "
curl -i -X POST URL/reports/3                            # 400, in the envelope
curl -i -X POST URL/reports/3 -H 'Idempotency-Key: a'    # twice, for X-Idempotent-Replayed
curl -i -X POST URL/reports/999 -H 'Idempotency-Key: b'  # 500: too large to keep
";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let once = Once::builder()
        .require_key(true)
        .replayed_header("X-Idempotent-Replayed")
        .max_response(1024)
        .on_oversize(OnOversize::Reject)
        .on_rejection(|rejection| {
            let error = json!({ "code": rejection.code().to_uppercase(), "message": rejection.detail() });
            (rejection.status(), Json(json!({ "success": false, "error": error })))
        })
        .build()?;
    let app = Router::new().route("/reports/{rows}", post(report)).layer(IdempotencyLayer::new(once.clone()));
    once_examples::serve(app, &once, HINT).await
}
