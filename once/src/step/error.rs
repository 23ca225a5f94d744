//! The error type of a step's closure.

use crate::error::Error;

/// An error type that implements `From<once::Error>`. A step that is refused reports that through its closure's error type.
#[diagnostic::on_unimplemented(
    message = "a step's closure cannot fail with `{Self}`, which cannot carry a `once::Error`",
    label = "a refused step is reported through this closure's error type",
    note = "convert the error inside the closure, as in `Ok::<_, once::BoxError>(query.await?)`",
    note = "or return an error type of your own that has a `#[from] once::Error` variant"
)]
pub trait StepError {
    #[doc(hidden)]
    fn from_refusal(error: Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<Error>> StepError for E {
    fn from_refusal(error: Error) -> Self {
        error.into()
    }
}
