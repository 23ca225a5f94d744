//! The guarded calls that the work makes.

use super::state::{Origin, Run};
use crate::format::RecordId;

/// How a guarded call ended for the work that made it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct CallEnd {
    /// Whether it may still succeed.
    pub(crate) is_unfinished: bool,
}

impl Run {
    pub(crate) fn begin_call(&mut self) -> Origin {
        Origin { is_part_of_running_work: true }
    }

    pub(crate) fn end_call(&mut self, callee: RecordId, end: CallEnd) {
        if end.is_unfinished {
            self.unfinished_calls.insert(callee);
        } else {
            self.unfinished_calls.remove(&callee);
        }
    }
}
