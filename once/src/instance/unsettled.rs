//! What refusals leave open: the calls to retry, and the records that need an operator.
//!
//! A response names such a record only if it is known to be the error's own. Some variants of `Error` have no room
//! for an id, so theirs is known only while `once` converts them, or in work that got that variant for one record.

use std::sync::Arc;

use super::Context;
use crate::error::{CodecFailure, Error};
use crate::format::RecordId;
use crate::observe::Outcome;

tokio::task_local! {
    /// The record of the error that [`deliver`] is converting. It is set only during that synchronous call.
    static CONVERTING: Option<RecordId>;
}

/// A guarded function or a step, as the work that calls it knows it.
#[derive(PartialEq)]
pub(crate) enum Call {
    Function(RecordId),
    Step(Arc<str>),
}

/// The refusals that one run of some work was given.
#[derive(Default)]
pub(crate) struct Refusals {
    /// The calls whose latest answer was to retry later.
    pub(super) to_retry: Vec<Call>,
    /// The record behind each kind of error that has no room for an id. `None` if there are several, or it is unknown.
    pub(super) records: Vec<(Outcome, Option<RecordId>)>,
}

impl Refusals {
    pub(crate) fn has_call_to_retry(&self) -> bool {
        !self.to_retry.is_empty()
    }

    /// Tells the surrounding work, to which these errors may be passed up, which records they are about.
    pub(crate) fn pass_records_up(&self) {
        self.records.iter().for_each(|&(kind, record)| note_record(kind, record));
    }
}

impl Outcome {
    /// Whether retries get this until an operator acts.
    pub(crate) fn needs_operator(self) -> bool {
        use Outcome::{NotReplayable, OutcomeUnknown, RecordUnreadable, ResponseTooLarge, StepFailed};
        matches!(self, OutcomeUnknown | StepFailed | RecordUnreadable | ResponseTooLarge | NotReplayable)
    }
}

/// Gives the refusal of a call on `record` to its caller, as the caller's error type.
pub(crate) fn deliver<E>(record: Option<RecordId>, step: Option<&str>, error: Error, convert: fn(Error) -> E) -> E {
    // The work usually handles a saved failure, so that is logged only if it becomes a response.
    if let Some(id) = record.filter(|_| error.outcome().needs_operator() && !matches!(error, Error::StepFailed(_))) {
        tracing::warn!(%id, step, %error, "an idempotency key needs an operator");
    }
    match (error, record) {
        (Error::Codec(cause), Some(record)) => convert(Error::Codec(Box::new(CodecFailure { record, cause }))),
        (Error::StepFailed(mut step), _) => {
            step.record = record.map(Box::new);
            convert(Error::StepFailed(step))
        }
        (error, _) if error.outcome().needs_operator() => {
            note_record(error.outcome(), record);
            CONVERTING.sync_scope(record, || convert(error))
        }
        (error, _) => convert(error),
    }
}

pub(crate) fn note_record(kind: Outcome, record: Option<RecordId>) {
    Context::add_refusal(|Refusals { records, .. }| match records.iter_mut().find(|(other, _)| *other == kind) {
        Some((_, known)) => *known = known.filter(|known| Some(*known) == record),
        None => records.push((kind, record)),
    });
}

/// The record that a response made of `error` names, if any. Logs what the response will leave out.
#[cfg(any(feature = "axum", feature = "tonic"))]
pub(crate) fn report_response(error: &Error) -> Option<RecordId> {
    let record = match error {
        Error::Codec(cause) => cause.downcast_ref::<CodecFailure>().map(|failure| failure.record),
        Error::StepFailed(step) => step.record_id(),
        _ if error.outcome().needs_operator() => {
            CONVERTING.try_get().unwrap_or_else(|_| Context::only_record(error.outcome()))
        }
        _ => None,
    };
    match error.outcome() {
        // A step's name may hold a user's data, so only the log has it.
        Outcome::StepFailed => {
            tracing::warn!(id = record.map(tracing::field::display), %error, "an idempotency key needs an operator");
        }
        // The client is told nothing of it, so this is the operator's only clue.
        Outcome::Misconfigured => tracing::error!(%error, "idempotency is misconfigured"),
        _ => {}
    }
    record
}
