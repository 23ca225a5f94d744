//! Finishing work whose caller has gone.
//!
//! With `recover` in its attribute, work saves its input with its claim. If it then dies or fails, any instance that has
//! started [`Recovery`] runs it again, from its last saved [`step`](crate::step()). `docs/reference/recovery.md` is the manual.
//!
//! ```standalone_crate
//! use once::{Once, idempotent, step};
//!
//! struct Carrier;
//!
//! #[idempotent(name = "ship", key = order, recover, skip(carrier))]
//! async fn ship(carrier: &Carrier, order: u64) -> Result<String, once::Error> {
//!     step("label", async |step| Ok(format!("label {}", step.key()))).await
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), once::Error> {
//! let once = Once::builder().build()?;
//! once.install()?;
//! once.recovery().provide(Carrier).start()?;
//! ship(&Carrier, 7).await?;
//! once.shutdown().await;
//! # Ok(()) }
//! ```

// What is `pub` in the modules that allow missing docs is so only for generated code.
#[allow(missing_docs, missing_debug_implementations)]
pub(crate) mod arguments;
mod background;
mod builder;
#[allow(missing_docs, missing_debug_implementations)]
pub(crate) mod error_text;
#[cfg(feature = "axum")]
mod failed_response;
mod gauge;
#[cfg(feature = "axum")]
#[allow(missing_docs, missing_debug_implementations)]
pub(crate) mod handler;
#[allow(missing_docs, missing_debug_implementations)]
pub(crate) mod item;
mod job;
#[cfg(feature = "testing")]
mod manual;
mod new_job;
#[allow(missing_docs, missing_debug_implementations)]
pub(crate) mod observed;
mod operation;
mod queue;
mod recovered;
pub(crate) mod registry;
mod relevance;
mod scan;
mod search;
mod slots;
mod starter;
mod takeover;

pub use self::background::{Background, JobErrors};
pub use self::builder::Recovery;
pub use self::job::Job;
#[cfg(feature = "testing")]
pub use self::manual::ManualRecovery;
pub use self::new_job::NewJob;
pub use self::operation::Recoverable;
pub use crate::store::outbox::JobTransaction;
