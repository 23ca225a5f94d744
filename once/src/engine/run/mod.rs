//! One attempt at some work, as a pure state machine: no I/O, clock, lock or atomics.
//!
//! The work's events, such as the call or the end of a step, are methods of [`Run`]. What needs the store is a
//! [`Task`]: [`Run::advance`] takes the reply to its last [`Action`], and gives the next one.
//!
//! A task can fail or be dropped at any action. So an entry counts as missing from the store from before it is sent
//! until its reply has come, and nothing has to be cleaned up.

mod advance;
mod calls;
mod ending;
mod failure;
mod ownership;
mod path;
mod state;
mod step_table;
mod steps;
mod task;
#[cfg(test)]
mod tests;

pub(crate) use self::calls::CallEnd;
pub(crate) use self::ownership::Ownership;
pub(super) use self::path::ReplayOrder;
pub(crate) use self::state::Mode;
pub(crate) use self::state::{Origin, Run};
pub(crate) use self::step_table::{StepId, StepKind};
pub(crate) use self::steps::{Replay, StepResult};
pub(super) use self::task::FailureReport;
pub(crate) use self::task::Task;
#[cfg(any(feature = "recovery", test))]
pub(crate) use self::task::WorkError;
pub(super) use self::task::{Action, EntryToWrite, Holder, Now, Reply};
