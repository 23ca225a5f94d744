//! A store behind `Arc`, or inside a wrapper, keeps what it can do.

use std::sync::Arc;

use once::store::{Capabilities, Finding, Listing, MemoryStore, Page, Store, StoreError, Stored, Write, Written};
use once::{Error, Once, RecordId};
use once_tests::{Kind, Opened, Server, Work};

/// Passes its inner store's capabilities on, and goes through a gate before each claim.
struct Gated<S>(S, Work);

impl<S: Store> Store for Gated<S> {
    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>, StoreError> {
        if writes[0].name() == "claim" {
            self.1.run().await;
        }
        self.0.write(writes).await
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.0.read(id).await
    }

    async fn unfinished(&self, listing: &Listing) -> Result<Page, StoreError> {
        self.0.unfinished(listing).await
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        self.0.sweep().await
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        self.0.check().await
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
