//! Claim a key, run its work, and store the result or free the key: written once, for every front end and store.
//!
//! `key/` and `run/` decide, and do no I/O. `attempt/` does what a `Run` asks for, through `io/`.

mod admit;
mod attempt;
mod core;
mod failures;
mod io;
pub(crate) mod key;
mod lease;
mod operator;
#[cfg(feature = "recovery")]
mod outbox;
mod parking;
mod request;
pub(crate) mod run;
mod settings;
mod stored_keys;
mod survey;
mod ticket;
mod transaction;
#[cfg(feature = "recovery")]
mod watch;

pub(crate) use self::admit::Admission;
pub(crate) use self::attempt::{ActiveAttempt, detached_limit};
pub(crate) use self::core::{Engine, EngineConfig};
pub use self::lease::Lease;
pub(crate) use self::request::{ClaimRequest, WorkName};
#[cfg(feature = "recovery")]
pub(crate) use self::request::{RecoveryRequest, Start};
pub(crate) use self::settings::{CallSettings, check_duration};
pub use self::settings::{OnInterrupt, Options, checked};
#[cfg(feature = "recovery")]
pub(crate) use self::ticket::AbandonedKey;
pub(crate) use self::ticket::{Ticket, WorkResult};
pub(crate) use self::transaction::StepTransaction;
pub use self::transaction::Transaction;
