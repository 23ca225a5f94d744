//! The executor: everything the attribute does for a function, without a macro.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde::Serialize;

use super::call::{Execution, PreparedCall, run};
use super::codec::{Codec, ErrorPolicy, KeepErrors, MessagePack, ReleaseErrors};
use crate::engine::{Lease, OnInterrupt, Options, WorkName};
use crate::error::{ConfigError, Error};
use crate::format::Compare;
use crate::format::input::{Arguments, Text, text};
use crate::instance::Once;
use crate::store::transaction::Isolation;
use crate::transaction::TransactionConnection;

/// A namespace of keys, with its options. Made by [`Once::operation`].
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), once::Error> {
/// let once = once::Once::builder().build()?;
/// let billing = once.operation("bill").ttl(std::time::Duration::from_secs(3600));
///
/// let first = billing.execute("message-1", &250, || async { Ok::<_, once::Error>(1) }).await?;
/// let retry = billing.attempt("message-1", &250, || async { Ok::<_, once::Error>(2) }).await;
/// assert!(retry.replayed);
/// assert_eq!(retry.result?, first);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Operation<C = MessagePack, P = ReleaseErrors> {
    pub(crate) target: Target,
    pub(crate) codec: C,
    pub(crate) errors: P,
}

#[derive(Debug, Clone)]
pub(crate) struct Target {
    pub(crate) once: Once,
    pub(crate) name: Arc<str>,
    pub(crate) scope: Option<Text>,
    pub(crate) options: Options,
}

impl Once {
    /// The executor for the keys under `name`. It shares them with a function of that `name`.
    pub fn operation(&self, name: &str) -> Operation {
        let target = Target { once: self.clone(), name: name.into(), scope: None, options: Options::NONE };
        Operation { target, codec: MessagePack, errors: ReleaseErrors }
    }
}

