//! Calls to a store that can be slow, fail, or apply a call and lose the reply.
//!
//! A call goes into a batch if the store takes batches of its kind (`queue`). Otherwise, or if the
//! batch leaves it unanswered, it is made alone. Each kind has its own limit on single calls.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::ErasedStore;
use super::queue::Queue;
use super::renewals::Renewals;
use crate::engine::Monitor;
use crate::store::batch::{Call, CallKind};
use crate::store::{Bytes, Capabilities, Claim, StoreError, StoreResult};
use crate::{ConfigError, RecordId, background};

/// Single calls of one kind at a time, for a store that names no limit.
const DEFAULT_CONCURRENCY: usize = 256;
/// Claims that are queued, in flight, or yet to be released after a timeout. More are refused at once.
const MAX_OPEN_CLAIMS: usize = 1 << 16;
/// Writes of one kind that are retried at a time, so that an outage is not met with a flood.
const MAX_RETRYING: usize = 128;
/// A larger record is written alone, so that it neither slows a batch nor fails it.
const MAX_BATCHED_RECORD: usize = 64 << 10;

pub(crate) struct Remote {
    pub(super) store: Arc<dyn ErasedStore>,
    pub(super) monitor: Monitor,
    pub(super) runtime: Handle,
    pub(super) tasks: TaskTracker,
    pub(crate) renewals: Renewals,
    pub(super) open_claims: Arc<Semaphore>,
    /// Batches other than renewals take turns. Each is then larger, and a statement costs little more for it.
    pub(super) batch_turn: tokio::sync::Mutex<()>,
    pub(super) lanes: [Lane; CallKind::ALL.len()],
}

/// The limits of one kind of call.
pub(super) struct Lane {
    /// `None` if the store takes no batches of this kind.
    pub(super) queue: Option<Queue>,
    pub(super) singles: Arc<Semaphore>,
    pub(super) retries: Semaphore,
}

impl Remote {
    pub(crate) fn new(
        store: Arc<dyn ErasedStore>,
        capabilities: &Capabilities,
        monitor: Monitor,
        tasks: TaskTracker,
    ) -> Result<Self, ConfigError> {
        let lanes = CallKind::ALL.map(|kind| Lane {
            queue: capabilities.batched.contains(&kind).then(Queue::default),
            singles: Arc::new(Semaphore::new(capabilities.concurrency.unwrap_or(DEFAULT_CONCURRENCY))),
            retries: Semaphore::new(MAX_RETRYING),
        });
        let (runtime, open_claims) = (background::runtime()?, Arc::new(Semaphore::new(MAX_OPEN_CLAIMS)));
        Ok(Self {
            store,
            monitor,
            runtime,
            tasks,
            renewals: Renewals::default(),
            open_claims,
            batch_turn: Default::default(),
            lanes,
        })
    }

    pub(super) fn lane(&self, kind: CallKind) -> &Lane {
        &self.lanes[kind as usize]
    }

    /// The queue that a call should join. The instance's only claim has nothing to share a batch with,
    /// so its caller's task makes its calls, which spares two changes of thread.
    pub(super) fn queue_for(&self, kind: CallKind) -> Option<&Queue> {
        let is_alone = || MAX_OPEN_CLAIMS - self.open_claims.available_permits() + self.renewals.len() <= 1;
        self.lane(kind).queue.as_ref().filter(|_| matches!(kind, CallKind::Renew | CallKind::Release) || !is_alone())
    }

    /// Sends any call but a claim. Returns whether the entry was this claim's.
    pub(super) async fn write(
        self: &Arc<Self>,
        kind: CallKind,
        claim: &Claim,
        (number, bytes): (u32, &[u8]),
    ) -> StoreResult<bool> {
        let fits_a_batch = bytes.len() <= MAX_BATCHED_RECORD && !(kind == CallKind::Release && claim.has_journal);
        if let Some(queue) = self.queue_for(kind).filter(|_| fits_a_batch)
            && Box::pin(self.enqueue(kind, queue, Call { number, ..Call::new(*claim, bytes) }, None)).await.0?.is_some()
        {
            return Ok(true);
        }
        self.alone(kind, || match kind {
            CallKind::Renew => self.store.renew(claim),
            CallKind::Complete => self.store.complete(claim, bytes),
            CallKind::Append => self.store.append(claim, number, bytes),
            CallKind::Release | CallKind::Claim => self.store.release(claim).map_ok(|()| true).boxed(),
        })
        .await
    }

    /// Makes a single call, within the limit of `kind`.
    pub(super) async fn alone<'a, T>(
        &self,
        kind: CallKind,
        call: impl FnOnce() -> BoxFuture<'a, StoreResult<T>>,
    ) -> StoreResult<T> {
        let _turn = self.lane(kind).singles.acquire().await.map_err(StoreError::new)?;
        call().await
    }

    pub(crate) async fn renew(self: &Arc<Self>, claim: &Claim) -> StoreResult<bool> {
        self.monitor.call("renew", self.write(CallKind::Renew, claim, (0, &[]))).await
    }

    pub(super) async fn release(self: &Arc<Self>, claim: &Claim) -> StoreResult<()> {
        self.monitor.call("release", self.write(CallKind::Release, claim, (0, &[]))).await.map(drop)
    }

    pub(crate) async fn append(self: &Arc<Self>, claim: &Claim, number: u32, entry: &[u8]) -> StoreResult<bool> {
        self.monitor.call("append", self.write(CallKind::Append, claim, (number, entry))).await
    }

    pub(crate) async fn journal(&self, id: &RecordId) -> StoreResult<Vec<(u32, Bytes)>> {
        self.monitor.call("journal", self.alone(CallKind::Append, || self.store.journal(id))).await
    }
}
