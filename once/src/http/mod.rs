//! The axum front end: rejections, and the defaults that the builder's HTTP settings replace.
//!
//! Handlers and [`IdempotencyLayer`](crate::IdempotencyLayer) share everything here.

pub(crate) mod attribute;
mod body;
mod builder;
mod content;
mod credentials;
mod detach;
mod exceptions;
mod extract;
mod fingerprint;
mod guard;
mod handover;
mod key;
pub(crate) mod layer;
mod recording;
pub(crate) mod rejection;
mod routes;
pub(crate) mod settings;
mod stored;
mod tee;
mod unrouted;

pub use self::layer::IdempotencyService;
pub use self::rejection::Rejection;
pub use self::settings::{OnOversize, is_final, is_replayed_header};
