//! The kinds of rejection, for HTTP, gRPC and OpenAPI alike.

use ::http::StatusCode;

use crate::observe::Outcome;

/// One kind of rejection.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Problem {
    pub(crate) outcome: Outcome,
    pub(crate) status: StatusCode,
    pub(crate) code: &'static str,
    pub(crate) title: &'static str,
}

macro_rules! problems {
    ($($outcome:ident: $status:ident, $code:literal, $title:literal;)*) => {
        pub(crate) const PROBLEMS: &[Problem] =
            &[$(Problem { outcome: Outcome::$outcome, status: StatusCode::$status, code: $code, title: $title }),*];
    };
}

problems! {
    MissingKey: BAD_REQUEST, "idempotency_key_missing", "Idempotency key missing";
    InvalidKey: BAD_REQUEST, "invalid_idempotency_key", "Invalid idempotency key";
    InvalidScope: BAD_REQUEST, "invalid_idempotency_scope", "Caller not identified";
    RequestUnreadable: BAD_REQUEST, "idempotency_request_unreadable", "Request body unreadable";
    InProgress: CONFLICT, "idempotency_in_progress", "Request in progress";
    RequestTooLarge: PAYLOAD_TOO_LARGE, "idempotency_request_too_large", "Request too large";
    Mismatch: UNPROCESSABLE_ENTITY, "idempotency_key_conflict", "Idempotency key already used";
    Cancelled: UNPROCESSABLE_ENTITY, "idempotency_cancelled", "Request cancelled";
    ResponseTooLarge: INTERNAL_SERVER_ERROR, "idempotency_response_too_large", "Response too large";
    NotReplayable: INTERNAL_SERVER_ERROR, "idempotency_response_not_replayable", "Response not replayable";
    OutcomeUnknown: INTERNAL_SERVER_ERROR, "idempotency_outcome_unknown", "Outcome unknown";
    StepFailed: INTERNAL_SERVER_ERROR, "idempotency_step_failed", "Step failed";
    RecordUnreadable: INTERNAL_SERVER_ERROR, "idempotency_record_unreadable", "Record unreadable";
    Misconfigured: INTERNAL_SERVER_ERROR, "idempotency_misconfigured", "Idempotency misconfigured";
    StoreUnavailable: SERVICE_UNAVAILABLE, "idempotency_store_unavailable", "Idempotency store unavailable";
}

impl Problem {
    pub(crate) fn of(refusal: Outcome) -> &'static Self {
        PROBLEMS.iter().find(|problem| problem.outcome == refusal).expect("each refusal has a row")
    }
}
