//! cargo run -p once-examples --bin streaming
//!
//! One layer guards every route, and an event stream opts out.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::response::sse::{Event, Sse};
use axum::{Router, routing::post};
use futures_util::{Stream, StreamExt, stream};
use once::{IdempotencyLayer, Once, no_idempotency};

fn slowly() -> impl Stream<Item = String> {
    stream::iter(1..=3).then(async |line| {
        tokio::time::sleep(Duration::from_millis(200)).await;
        format!("{line},{}", uuid::Uuid::new_v4())
    })
}

/// Goes out as it is made. A retry gets the same bytes.
async fn export() -> Body {
    Body::from_stream(slowly().map(|line| Ok::<_, Infallible>(line + "\n")))
}

/// Runs for every request, whatever its key.
#[no_idempotency]
async fn events() -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
    Sse::new(slowly().map(|line| Ok(Event::default().data(line))))
}

const HINT: &str = "
Send each twice:
curl -N -X POST URL/exports -H 'Idempotency-Key: one'  # the second is a replay
curl -N -X POST URL/events -H 'Idempotency-Key: two'   # both run
";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let once = Once::builder().build()?;
    let routes = Router::new().route("/exports", post(export)).route("/events", post(events));
    // The layer cannot see attributes, so it is told which route has one.
    let layer = IdempotencyLayer::new(once.clone()).except("/events");
    once_examples::serve(routes.layer(layer), &once, HINT).await
}
