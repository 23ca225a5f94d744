//! `recover` for the executor.

use std::fmt::{self, Debug, Display};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::arguments::matching::Parameter;
use super::arguments::saving::Saving;
use super::error_text;
use super::item::loader;
use super::observed::Observed;
use super::recovered::Recovered;
use crate::error::{ConfigError, Error};
use crate::function::call::{PreparedCall, run};
use crate::function::codec::{Codec, ErrorPolicy, MessagePack, ReleaseErrors};
use crate::function::{Execution, Operation};

/// The name that the closure's argument is saved under.
pub(super) const INPUT: &str = "input";

/// It is also told whether its attempt has a span already.
type Closure<I, T, E> = Arc<dyn Fn(I, bool) -> BoxFuture<'static, Result<T, E>> + Send + Sync>;

/// An [`Operation`] with the closure that recovery finishes its keys with. Made by [`Operation::recover`].
#[must_use]
pub struct Recoverable<I, T, E, C = MessagePack, P = ReleaseErrors> {
    pub(super) operation: Operation<C, P>,
    work: Closure<I, T, E>,
}

impl<C, P> Operation<C, P> {
    /// How many of this name's recovered or `background` attempts one instance runs at a time, at most.
    pub fn concurrency(mut self, attempts: usize) -> Self {
        self.target.options.concurrency = Some(attempts);
        self
    }
}

impl<C: Clone + Send + Sync + 'static, P: Clone + Send + Sync + 'static> Operation<C, P> {
    /// Registers `work` with this instance under the operation's name, as `recover` does for an annotated function.
    /// Do so at start-up, in every process that should finish its keys. Its error needs `Debug`, since an unfinished key
    /// keeps its [latest failure](crate::admin::Failure).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), once::Error> {
    /// let once = once::Once::builder().build()?;
    /// let ship = once.operation("ship").recover(async |order: u64| Ok::<_, once::Error>(format!("parcel {order}")))?;
    /// once.recovery().start()?;
    /// assert_eq!(ship.execute("order-7", 7).await?, "parcel 7");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the name is registered already, or an option cannot work.
    pub fn recover<I, T, E, F>(
        self,
        work: impl Fn(I) -> F + Send + Sync + 'static,
    ) -> Result<Recoverable<I, T, E, C, P>, ConfigError>
    where
        I: Serialize + DeserializeOwned + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Debug + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        C: Codec<T>,
        P: ErrorPolicy<E>,
    {
        let shared = Arc::new((self.target.name.clone(), work));
        let work: Closure<I, T, E> = Arc::new(move |input, has_span| {
            let shared = shared.clone();
            Box::pin(async move {
                let (name, work) = &*shared;
                Observed { name, has_span }.function(async { work(input).await }, error_text::of_any).await
            })
        });
        // Not the operation itself, since its instance would then hold itself.
        let parts = Arc::new((self.target.name.clone(), self.codec.clone(), self.errors.clone(), work.clone()));
        let loader = loader(self.target.options, &[Parameter::of::<I, ()>(INPUT)], move |saved| {
            let (input, parts) = (saved.load::<I, ()>()?, parts.clone());
            Ok(async move {
                let (name, codec, errors, work) = &*parts;
                if let Some(Recovered { once, request, lease }) = Recovered::take(name) {
                    let _ = run(Ok(PreparedCall { once, request }), Some(lease), codec, errors, |()| work(input, true))
                        .await;
                }
            })
        });
        let (once, name) = (&self.target.once, &*self.target.name);
        let mut items = once.registry().items.write();
        items.check(&once.engine().defaults, name, &loader)?;
        items.add(name, loader.into());
        drop(items);
        Ok(Recoverable { operation: self, work })
    }
}

impl<I, T, E, C, P> Recoverable<I, T, E, C, P> {
    /// As [`Operation::scope`].
    pub fn scope(self, scope: impl Display) -> Self {
        Self { operation: self.operation.scope(scope), ..self }
    }

    /// The operation, for its [`status`](Operation::status).
    pub fn operation(&self) -> &Operation<C, P> {
        &self.operation
    }
}

impl<I: Serialize + DeserializeOwned, T, E: From<Error>, C: Codec<T>, P: ErrorPolicy<E>> Recoverable<I, T, E, C, P> {
    /// As [`Operation::execute`], and saves `input` with the key.
    ///
    /// # Errors
    /// Also [`Error::InputNotSaved`] and [`Error::InputTooLarge`], before the work runs.
    pub fn execute(&self, key: &(impl Display + ?Sized), input: I) -> impl Future<Output = Result<T, E>> {
        let attempt = self.attempt(key, input);
        async { attempt.await.result }
    }

    /// Like [`execute`](Self::execute), and tells a replay from a first run.
    pub fn attempt(&self, key: &(impl Display + ?Sized), input: I) -> impl Future<Output = Execution<T, E>> {
        let Operation { target, codec, errors } = &self.operation;
        let (call, mut saving) = (self.operation.prepare(key, &input, false), Saving::new(&target.name));
        // A type parameter does not say whether it can be compared.
        let input = saving.save::<I, ()>(INPUT, &input, |_| false).unwrap_or(input);
        let (call, lease) = saving.finish(Some(call));
        run(call, lease, codec, errors, |()| (self.work)(input, false))
    }
}

impl<I, T, E, C: Clone, P: Clone> Clone for Recoverable<I, T, E, C, P> {
    fn clone(&self) -> Self {
        Self { operation: self.operation.clone(), work: self.work.clone() }
    }
}

impl<I, T, E, C, P> Debug for Recoverable<I, T, E, C, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recoverable").field(&self.operation).finish()
    }
}
