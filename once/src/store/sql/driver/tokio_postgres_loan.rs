//! Keeps a tokio-postgres `Transaction` together with the client that it borrows, and lends it to the work.
//!
//! The work needs a real `Transaction`, on which `transaction()` makes a savepoint. On a bare `Client` that method
//! would send `BEGIN`, and its commit would commit the store's transaction too.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use deadpool_postgres::{ClientWrapper, StatementCache, Transaction};
use futures_util::future::BoxFuture;
use self_cell::{MutBorrow, self_cell};
use tokio_postgres::Error;

use super::clients::Pooled;

const LENT_ONCE: &str = "a transaction is lent once";

/// A newtype, because with a bare `dyn` the compiler cannot prove that the future of `begin` is `Send`.
struct PooledClient(Box<dyn Pooled<ClientWrapper>>);

type UnlentTransaction<'a> = Option<Transaction<'a>>;

self_cell! {
    struct Cell {
        owner: MutBorrow<PooledClient>,
        #[covariant, async_builder]
        dependent: UnlentTransaction,
    }
}

pub(super) struct OwnedTransaction(Cell);

impl OwnedTransaction {
    /// If this fails or is cancelled, tokio-postgres queues a rollback before the client returns to its pool.
    pub(super) async fn begin(client: Box<dyn Pooled<ClientWrapper>>) -> Result<Self, Error> {
        Cell::try_new(MutBorrow::new(PooledClient(client)), async |client| {
            client.borrow_mut().0.transaction().await.map(Some)
        })
        .await
        .map(Self)
    }

    /// `None` once it has been lent.
    pub(super) fn get(&self) -> Option<&Transaction<'_>> {
        self.0.borrow_dependent().as_ref()
    }

    pub(super) fn savepoint(&mut self) -> BoxFuture<'_, Result<Transaction<'_>, Error>> {
        self.0.with_dependent_mut(|_, slot| -> BoxFuture<'_, _> {
            Box::pin(slot.as_mut().expect(LENT_ONCE).transaction())
        })
    }

    /// Moves the transaction out of the cell. A `&mut` to it would need the cell's inner lifetime, which cannot be
    /// named.
    pub(super) fn lend(&mut self) -> Loan<'_> {
        self.0.with_dependent_mut(|_, slot| Loan(slot.take()))
    }

    /// Gives the client back without a rollback, so the transaction stays open on the server.
    pub(super) fn into_client(mut self) -> Box<dyn Pooled<ClientWrapper>> {
        drop(self.lend());
        self.0.into_owner().into_inner().0
    }
}

/// A transaction that does not roll back when it is dropped. The store ends it.
#[derive(Debug)]
pub struct Loan<'a>(UnlentTransaction<'a>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // `mem::forget` prevents the rollback, and leaks the transaction's `Arc` of its connection's statement cache.
        // That `Arc` is first swapped for a shared one, so that the process leaks one cache in all.
        static LEAKED: OnceLock<Arc<StatementCache>> = OnceLock::new();
        if let Some(mut transaction) = self.0.take() {
            transaction.statement_cache = LEAKED.get_or_init(|| transaction.statement_cache.clone()).clone();
            mem::forget(transaction);
        }
    }
}

impl<'a> Deref for Loan<'a> {
    type Target = Transaction<'a>;

    fn deref(&self) -> &Transaction<'a> {
        self.0.as_ref().expect(LENT_ONCE)
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.0.as_mut().expect(LENT_ONCE)
    }
}
