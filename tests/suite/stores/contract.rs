//! Every store keeps the contract, and the suite catches stores that do not.

use once::RecordId;
use once::store::{Claim, ClaimOutcome, Entry, MemoryStore, State, Store, StoreError};
use once::testing::check_store;
use once_tests::{Kind, Opened, Server, on_stores, with_store};

on_stores! {
    keeps_the_contract: redis, cluster, postgres, pgbouncer, mysql, sqlite;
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
    LosesFingerprint,
}

struct Broken {
    flaw: Flaw,
    inner: MemoryStore,
}

impl Broken {
    async fn acting_as(&self, claim: &Claim) -> Result<Claim, StoreError> {
        let mut claim = *claim;
        if let Some(State::Running(owner) | State::Interrupted(owner)) =
            self.inner.lookup(&claim.id).await?.map(|entry| entry.state)
            && self.flaw == Flaw::NoOwnerCheck
        {
            claim.owner = owner;
        }
        Ok(claim)
    }
}

impl Store for Broken {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        match (self.flaw, self.inner.lookup(&claim.id).await?) {
            (Flaw::CheckThenInsert, None) => {
                tokio::time::sleep(crate::millis(1)).await;
                self.inner.remove(&claim.id).await?;
            }
            (Flaw::LosesFingerprint, Some(Entry { state: State::Completed(record), .. })) => {
                return Ok(ClaimOutcome::Completed(record));
            }
            _ => {}
        }
        self.inner.claim(claim).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.inner.renew(&self.acting_as(claim).await?).await
    }

    async fn complete(&self, claim: &Claim, record: &[u8]) -> Result<bool, StoreError> {
        self.inner.complete(&self.acting_as(claim).await?, record).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.inner.release(&self.acting_as(claim).await?).await
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.inner.lookup(id).await
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        self.inner.remove(id).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_suite_fails_stores_that_are_broken_on_purpose() {
    let flaws = [
        (Flaw::CheckThenInsert, "one_of_many_racing_claims_wins"),
        (Flaw::NoOwnerCheck, "only_the_owner_can_renew_complete_or_release"),
        (Flaw::LosesFingerprint, "the_fingerprint_survives_completion"),
    ];
    let check = async |(flaw, case)| {
        let violations = check_store(Broken { flaw, inner: MemoryStore::new() }).await.unwrap_err();
        assert!(violations.cases().any(|failed| failed == case), "{violations}");
    };
    futures_util::future::join_all(flaws.map(check)).await;
}
