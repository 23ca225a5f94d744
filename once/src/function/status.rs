//! Asking how far a key's work has come, without running it.

use std::fmt::Display;

use bytes::Bytes;

use super::call::replay;
use super::codec::{Codec, ErrorPolicy};
use super::operation::Operation;
use crate::error::Error;
use crate::format::RecordId;
use crate::format::sealing::Place;
use crate::instance::Once;
use crate::store::State;

/// How far a key's work has come. Returned by [`Operation::status`] and [`Once::status`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status<T> {
    /// The key has not been used, was freed by a failure, or has expired.
    Unknown,
    /// Its work is running, or waits for another attempt.
    Unfinished,
    /// Nothing runs until an operator acts.
    Parked,
    /// Its work is done, with this result.
    Complete(T),
    /// It was [cancelled](Once::cancel), and has stopped.
    Cancelled,
}

impl Once {
    /// `decode` gets a complete key's record.
    pub(crate) async fn status_with<T, E: From<Error>>(
        &self,
        id: RecordId,
        decode: impl FnOnce(Bytes) -> Result<T, E>,
    ) -> Result<Status<T>, E> {
        self.status_of(id, self.inspect(id).await?.map(|entry| entry.state), decode)
    }

    pub(crate) fn status_of<T, E: From<Error>>(
        &self,
        id: RecordId,
        state: Option<State>,
        decode: impl FnOnce(Bytes) -> Result<T, E>,
    ) -> Result<Status<T>, E> {
        Ok(match state {
            None => Status::Unknown,
            Some(State::Running(_) | State::Interrupted(_) | State::Suspended(_)) => Status::Unfinished,
            Some(State::Parked(_)) => Status::Parked,
            Some(State::Cancelled(_)) => Status::Cancelled,
            Some(State::Completed(record)) => {
                Status::Complete(decode(self.engine().sealing.open(Place::Record(id), record)?)?)
            }
        })
    }
}

impl<C, P> Operation<C, P> {
    /// Says how far the work under `key` has come, in this operation's scope. It runs nothing and compares no input,
    /// so **check that your caller may see the key**, as [`scope`](Self::scope) does.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), once::Error> {
    /// let bill = once::Once::builder().build()?.operation("bill");
    /// bill.execute("order-1", &(), async || Ok::<_, once::Error>(250)).await?;
    /// assert_eq!(bill.status::<u32, once::Error>("order-1").await?, once::Status::Complete(250));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The error that the work stored with [`store_err`](Self::store_err), or an [`Error`] converted into its type.
    pub fn status<T, E>(&self, key: &(impl Display + ?Sized)) -> impl Future<Output = Result<Status<T>, E>>
    where
        E: From<Error>,
        C: Codec<T>,
        P: ErrorPolicy<E>,
    {
        let id = self.prepare(key, &(), false).map(|call| call.request.id);
        async move { self.target.once.status_with(id?, |record| replay(record, &self.codec, &self.errors)?).await }
    }
}
