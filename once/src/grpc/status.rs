//! An `Error` as a `tonic::Status`.

use tonic::Status;
use tonic::metadata::MetadataValue;

use super::{CODE_METADATA, RECORD_METADATA, message, status_of};
use crate::error::Error;
use crate::instance::unsettled;
use crate::observe::Outcome;
use crate::problem::Problem;

/// The status that `IdempotencyLayer` gives for the same cause. Its text never holds the key or a store's error.
///
/// ```
/// let status = tonic::Status::from(once::Error::InProgress);
/// assert_eq!(status.code(), tonic::Code::Aborted);
/// assert_eq!(status.metadata().get("idempotency-code").unwrap(), "idempotency_in_progress");
/// ```
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let record = unsettled::report_response(&error);
        let code = Problem::of(error.outcome()).code;
        let detail = match error.outcome() {
            Outcome::Misconfigured => "the call did not run; the server's log names the cause".to_owned(),
            Outcome::StepFailed => "a part of the first call with this key failed".to_owned(),
            _ => error.to_string(),
        };
        let mut status = Self::new(status_of(error.outcome()).into(), message(code, &detail, record));
        status.metadata_mut().insert(CODE_METADATA, MetadataValue::from_static(code));
        if let Some(id) = record.and_then(|id| id.to_string().parse().ok()) {
            status.metadata_mut().insert(RECORD_METADATA, id);
        }
        status
    }
}
