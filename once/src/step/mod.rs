//! Steps: parts of guarded work whose results are saved, so that a retry resumes after them.

mod call;
pub(crate) mod crash;
mod error;
mod handle;
mod plain;
mod transaction;

pub use self::error::StepError;
pub use self::handle::Step;
pub use self::plain::{step, step_at_most_once};
pub use self::transaction::{TransactionWork, step_in_transaction};
