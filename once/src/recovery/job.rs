//! A saved job, as whoever saved it sees it.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use crate::error::{Error, StoreError};
use crate::format::RecordId;
use crate::function::Status;
use crate::function::call::replay;
use crate::function::caller::{CallState, ReportOnDrop, begin_call};
use crate::function::codec::{Codec, ErrorPolicy};
use crate::instance::Once;
use crate::store::State;

/// Turns a job's record into its result.
pub(super) type Decoder<T, E> = Arc<dyn Fn(Bytes) -> Result<Result<T, E>, Error> + Send + Sync>;

pub(super) fn decoder<T, E>(
    codec: impl Codec<T> + Send + Sync + 'static,
    errors: impl ErrorPolicy<E> + Send + Sync + 'static,
) -> Decoder<T, E> {
    Arc::new(move |record| replay(record, &codec, &errors))
}

/// One call of a function with `background`, which any instance runs. Dropping this does not stop it.
///
/// `E` is the function's own error type if it has `store_err`.
pub struct Job<T, E = Error> {
    pub(super) once: Once,
    pub(super) id: RecordId,
    pub(super) decode: Decoder<T, E>,
}

impl<T, E: From<Error>> Job<T, E> {
    /// Its record, for [`Once::cancel`], [`Once::describe`] and the command line.
    pub fn id(&self) -> RecordId {
        self.id
    }

    /// How far it has come. A job whose transaction has not committed is [`Status::Unknown`].
    ///
    /// # Errors
    /// The error that the job stored with `store_err`, or an [`Error`] converted into its type.
    pub async fn status(&self) -> Result<Status<T>, E> {
        self.once.status_with(self.id, |record| (self.decode)(record)?).await
    }

    /// Waits for its result, whichever instance runs it. A failure that recovery tries again does not end the wait.
    ///
    /// # Errors
    /// As for [`status`](Self::status), and:
    ///
    /// - [`Error::OutcomeUnknown`] if it is parked, and [`Error::Cancelled`] if it was cancelled.
    /// - [`Error::NotFound`] if its transaction has not committed, or its record has expired.
    /// - [`Error::Store`] if the store fails, or this instance shuts down while the job is not running. The job goes on.
    pub async fn result(&self) -> Result<T, E> {
        // Until the job has ended it may still succeed, so guarded work that waits for it must undo nothing.
        let mut report = ReportOnDrop::new(self.id);
        let record = self.wait().await;
        if !record.as_ref().is_err_and(Error::may_still_succeed) {
            report.state = CallState::Finished;
        }
        (self.decode)(record?)?
    }

    async fn wait(&self) -> Result<Bytes, Error> {
        let engine = self.once.engine();
        let mut watch = engine.watch(self.id);
        loop {
            begin_call()?;
            match watch.next().await? {
                Some(State::Completed(record)) => return Ok(record),
                Some(State::Parked(_)) => return Err(Error::OutcomeUnknown),
                Some(State::Cancelled(_)) => return Err(Error::Cancelled),
                Some(State::Running(_)) => {}
                // A shutdown waits for the caller, and perhaps no other instance is there to run the job.
                Some(_) if engine.shutdown.initialized() => return Err(StoreError::shutting_down().into()),
                Some(_) => {}
                None => return Err(Error::NotFound("job")),
            }
        }
    }
}

impl<T, E> Clone for Job<T, E> {
    fn clone(&self) -> Self {
        Self { once: self.once.clone(), id: self.id, decode: self.decode.clone() }
    }
}

impl<T, E> fmt::Debug for Job<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Job").field(&self.id).finish()
    }
}
