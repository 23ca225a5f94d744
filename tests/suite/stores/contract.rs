//! Every store keeps the contract, and the suite catches stores that do not.

use once::RecordId;
use once::store::{
    Capabilities, Change, Condition, Finding, Listing, MemoryStore, Page, Store, StoreError, Stored, Write, Written,
};
use once::testing::check_store;
use once_tests::{Kind, Opened, Server, on_stores, with_store};

on_stores! {
    keeps_the_contract: redis, cluster, postgres, pgbouncer, mysql, sqlite, other_drivers;
}

async fn keeps_the_contract(kind: Kind) {
    let server = Server::start(kind).await;
    with_store!(Opened::new(&server.url(), 8).await, |store| check_store(store).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_store_keeps_the_contract() {
    check_store(MemoryStore::new()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn postgres_keeps_the_contract_when_it_defaults_to_serializable() {
    let server = Server::start(Kind::Postgres).await;
    let url = server.url() + "?options[default_transaction_isolation]=serializable";
    with_store!(Opened::new(&url, 8).await, |store| check_store(store).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a server: run scripts/test-all"]
async fn mysql_keeps_the_contract_when_it_counts_only_changed_rows() {
    let server = Server::start(Kind::MySql).await;
    let options = server
        .url()
        .parse::<sqlx::mysql::MySqlConnectOptions>()
        .unwrap()
        .found_rows(false)
        .timezone(Some("+09:00".into()));
    let store = once::store::MySqlStore::new(sqlx::MySqlPool::connect_with(options).await.unwrap());
    store.migrate().await.unwrap();
    check_store(store).await.unwrap();
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    CheckThenInsert,
    NoOwnerCheck,
    NoDueCheck,
    DeletesJournals,
}

struct Broken {
    flaw: Flaw,
    inner: MemoryStore,
}

impl Store for Broken {
    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>, StoreError> {
        let mut writes = writes.to_vec();
        for write in &mut writes {
            match (self.flaw, self.inner.read(&write.id).await?, &mut write.change) {
                (Flaw::CheckThenInsert, None, Change::Insert { .. }) => {
                    tokio::time::sleep(crate::millis(1)).await;
                    once_tests::lose(&self.inner, write.id).await;
                }
                (Flaw::NoOwnerCheck, Some(stored), Change::Append { owner, .. }) => *owner = stored.found.row.owner,
                (Flaw::NoDueCheck, _, Change::Replace { when: when @ Condition::Due, .. }) => {
                    *when = Condition::Unfinished
                }
                (Flaw::DeletesJournals, Some(stored), Change::Delete { .. }) if !stored.journal.is_empty() => {
                    write.change = Change::Remove;
                }
                _ => {}
            }
        }
        self.inner.write(&writes).await
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.inner.read(id).await
    }

    async fn unfinished(&self, listing: &Listing) -> Result<Page, StoreError> {
        self.inner.unfinished(listing).await
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        self.inner.sweep().await
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        self.inner.check().await
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_suite_fails_stores_that_are_broken_on_purpose() {
    let flaws = [
        (Flaw::CheckThenInsert, "one_of_many_racing_inserts_wins"),
        (Flaw::NoOwnerCheck, "each_write_applies_only_if_its_condition_holds"),
        (Flaw::NoDueCheck, "each_write_applies_only_if_its_condition_holds"),
        (Flaw::DeletesJournals, "each_write_applies_only_if_its_condition_holds"),
    ];
    let check = async |(flaw, case)| {
        let violations = check_store(Broken { flaw, inner: MemoryStore::new() }).await.unwrap_err();
        assert!(violations.cases().any(|failed| failed == case), "{violations}");
    };
    futures_util::future::join_all(flaws.map(check)).await;
}
