//! The step whose writes commit together with its result.

use std::fmt::Display;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::StepCall;
use super::error::StepError;
use crate::engine::run::{StepKind, Task};
use crate::engine::{StepTransaction, Ticket, WorkResult};
use crate::error::{Error, StoreError};
use crate::format::journal::Progress;
use crate::transaction::TransactionConnection;

/// Like [`step`](crate::step), for writes to the database that holds the records. They commit together
/// with the step's result, so they happen exactly once.
///
/// The closure names the store's connection type. If it returns an error, its writes are undone.
///
/// ```
/// # #[cfg(feature = "postgres")]
/// #[once::idempotent(key = cart)]
/// async fn checkout(cart: i64) -> Result<i64, once::BoxError> {
///     once::step_in_transaction("order", async |tx: &mut sqlx::PgConnection| {
///         let insert = sqlx::query_scalar("INSERT INTO orders (cart) VALUES ($1) RETURNING id");
///         Ok(insert.bind(cart).fetch_one(tx).await?)
///     })
///     .await
/// }
/// ```
///
/// # Errors
/// As for [`step`](crate::step). Also [`Error::Commit`], and [`Error::Config`] if the store is of another kind.
pub fn step_in_transaction<X, T, E>(
    name: impl Display,
    work: impl TransactionWork<X, T, E>,
) -> impl Future<Output = Result<T, E>>
where
    T: Serialize + DeserializeOwned,
    E: StepError,
{
    run(name.to_string(), work)
}

/// An async closure or function that takes a transaction's connection, such as
/// `async |tx: &mut PgConnection| { .. }` or `async |tx: &DatabaseTransaction| { .. }`. It is not for implementing elsewhere.
#[diagnostic::on_unimplemented(
    message = "this is not work for a transaction",
    label = "expected an async closure that names its connection's type and returns a `Result`",
    note = "for example `async |tx: &mut PgConnection| insert_order(tx).await`"
)]
pub trait TransactionWork<X, T, E>: Work<X, Output = Result<T, E>> {}

impl<X, T, E, W: Work<X, Output = Result<T, E>>> TransactionWork<X, T, E> for W {}

/// The result is not a parameter here. If it were, a step whose error is a `Box<dyn Error>` could not be proved `Send`.
#[diagnostic::on_unimplemented(
    message = "this is not work for a transaction",
    label = "expected an async closure that names its connection's type and returns a `Result`",
    note = "for example `async |tx: &mut PgConnection| insert_order(tx).await`"
)]
pub trait Work<X> {
    type Ticket: StepTransaction;
    type Output;

    fn run(self, lent: <Self::Ticket as Ticket>::Connection) -> impl Future<Output = Self::Output>;
}

// The bound on `F` comes first. The compiler then knows `X` when it chooses among these impls.
impl<X, R, F> Work<X> for F
where
    F: AsyncFnOnce(&mut X) -> R,
    X: TransactionConnection,
{
    type Ticket = X::Ticket;
    type Output = R;

    async fn run(self, mut lent: <Self::Ticket as Ticket>::Connection) -> R {
        self(X::borrow(&mut lent)).await
    }
}

/// Marks work that takes `&X`, which keeps its impl apart from that for `&mut X`.
#[derive(Debug)]
pub struct Shared<X>(PhantomData<X>);

impl<X, R, F> Work<Shared<X>> for F
where
    F: AsyncFnOnce(&X) -> R,
    X: TransactionConnection,
{
    type Ticket = X::Ticket;
    type Output = R;

    async fn run(self, mut lent: <Self::Ticket as Ticket>::Connection) -> R {
        self(X::borrow(&mut lent)).await
    }
}

/// Work for a transaction that has a lifetime, which a type parameter cannot stand for.
macro_rules! work_for_any_lifetime {
    ($($marker:ident: $library:ident $(, $mut:tt)?;)*) => {$(
        #[cfg(feature = "tokio-postgres")]
        #[derive(Debug)]
        pub struct $marker;

        #[cfg(feature = "tokio-postgres")]
        impl<R, F: AsyncFnOnce(&$($mut)? $library::Transaction<'_>) -> R> Work<$marker> for F {
            type Ticket = <crate::store::TokioPostgresTransaction as TransactionConnection>::Ticket;
            type Output = R;

            async fn run(self, mut lent: <Self::Ticket as Ticket>::Connection) -> R {
                let $($mut)? loan = lent.connection().transaction().lend();
                self(&$($mut)? loan).await
            }
        }
    )*};
}

work_for_any_lifetime! {
    TokioPostgres: tokio_postgres, mut;
    SharedTokioPostgres: tokio_postgres;
    Deadpool: deadpool_postgres, mut;
    SharedDeadpool: deadpool_postgres;
}

async fn run<X, T, E, W>(name: String, work: W) -> Result<T, E>
where
    T: Serialize + DeserializeOwned,
    E: StepError,
    W: TransactionWork<X, T, E>,
{
    let mut call = StepCall::new(&name, StepKind::Transactional).map_err(E::from_refusal)?;
    if let Some(replay) = Box::pin(call.start::<E>()).await? {
        return call.replay(replay);
    }
    let begin = W::Ticket::unclaimed(call.attempt.clone(), &call.attempt.engine.defaults);
    let transaction = Box::pin(begin).await.map_err(|error| call.refuse::<E>(error))?;
    // The wait for a connection can be long, and a shutdown may have begun during it.
    let checked = call.attempt.lock_run().check_shutdown(call.attempt.engine.shutdown.initialized());
    if let Err(error) = checked {
        let _ = Box::pin(transaction.settle(WorkResult::Failed)).await;
        return Err(call.refuse(error));
    }
    let lent = transaction.lend_connection().await;
    let ended = match call.effect(|_| work.run(lent)).await {
        Ok(value) => {
            let progress = call.encode(&value);
            match Box::pin(commit(&call, transaction, progress.clone())).await {
                Err(error @ Error::OutcomeUnknown) => error,
                saved => return call.finish(saved, progress, value),
            }
        }
        Err(error) => {
            let Err(ended) = Box::pin(transaction.settle(WorkResult::Failed)).await else {
                Box::pin(call.fail()).await;
                return Err(error);
            };
            ended
        }
    };
    // Some of its writes may have committed, so it must not run again. If this fails, a later write repeats it.
    let _ = Box::pin(call.save(Progress::Begun)).await;
    Err(call.refuse(ended))
}

/// Commits the step's writes together with its journal entry.
async fn commit(call: &StepCall, transaction: impl StepTransaction, progress: Progress) -> Result<(), Error> {
    let attempt = &call.attempt;
    let Some(lease) = attempt.lock_run().claim().map(|claim| claim.lease) else {
        return transaction.settle(WorkResult::Succeeded(Vec::new())).await;
    };
    let entry = attempt.lock_run().entry_to_commit(call.id, progress.clone());
    let append = match entry {
        Ok((number, entry)) => attempt.write_of(attempt.append(number, &entry)),
        Err(lost) => return transaction.settle(WorkResult::Failed).await.and(Err(lost)),
    };
    if !transaction.commit_step(&append, lease).await? {
        attempt.perform(Task::confirm_ownership()).await?;
        attempt.lock_run().check_cancel()?;
        return Err(Error::Commit(StoreError::new("the step's entry was refused, so its writes were undone")));
    }
    attempt.lock_run().note_commit(call.id, progress);
    Ok(())
}
