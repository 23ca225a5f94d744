//! A saved job, as whoever saved it sees it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::error::{Error, StoreError};
use crate::format::sealing::Place;
use crate::format::{Fingerprint, RecordId};
use crate::function::Status;
use crate::function::call::replay;
use crate::function::caller::{CallState, ReportOnDrop, begin_call};
use crate::function::codec::{Codec, ErrorPolicy};
use crate::instance::Once;
use crate::store::{Entry, State};

/// Work that waits for a job may hold the very slot that the job needs, so it gives up if the job does not start.
const LONGEST_WAIT_IN_A_SLOT: Duration = Duration::from_secs(3);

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
    pub(super) fingerprints: Arc<[Fingerprint]>,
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
    /// The error that the job stored with `store_err`, or an [`Error`] converted into its type. That is
    /// [`Error::Mismatch`] if the key has since been used with other input.
    pub async fn status(&self) -> Result<Status<T>, E> {
        let state = self.state_of(self.once.inspect(self.id).await?)?;
        self.once.status_of(self.id, state, |record| (self.decode)(record)?)
    }

    /// Waits for its result, whichever instance runs it. A failure that recovery tries again does not end the wait.
    ///
    /// # Errors
    /// As for [`status`](Self::status), and:
    ///
    /// - [`Error::OutcomeUnknown`] if it is parked, and [`Error::Cancelled`] if it was cancelled.
    /// - [`Error::NotFound`] if its transaction has not committed, or its record has expired.
    /// - [`Error::InProgress`] inside other work that has no caller, if the job has not run for 3 s. Pass it up: that frees
    ///   the work's slot, and recovery tries the work again.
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

    /// After a rollback or an expiry, another call may have saved a job under this key.
    fn state_of(&self, entry: Option<Entry>) -> Result<Option<State>, Error> {
        match entry {
            Some(entry) if !self.fingerprints.contains(&entry.fingerprint) => Err(Error::Mismatch),
            entry => Ok(entry.map(|entry| entry.state)),
        }
    }

    async fn wait(&self) -> Result<Bytes, Error> {
        let engine = self.once.engine();
        let mut watch = engine.watch(self.id);
        let mut last_ran_at = Instant::now();
        loop {
            let has_a_slot = begin_call()?.is_unattended;
            match self.state_of(watch.next().await?)? {
                Some(State::Completed(record)) => return engine.sealing.open(Place::Record(self.id), record),
                Some(State::Parked(_)) => return Err(Error::OutcomeUnknown),
                Some(State::Cancelled(_)) => return Err(Error::Cancelled),
                Some(State::Running(_)) => last_ran_at = Instant::now(),
                // A shutdown waits for the caller, and perhaps no other instance is there to run the job.
                Some(_) if engine.shutdown.initialized() => return Err(StoreError::shutting_down().into()),
                Some(_) if has_a_slot && last_ran_at.elapsed() > LONGEST_WAIT_IN_A_SLOT => {
                    return Err(Error::InProgress);
                }
                Some(_) => {}
                None => return Err(Error::NotFound("job")),
            }
        }
    }
}

impl<T, E> Clone for Job<T, E> {
    fn clone(&self) -> Self {
        Self {
            once: self.once.clone(),
            id: self.id,
            fingerprints: self.fingerprints.clone(),
            decode: self.decode.clone(),
        }
    }
}

impl<T, E> fmt::Debug for Job<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Job").field(&self.id).finish()
    }
}