impl<C, P> Operation<C, P> {
    /// Overrides [`OnceBuilder::ttl`](crate::OnceBuilder::ttl).
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.target.options.ttl = Some(ttl);
        self
    }

    /// Overrides [`OnceBuilder::lease`](crate::OnceBuilder::lease).
    pub fn lease(mut self, lease: Duration) -> Self {
        self.target.options.lease = Some(lease);
        self
    }

    /// Overrides [`OnceBuilder::keep_unfinished`](crate::OnceBuilder::keep_unfinished).
    pub fn keep_unfinished(mut self, keep: Duration) -> Self {
        self.target.options.keep_unfinished = Some(keep);
        self
    }

    /// Overrides [`OnceBuilder::resume_within`](crate::OnceBuilder::resume_within).
    pub fn resume_within(mut self, period: Duration) -> Self {
        self.target.options.resume_within = Some(period);
        self
    }

    /// Overrides [`OnceBuilder::max_attempts`](crate::OnceBuilder::max_attempts).
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.target.options.max_attempts = Some(attempts);
        self
    }

    /// Overrides [`OnceBuilder::wait`](crate::OnceBuilder::wait).
    pub fn wait(mut self, wait: Duration) -> Self {
        self.target.options.wait = Some(wait);
        self
    }

    /// Overrides [`OnceBuilder::on_interrupt`](crate::OnceBuilder::on_interrupt).
    pub fn on_interrupt(mut self, on_interrupt: OnInterrupt) -> Self {
        self.target.options.on_interrupt = Some(on_interrupt);
        self
    }

    /// Overrides [`OnceBuilder::compare`](crate::OnceBuilder::compare).
    pub fn compare(mut self, compare: Compare) -> Self {
        self.target.options.compare = Some(compare);
        self
    }

    /// The level of [`execute_in_transaction`](Self::execute_in_transaction); the database's own by default.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.target.options.isolation = Some(isolation);
        self
    }

    /// Whose keys these are. Each scope has its own; an empty one is refused.
    pub fn scope(mut self, scope: impl Display) -> Self {
        self.target.scope = Some(text(&scope));
        self
    }

    /// How `Ok` values are stored.
    pub fn codec<D>(self, codec: D) -> Operation<D, P> {
        Operation { target: self.target, codec, errors: self.errors }
    }

    /// Which errors are final, and so are stored (as MessagePack) and replayed. By default none is.
    pub fn store_err<E, Q: Fn(&E) -> bool>(self, is_final: Q) -> Operation<C, KeepErrors<Q>> {
        Operation { target: self.target, codec: self.codec, errors: KeepErrors(is_final) }
    }

    /// Runs `work` unless `key` has a result, which is then returned instead.
    ///
    /// `input` is what the key stands for: the same key with other input is a mismatch.
    ///
    /// # Errors
    /// The work's own error, which frees the key, or an [`Error`] converted into it.
    pub fn execute<T, E, F>(
        &self,
        key: &(impl Display + ?Sized),
        input: &(impl Serialize + ?Sized),
        work: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<T, E>>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
        C: Codec<T>,
        P: ErrorPolicy<E>,
    {
        self.attempt(key, input, work).map(|execution| execution.result)
    }

    /// Like [`execute`](Self::execute), and tells a replay from a first run.
    pub fn attempt<T, E, F>(
        &self,
        key: &(impl Display + ?Sized),
        input: &(impl Serialize + ?Sized),
        work: impl FnOnce() -> F,
    ) -> impl Future<Output = Execution<T, E>>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
        C: Codec<T>,
        P: ErrorPolicy<E>,
    {
        run::<Lease, _, _, _>(self.prepare(key, input, false), None, &self.codec, &self.errors, |()| work())
    }

    /// Like [`execute`](Self::execute), with the work's writes and its record in one transaction.
    ///
    /// The closure names the store's connection type: `async |tx: &mut PgConnection| { .. }`.
    ///
    /// # Errors
    /// Also [`Error::Commit`], and [`Error::Config`] if the store is of another kind or the
    /// operation is set to [`OnInterrupt::Hold`].
    pub fn execute_in_transaction<X, T, E>(
        &self,
        key: &(impl Display + ?Sized),
        input: &(impl Serialize + ?Sized),
        work: impl AsyncFnOnce(&mut X) -> Result<T, E>,
    ) -> impl Future<Output = Result<T, E>>
    where
        X: TransactionConnection,
        E: From<Error>,
        C: Codec<T>,
        P: ErrorPolicy<E>,
    {
        self.attempt_in_transaction(key, input, work).map(|execution| execution.result)
    }

    /// Like [`execute_in_transaction`](Self::execute_in_transaction), and tells a replay from a first run.
    pub fn attempt_in_transaction<X, T, E>(
        &self,
        key: &(impl Display + ?Sized),
        input: &(impl Serialize + ?Sized),
        work: impl AsyncFnOnce(&mut X) -> Result<T, E>,
    ) -> impl Future<Output = Execution<T, E>>
    where
        X: TransactionConnection,
        E: From<Error>,
        C: Codec<T>,
        P: ErrorPolicy<E>,
    {
        let call = self.prepare(key, input, true);
        run::<X::Ticket, _, _, _>(call, None, &self.codec, &self.errors, |mut connection| async move {
            work(X::borrow(&mut connection)).await
        })
    }

    pub(crate) fn prepare(
        &self,
        key: &(impl Display + ?Sized),
        input: &(impl Serialize + ?Sized),
        transaction: bool,
    ) -> Result<PreparedCall, Error> {
        let Target { once, name, scope, options } = &self.target;
        let options = &Options { transaction, ..*options };
        if transaction && options.on_interrupt == Some(OnInterrupt::Hold) {
            let problem = "an interrupted transaction rolls back, so there is nothing to hold";
            return Err(ConfigError::new("on_interrupt", problem).into());
        }
        let name = (!name.is_empty()).then(|| (&**name, WorkName::Operation(name.clone())));
        let name = name.ok_or_else(|| ConfigError::new("name", "must not be empty").into());
        let fingerprints = Arguments::new(once.engine().defaults.with(options).compare).and(input).finish();
        PreparedCall::new(once.clone(), name, options, &text(key), scope.as_ref(), fingerprints)
    }
}

impl<C, P> fmt::Debug for Operation<C, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target { name, options, .. } = &self.target;
        f.debug_struct("Operation").field("name", name).field("options", options).finish_non_exhaustive()
    }
}
