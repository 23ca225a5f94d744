//! A store that the engine takes for a remote one, and that fails on request.

use std::sync::{Arc, Mutex};

use once::RecordId;
use once::store::{Capabilities, Finding, Listing, MemoryStore, Page, Store, StoreError, Stored, Write, Written};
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
    /// A write is applied, and answered as its resend is while the first copy still has the row locked.
    Busy,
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
        busy: T,
        call: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        loop {
            let changed = self.changed.notified();
            let fault = self.plan.lock().unwrap().as_mut().and_then(|plan| plan(operation));
            if matches!(fault, Some(Fault::LoseReply | Fault::Repeat | Fault::Busy)) {
                call().await?;
            }
            match fault {
                None | Some(Fault::Repeat) => return call().await,
                Some(Fault::Refuse | Fault::LoseReply) => return Err(StoreError::new("secret-host:6379 is down")),
                Some(Fault::Busy) => return Ok(busy),
                Some(Fault::Stall) => changed.await,
                Some(Fault::StallReply) => return (call().await, changed.await).0,
            }
        }
    }
}

impl Store for Faulty {
    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>, StoreError> {
        self.call(writes[0].name(), vec![Written::Busy], || self.inner.write(writes)).await
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.call("read", None, || self.inner.read(id)).await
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
