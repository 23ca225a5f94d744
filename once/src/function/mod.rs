//! The front end for plain async functions: the attribute's support, and the executor.

#[allow(missing_docs, missing_debug_implementations)]
pub(crate) mod attribute;
pub(crate) mod call;
pub(crate) mod caller;
pub mod codec;
mod errors;
mod operation;
#[cfg(feature = "tonic")]
mod protobuf;
#[allow(missing_docs, missing_debug_implementations)]
pub(crate) mod request_argument;
mod round_trip;
mod status;

pub use self::call::Execution;
pub use self::operation::Operation;
pub use self::status::Status;
