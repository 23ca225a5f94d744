//! Safe retries. Put [`#[idempotent]`](idempotent) on an axum handler or a plain async function:
//! it runs once per key, and a retry gets the first result.
//!
//! The package is `once-idempotency`. The registry's crate named `once` is unrelated.
//!
//! # A handler
//!
//! The client sends an `Idempotency-Key` header, and repeats it when it retries. The `scope` says whose key it is, so
//! take it from what has authenticated the caller.
//!
//! ```
//! # #[cfg(feature = "axum")] {
//! use axum::{Extension, Router, routing::post};
//! # #[derive(Clone)] struct User { id: u64 }
//!
//! #[once::idempotent(require_key, scope = user.id)]
//! async fn charge(user: Extension<User>, amount: String) -> String {
//!     format!("charged {amount}")
//! }
//!
//! let app: Router = Router::new().route("/charges", post(charge));
//! # }
//! ```
//!
//! A retry gets the first response for 24 hours, or a 409 while that request is running. The same key with another request
//! gets a 422. A 5xx is not kept, so its retry runs.
//!
//! # A store
//!
//! Results are kept in memory by default, and end with the process. To keep and share them, install a [`store`] at start-up:
//!
//! ```no_run
//! # #[cfg(feature = "postgres")] async fn start(pool: sqlx::PgPool) -> Result<(), once::BoxError> {
//! let store = once::store::PostgresStore::new(pool);
//! store.migrate().await?;
//! once::Once::builder().store(store).build()?.install()?;
//! # Ok(()) }
//! ```
//!
//! # Surviving a crash
//!
//! If the process dies midway, a retry runs the work again. For writes to the store's own database, add `transaction = tx`,
//! and they commit with the result, exactly once. Write any other effect as a [`step()`], which a retry does not repeat once
//! it is saved. A function takes its key from its arguments:
//!
//! ```
//! #[once::idempotent(name = "checkout", key = order)]
//! async fn checkout(order: u64) -> Result<String, once::Error> {
//!     // The bank gets the same key on every attempt, so it can drop a repeat.
//!     let charge = once::step("charge", async |step| charge_card(step.key()).await).await?;
//!     Ok(format!("order {order} is paid by {charge}"))
//! }
//! # async fn charge_card(_: &str) -> Result<String, once::Error> { Ok(uuid::Uuid::new_v4().to_string()) }
//! # #[tokio::main] async fn main() { assert_eq!(checkout(7).await.unwrap(), checkout(7).await.unwrap()); }
//! ```
//!
//! With `recover`, any instance finishes such work even if no retry comes. With `background`, the caller does not wait at all.
//! The guide in the repository's `docs/` builds one shop with each of these.
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | Guard a handler, a function or a block of them | [`#[idempotent]`](idempotent) |
//! | Guard a whole router | `IdempotencyLayer`, with [`#[no_idempotency]`](no_idempotency) for exceptions |
//! | Guard a closure | [`Once::operation`] |
//! | Resume work that has several effects | [`step()`], [`step_at_most_once`], [`step_in_transaction`], [`attempt`] |
//! | Finish work without its caller, or save a job in a transaction | `recover` and `background` in the attribute, and the `recovery` module |
//! | Choose a store and defaults | [`Once::builder`], [`store`] |
//! | Pass a key on to another service | [`derived_key`] |
//! | Find and settle unfinished keys | [`Once::unfinished`], [`Once::describe`], [`Once::resolve`], [`admin`] |
//! | Count outcomes | [`observe`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` (default) | Handlers, the layer and the `http` module |
//! | `redis`, `postgres`, `sqlite`, `mysql` | A shared store each; the SQL ones also add `transaction` |
//! | `sea-orm`, `diesel-async`, `tokio-postgres` | A PostgreSQL store each, over that library's pool |
//! | `recovery` | `recover` and `background`, which finish work without its caller |
//! | `json` | A JSON codec for function results |
//! | `tonic` | Codecs and a fingerprint for prost messages, and [`Error`] as a `tonic::Status` |
//! | `encryption` | Sealed records and journals |
//! | `opentelemetry` | Metrics |
//! | `utoipa`, `aide` | OpenAPI documents |
//! | `testing` | Crash points for your own steps, and the contract suite for your own store |
#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod admin;
mod background;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod caller;
mod digests;
// What is `pub` in the engine is so only for generated code, and is hidden from the docs.
#[allow(missing_docs, missing_debug_implementations)]
mod engine;
mod error;
mod format;
mod function;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod grpc;
#[cfg(feature = "axum")]
pub mod http;
mod instance;
pub mod observe;
#[cfg(any(feature = "utoipa", feature = "aide"))]
pub mod openapi;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod problem;
#[cfg(test)]
mod property_tests;
#[cfg(feature = "recovery")]
pub mod recovery;
mod step;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod transaction;

#[doc(hidden)]
#[path = "private/mod.rs"]
pub mod __private;

/// Runs an axum handler or an async function once per key, and gives retries the first result.
///
#[doc = include_str!("idempotent.md")]
pub use once_macros::idempotent;
/// Opts a handler, or a block of them, out of an `#[idempotent]` block or `IdempotencyLayer`.
///
/// Every request runs, and nothing is stored. Use it for event streams and WebSockets.
///
/// ```
/// # #[cfg(feature = "axum")]
/// #[once::idempotent(ttl = "1h")]
/// mod orders {
///     pub async fn create(body: String) -> String {
///         body
///     }
///
///     #[once::no_idempotency]
///     pub async fn preview(body: String) -> String {
///         body
///     }
/// }
/// ```
///
/// It takes no options, other than `crate = path` for a renamed dependency.
pub use once_macros::no_idempotency;

#[doc(inline)]
pub use self::admin::Resolution;
pub use self::engine::OnInterrupt;
pub use self::error::{BoxError, ConfigError, Error, FailedStep};
#[cfg(feature = "encryption")]
pub use self::format::Keyring;
pub use self::format::status::ParkReason;
pub use self::format::{Compare, Fingerprint, Namespace, ParseRecordIdError, RecordId};
pub use self::function::{Execution, Operation, Status, codec};
#[cfg(feature = "axum")]
#[doc(inline)]
pub use self::http::layer::IdempotencyLayer;
pub use self::instance::{Attempt, Once, OnceBuilder, Sweeper, attempt, derived_key, retry_after};
#[cfg(feature = "recovery")]
#[doc(inline)]
pub use self::recovery::{Job, NewJob};
pub use self::step::{Step, StepError, TransactionWork, step, step_at_most_once, step_in_transaction};
pub use self::store::transaction::Isolation;
pub use self::transaction::TransactionConnection;
