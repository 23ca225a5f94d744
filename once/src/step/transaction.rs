//! The step whose writes commit together with its result.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::run::{Guarantee, StepCall};
use crate::engine::{StepMode, StepTransaction, Ticket, WorkResult};
use crate::format::journal::Progress;
use crate::{Error, TransactionConnection};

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
    work: impl TransactionWork<X, Output = Result<T, E>>,
) -> impl Future<Output = Result<T, E>>
where
    T: Serialize + DeserializeOwned,
    E: From<Error>,
{
    run(name.to_string(), work)
}

/// An async closure or function that takes a transaction's connection, such as
/// `async |tx: &mut PgConnection| { .. }`. It is not for implementing elsewhere.
#[diagnostic::on_unimplemented(
    message = "this is not work for a transaction",
    label = "expected an async closure that names its connection's type and returns a `Result`",
    note = "for example `async |tx: &mut PgConnection| insert_order(tx).await`"
)]
pub trait TransactionWork<X> {
    /// What it returns.
    // As a parameter, a type with a lifetime, such as `BoxError`, would keep the compiler from seeing that a step is `Send`.
    type Output;

    #[doc(hidden)]
    type Ticket: StepTransaction;

    #[doc(hidden)]
    fn run(self, lent: <Self::Ticket as Ticket>::Connection) -> impl Future<Output = Self::Output>;
}

impl<X: TransactionConnection, R, F: AsyncFnOnce(&mut X) -> R> TransactionWork<X> for F {
    type Output = R;
    type Ticket = X::Ticket;

    async fn run(self, mut lent: <Self::Ticket as Ticket>::Connection) -> R {
        self(X::borrow(&mut lent)).await
    }
}

async fn run<X, T, E, W>(name: String, work: W) -> Result<T, E>
where
    T: Serialize + DeserializeOwned,
    E: From<Error>,
    W: TransactionWork<X, Output = Result<T, E>>,
{
    let mut call = StepCall::new(&name)?;
    if let Some(progress) = Box::pin(call.start(Guarantee::AtLeastOnce)).await? {
        return Ok(call.replay(progress)?);
    }
    let engine = match &call.context.mode {
        StepMode::Journaled(attempt) => &attempt.engine,
        _ => call.context.once.engine(),
    };
    let transaction =
        Box::pin(W::Ticket::keyless(engine, &engine.defaults)).await.map_err(|error| call.refuse(error))?;
    let lent = transaction.lend_connection().await;
    match call.effect(|| work.run(lent)).await {
        Ok(value) => {
            let progress = call.encode(&value);
            let saved = Box::pin(commit(&mut call, transaction, progress.clone())).await;
            Ok(call.finish(saved, &progress).map(|()| value)?)
        }
        Err(error) => {
            let _ = Box::pin(transaction.settle(WorkResult::Failed)).await;
            call.note_failure().await;
            Err(error)
        }
    }
}

async fn commit(call: &mut StepCall, transaction: impl StepTransaction, progress: Progress) -> Result<(), Error> {
    let StepMode::Journaled(attempt) = &call.context.mode else {
        return transaction.settle(WorkResult::Succeeded(Vec::new())).await;
    };
    let journal = attempt.journal().await?;
    let number = *call.name.commit_number.get_or_insert_with(|| journal.take_number());
    journal.save_in(transaction, number, (&call.name.name, progress)).await
}
