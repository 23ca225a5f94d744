//! `background` for the executor.

use std::fmt::{self, Debug, Display};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::arguments::saving::Saving;
use super::job::{Decoder, decoder};
use super::new_job::NewJob;
use super::operation::INPUT;
use crate::error::{ConfigError, Error};
use crate::function::Operation;
use crate::function::codec::{Codec, ErrorPolicy, KeepErrors, ReleaseErrors};

/// An [`Operation`] whose closure runs as jobs. Made by [`Operation::background`].
///
/// `E` is the closure's own error type if the operation has [`store_err`](Operation::store_err).
#[must_use]
pub struct Background<I, T, E = Error> {
    operation: Operation<(), ()>,
    decode: Decoder<T, E>,
    _input: std::marker::PhantomData<fn(I)>,
}

/// The error type of the jobs of work whose own is `E`. It is not for implementing elsewhere.
pub trait JobErrors<E>: ErrorPolicy<E> + ErrorPolicy<Self::Error> {
    /// `E` if errors are stored, and otherwise [`Error`].
    type Error;
}

impl<E> JobErrors<E> for ReleaseErrors {
    type Error = Error;
}

impl<E, P> JobErrors<E> for KeepErrors<P>
where
    Self: ErrorPolicy<E>,
{
    type Error = E;
}

impl<C: Clone + Send + Sync + 'static, P: Clone + Send + Sync + 'static> Operation<C, P> {
    /// Registers `work` with this instance under the operation's name, as `background` does for an annotated function.
    /// Do so at start-up, in every process that saves or runs its jobs.
    ///
    /// ```standalone_crate
    /// # #[tokio::main] async fn main() -> Result<(), once::Error> {
    /// # let once = once::Once::builder().build()?;
    /// let ship = once.operation("ship").background(async |order: u64| Ok::<_, once::Error>(format!("parcel {order}")))?;
    /// # once.recovery().allow_loss().start()?;
    /// let job = ship.job("order-7", 7).await?;
    /// assert_eq!(job.result().await?, "parcel 7");
    /// # let lossy = once::Once::builder().build()?;
    /// # lossy.recovery().start()?;
    /// # assert!(lossy.operation("late").background(async |(): ()| Ok::<_, once::Error>(())).is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`recover`](Self::recover). Also if recovery runs on a store that ends with its process, without
    /// [`allow_loss`](super::Recovery::allow_loss).
    pub fn background<I, T, E, F>(
        mut self,
        work: impl Fn(I) -> F + Send + Sync + 'static,
    ) -> Result<Background<I, T, P::Error>, ConfigError>
    where
        I: Serialize + DeserializeOwned + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Debug + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        C: Codec<T>,
        P: JobErrors<E>,
    {
        self.target.options.saves_jobs = true;
        let Operation { target, codec, errors } = self.recover(work)?.operation;
        let operation = Operation { target, codec: (), errors: () };
        Ok(Background { operation, decode: decoder(codec, errors), _input: std::marker::PhantomData })
    }
}

impl<I: Serialize + DeserializeOwned, T, E> Background<I, T, E> {
    /// As [`Operation::scope`].
    pub fn scope(self, scope: impl Display) -> Self {
        Self { operation: self.operation.scope(scope), ..self }
    }

    /// The job that runs the closure on `input`, once for `key`. Await it to save it.
    pub fn job(&self, key: &(impl Display + ?Sized), input: I) -> NewJob<T, E> {
        let mut saving = Saving::for_job(&self.operation.target.name);
        // A type parameter does not say whether it can be compared.
        saving.save::<I, ()>(INPUT, &input, |_| false);
        NewJob::new(saving, self.operation.prepare(key, &input, false), self.decode.clone())
    }
}

impl<I, T, E> Clone for Background<I, T, E> {
    fn clone(&self) -> Self {
        Self { operation: self.operation.clone(), decode: self.decode.clone(), _input: self._input }
    }
}

impl<I, T, E> Debug for Background<I, T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Background").field(&self.operation).finish()
    }
}
