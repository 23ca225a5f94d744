//! A refusal as a gRPC status, for the layer and for `tonic::Status` alike.

#[cfg(feature = "tonic")]
mod status;

use crate::format::RecordId;
use crate::observe::Outcome;

/// The metadata that holds a refusal's stable name, such as `idempotency_in_progress`.
pub(crate) const CODE_METADATA: &str = "idempotency-code";
/// The metadata that names the record that an operator must look at.
pub(crate) const RECORD_METADATA: &str = "idempotency-record";

const INVALID_ARGUMENT: i32 = 3;
const RESOURCE_EXHAUSTED: i32 = 8;
const FAILED_PRECONDITION: i32 = 9;
const ABORTED: i32 = 10;
const INTERNAL: i32 = 13;
const UNAVAILABLE: i32 = 14;

/// The `grpc-status` of a refusal.
pub(crate) fn status_of(refusal: Outcome) -> i32 {
    match refusal {
        Outcome::InProgress => ABORTED,
        Outcome::Mismatch | Outcome::InvalidKey | Outcome::MissingKey => INVALID_ARGUMENT,
        Outcome::Cancelled => FAILED_PRECONDITION,
        Outcome::RequestTooLarge => RESOURCE_EXHAUSTED,
        Outcome::StoreUnavailable => UNAVAILABLE,
        _ => INTERNAL,
    }
}

/// Repeats the metadata, since the message is all that most clients log.
pub(crate) fn message(code: &str, detail: &str, record: Option<RecordId>) -> String {
    match record {
        Some(id) => format!("{code}: {detail} (record {id})"),
        None => format!("{code}: {detail}"),
    }
}
