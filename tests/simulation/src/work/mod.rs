//! The guarded work of a key, as an application would write it.

mod calls;
mod plan;
mod run;

pub(crate) use self::plan::{CHARGE, CallSpec, Place, StepSpec, UNDO, Work};
pub(crate) use self::run::{Failure, run, run_unguarded};
