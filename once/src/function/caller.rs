//! What a guarded call tells the guarded work that made it.

use crate::engine::detached_limit;
use crate::engine::run::{CallEnd, Origin};
use crate::format::RecordId;
use crate::instance::Context;

/// Tells the work that the task is running how a call ended. It does so when it is dropped, so that a panic or a
/// cancellation is seen too.
pub(super) struct ReportOnDrop {
    callee: RecordId,
    pub(super) end: CallEnd,
}

impl ReportOnDrop {
    pub(super) fn begin(callee: RecordId) -> (Self, Origin) {
        let origin = Context::with_work(|context| context.attempt().run().begin_call());
        (Self { callee, end: CallEnd { is_unfinished: false } }, origin.unwrap_or(Origin::CALLER))
    }
}

impl Drop for ReportOnDrop {
    fn drop(&mut self) {
        Context::with_work(|context| context.attempt().run().end_call(self.callee, self.end));
        detached_limit::note_progress();
    }
}
