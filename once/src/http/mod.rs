//! The axum front end: rejections, and the defaults that the builder's HTTP settings replace.
//!
//! Handlers and [`IdempotencyLayer`](crate::IdempotencyLayer) share everything here.

#[allow(missing_docs, missing_debug_implementations)]
pub(crate) mod axum;
pub(crate) mod buffer;
mod builder;
mod grpc;
pub(crate) mod guard;
pub(crate) mod layer;
pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod settings;

pub use self::layer::IdempotencyService;
pub use self::response::rejection::Rejection;
pub use self::settings::{OnOversize, is_final, is_replayed_header};
