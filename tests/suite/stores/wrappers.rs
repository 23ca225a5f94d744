//! A store behind `Arc`, or inside a wrapper, keeps what it can do.

use std::sync::Arc;

use once::store::{Capabilities, Claim, ClaimOutcome, Entry, MemoryStore, Store, StoreError};
use once::{Error, Once, RecordId};
use once_tests::{Kind, Opened, Server, Work};

/// Passes its inner store's capabilities on, and goes through a gate before each claim.
struct Gated<S>(S, Work);

impl<S: Store> Store for Gated<S> {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        self.1.run().await;
        self.0.claim(claim).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.0.renew(claim).await
    }

    async fn complete(&self, claim: &Claim, record: &[u8]) -> Result<bool, StoreError> {
        self.0.complete(claim, record).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.0.release(claim).await
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.0.lookup(id).await
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        self.0.remove(id).await
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }
}

#[tokio::test]
async fn a_wrapped_sql_store_still_lends_transactions() {
    let (server, work) = (Server::start(Kind::Sqlite).await, Work::default());
    let Opened::Sqlite(store, _) = Opened::new(&server.url(), 1).await else { unreachable!() };
    let operation = Once::builder().store(Arc::new(Gated(store, Work::default()))).build().unwrap().operation("op");
    for _ in 0..2 {
        let book = async |_: &mut sqlx::SqliteConnection| Ok::<_, Error>(work.run().await);
        assert_eq!(operation.execute_in_transaction("k", &(), book).await.unwrap(), 1);
    }
}

#[tokio::test]
async fn a_wrapped_memory_store_is_called_inline_and_refuses_if_the_wrapper_waits() {
    let (gate, work) = (Work::default(), Work::default());
    let once = Once::builder().store(Arc::new(Gated(MemoryStore::new(), gate.clone()))).build().unwrap();
    let call = async |key| once.operation("op").execute(key, &(), async || Ok::<_, Error>(work.run().await)).await;
    assert_eq!((call("a").await.unwrap(), call("a").await.unwrap(), gate.runs()), (1, 1, 2));
    gate.hold();
    assert!(matches!(call("b").await, Err(Error::Store(_))) && work.runs() == 1);
}

#[tokio::test]
async fn a_wrapper_that_does_not_pass_batches_on_gets_each_call_alone() {
    let (server, gate) = (Server::start(Kind::Sqlite).await, Work::default());
    let Opened::Sqlite(store, _) = Opened::new(&server.url(), 1).await else { unreachable!() };
    let (operation, work) =
        (Once::builder().store(Gated(store, gate)).build().unwrap().operation("op"), Work::default());
    let fails = async || Err::<(), _>((work.run().await, Error::InvalidScope).1);
    for _ in 0..2 {
        assert!(matches!(operation.execute("k", &(), fails).await, Err(Error::InvalidScope)));
    }
    assert_eq!(work.runs(), 2);
}
