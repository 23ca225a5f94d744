//! Errors that retries get until an operator acts, and the record that a response made of one names.

use super::Context;
use crate::error::{CodecFailure, Error};
use crate::format::RecordId;
use crate::observe::Outcome;

tokio::task_local! {
    /// The record of the error that [`deliver`] is converting. It is set only during that synchronous call.
    static CONVERTING: Option<RecordId>;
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
        let caller = Context::record_id().filter(|caller| *caller != id).map(tracing::field::display);
        tracing::warn!(%id, step, caller, %error, "an idempotency key needs an operator");
    }
    let error = match (error, record) {
        (Error::Codec(cause), Some(record)) => Error::Codec(Box::new(CodecFailure { record, cause })),
        (Error::StepFailed(mut step), _) => {
            step.record = record.map(Box::new);
            Error::StepFailed(step)
        }
        (error, _) => error,
    };
    CONVERTING.sync_scope(record, || convert(error))
}

/// The record that a response made of `error` names, if any. Logs what the response will leave out.
///
/// Inside guarded work that has a key, it is that work's own, and the log leads from there to a callee's.
#[cfg(any(feature = "axum", feature = "tonic"))]
pub(crate) fn report_response(error: &Error) -> Option<RecordId> {
    let caller = Context::record_id();
    let own = match error {
        Error::Codec(cause) => cause.downcast_ref::<CodecFailure>().map(|failure| failure.record),
        Error::StepFailed(step) => step.record_id(),
        _ => CONVERTING.try_get().ok().flatten(),
    };
    match error.outcome() {
        // A step's name may hold a user's data, so only the log has it.
        Outcome::StepFailed => {
            let caller = caller.filter(|_| caller != own).map(tracing::field::display);
            tracing::warn!(id = own.map(tracing::field::display), caller, %error, "an idempotency key needs an operator");
        }
        // The client is told nothing of it, so this is the operator's only clue.
        Outcome::Misconfigured => tracing::error!(%error, "idempotency is misconfigured"),
        _ => {}
    }
    caller.or(own).filter(|_| error.outcome().needs_operator())
}
