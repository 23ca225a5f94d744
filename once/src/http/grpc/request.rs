//! Lets only a unary request go on to be fingerprinted.

use std::time::Duration;

use axum::body::Body;

use super::unary::{self, Unfinished};
use crate::http::Rejection;

/// A unary client sends its headers, its message and its end together, so this allows for a lost packet.
const PATIENCE: Duration = Duration::from_secs(1);

/// Reads `body` into memory, or refuses a client that streams.
pub(crate) async fn buffer(body: &mut Body, limit: usize) -> Result<(), Rejection> {
    let buffer = unary::read(body, limit, PATIENCE).await.map_err(|unfinished| match unfinished {
        Unfinished::SecondMessage => Rejection::key_on_a_stream(),
        Unfinished::StayedOpen => Rejection::request_stayed_open(),
        Unfinished::TooLarge => Rejection::request_too_large(limit),
        Unfinished::Broken { by_limit } => Rejection::request_broke_off(by_limit),
    })?;
    *body = buffer.into_body();
    Ok(())
}
