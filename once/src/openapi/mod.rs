//! OpenAPI documents.
//!
//! With the `utoipa` feature, `Idempotency` adds the key's header and the problem responses.
//! With `aide`, an annotated handler keeps its request and response schemas; nothing is imported.

#[cfg(feature = "aide")]
mod aide;
#[cfg(feature = "utoipa")]
mod utoipa;

#[cfg(feature = "utoipa")]
pub use self::utoipa::Idempotency;
