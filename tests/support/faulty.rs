//! A store that the engine takes for a remote one, and that fails on request.

use std::sync::{Arc, Mutex};

use once::RecordId;
use once::store::{Bytes, Claim, ClaimOutcome, Entry, MemoryStore, Store, StoreError};
use tokio::sync::Notify;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The call fails, and is not applied.
    Refuse,
    /// The call is applied, and fails.
    LoseReply,
    /// The call is applied twice, as after a resend.
    Repeat,
    /// The call waits until the plan changes.
    Stall,
    /// The call is applied, and its reply waits until the plan changes.
    StallReply,
}

type Plan = Box<dyn FnMut(&str) -> Option<Fault> + Send>;

#[derive(Clone, Default)]
pub struct Faulty {
    pub inner: MemoryStore,
    plan: Arc<Mutex<Option<Plan>>>,
    changed: Arc<Notify>,
}

impl Faulty {
    pub fn over(inner: MemoryStore) -> Self {
        Self { inner, ..Self::default() }
    }

    /// Decides each call's fault from its operation's name.
    pub fn plan(&self, plan: impl FnMut(&str) -> Option<Fault> + Send + 'static) {
        *self.plan.lock().unwrap() = Some(Box::new(plan));
        self.changed.notify_waiters();
    }

    pub fn fail(&self, operation: &'static str, fault: Fault) {
        self.plan(move |called| (called == operation).then_some(fault));
    }

    pub fn heal(&self) {
        self.plan(|_| None);
    }

    async fn call<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        operation: &str,
        call: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        loop {
            let changed = self.changed.notified();
            let fault = self.plan.lock().unwrap().as_mut().and_then(|plan| plan(operation));
            if matches!(fault, Some(Fault::LoseReply | Fault::Repeat)) {
                call().await?;
            }
            match fault {
                None | Some(Fault::Repeat) => return call().await,
                Some(Fault::Refuse | Fault::LoseReply) => return Err(StoreError::new("secret-host:6379 is down")),
                Some(Fault::Stall) => changed.await,
                Some(Fault::StallReply) => return (call().await, changed.await).0,
            }
        }
    }
}

impl Store for Faulty {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        self.call("claim", || self.inner.claim(claim)).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.call("renew", || self.inner.renew(claim)).await
    }

    async fn complete(&self, claim: &Claim, record: &[u8]) -> Result<bool, StoreError> {
        self.call("complete", || self.inner.complete(claim, record)).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.call("release", || self.inner.release(claim)).await
    }

    async fn lookup(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.call("lookup", || self.inner.lookup(id)).await
    }

    async fn remove(&self, id: &RecordId) -> Result<bool, StoreError> {
        self.call("remove", || self.inner.remove(id)).await
    }

    async fn append(&self, claim: &Claim, number: u32, entry: &[u8]) -> Result<bool, StoreError> {
        self.call("append", || self.inner.append(claim, number, entry)).await
    }

    async fn journal(&self, id: &RecordId) -> Result<Vec<(u32, Bytes)>, StoreError> {
        self.call("journal", || self.inner.journal(id)).await
    }

    async fn suspend(&self, claim: &Claim) -> Result<(), StoreError> {
        self.call("suspend", || self.inner.suspend(claim)).await
    }
}
