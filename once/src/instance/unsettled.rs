//! Which record an error is about.
//!
//! An `Error` has no room for an id: released programs match on its variants. So the id is left here
//! when the error is made, and is picked up when the error becomes a response.

use std::cell::Cell;

use tokio::task;

use super::Context;
use crate::{Error, RecordId};

thread_local! {
    /// For a caller that is in no guarded work, such as a plain handler that calls a guarded function.
    static OUTSIDE_WORK: Cell<Option<(Option<task::Id>, RecordId)>> = const { Cell::new(None) };
}

/// Logs an error that retries will get until an operator acts, and keeps its record's id.
pub(crate) fn report(id: RecordId, step: Option<&str>, error: &Error) {
    if error.needs_operator() {
        tracing::warn!(%id, step, %error, "an idempotency key needs an operator");
        keep(id);
    }
}

pub(crate) fn keep(id: RecordId) {
    if Context::replace_unsettled(Some(id)).is_none() {
        OUTSIDE_WORK.set(Some((task::try_id(), id)));
    }
}

/// The record of the last such error that this work, or else this task, was given.
pub(crate) fn take() -> Option<RecordId> {
    let outside_work = || OUTSIDE_WORK.take().filter(|(task, _)| *task == task::try_id()).map(|(_, id)| id);
    Context::replace_unsettled(None).unwrap_or_else(outside_work)
}
