//! Sends writes to a store that can be slow, fail, or apply a write and lose the reply.
//!
//! A write joins a batch if the store takes batches of its kind. Otherwise, or if the batch leaves it
//! busy, it goes alone. Each kind has its own limit on single writes.

mod queue;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use self::queue::Queue;
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;
use crate::store::{Capabilities, ErasedStore, Found, Stored, Write, WriteKind, Written};

/// Single calls of one kind at a time, for a store that names no limit.
const DEFAULT_CONCURRENCY: usize = 256;
/// Claims that are queued, in flight, or yet to be released after a timeout. More are refused at once.
const MAX_OPEN_CLAIMS: usize = 1 << 16;
/// Writes of one kind that are retried at a time, so that an outage is not met with a flood.
const MAX_RETRYING: usize = 128;
/// A larger payload is written alone, so that it neither slows a batch nor fails it.
const MAX_BATCHED_PAYLOAD: usize = 64 << 10;
const FIRST_BUSY_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_BUSY_PAUSE: Duration = Duration::from_millis(250);

/// A store's verdict on a write's condition.
#[derive(Debug)]
pub(super) enum Answer {
    Applied,
    Refused(Option<Found>),
}

impl Answer {
    /// `None` if the store was busy.
    pub(super) fn of(written: Option<Written>) -> StoreResult<Option<Self>> {
        match written.ok_or_else(|| StoreError::new("the store gave fewer answers than it was sent writes"))? {
            Written::Applied => Ok(Some(Self::Applied)),
            Written::Refused(found) => Ok(Some(Self::Refused(found))),
            Written::Busy => Ok(None),
            Written::Failed(error) => Err(error),
        }
    }

    pub(super) fn is_applied(&self) -> bool {
        matches!(self, Self::Applied)
    }
}

/// Decides whether a write is sent or withdrawn: whichever side takes it first.
#[derive(Clone, Default)]
pub(super) struct Unsent(Arc<AtomicBool>);

impl Unsent {
    pub(super) fn take(&self) -> bool {
        !self.0.swap(true, SeqCst)
    }
}

pub(super) struct Dispatcher {
    store: Arc<dyn ErasedStore>,
    store_timeout: Duration,
    pub(super) runtime: Handle,
    tasks: TaskTracker,
    /// How many attempts hold a lease.
    pub(super) running: AtomicUsize,
    open_claims: Arc<Semaphore>,
    /// Batches other than renewals take turns. Each is then larger, and a statement costs little more for it.
    batch_turn: tokio::sync::Mutex<()>,
    lanes: [Lane; WriteKind::COUNT],
    reads: Semaphore,
}

/// The limits of one kind of write.
struct Lane {
    queue: Queue,
    takes_batches: bool,
    singles: Semaphore,
    retries: Semaphore,
}

impl Dispatcher {
    pub(super) fn new(
        store: Arc<dyn ErasedStore>,
        capabilities: &Capabilities,
        store_timeout: Duration,
        runtime: Handle,
        tasks: TaskTracker,
    ) -> Self {
        let limit = || Semaphore::new(capabilities.concurrency.unwrap_or(DEFAULT_CONCURRENCY));
        let lanes = std::array::from_fn(|lane| Lane {
            queue: Queue::default(),
            takes_batches: capabilities.batched.iter().any(|kind| *kind as usize == lane),
            singles: limit(),
            retries: Semaphore::new(MAX_RETRYING),
        });
        let (open_claims, running) = (Arc::new(Semaphore::new(MAX_OPEN_CLAIMS)), AtomicUsize::new(0));
        Self {
            store,
            store_timeout,
            runtime,
            tasks,
            running,
            open_claims,
            batch_turn: Default::default(),
            lanes,
            reads: limit(),
        }
    }

    fn lane(&self, kind: WriteKind) -> &Lane {
        &self.lanes[kind as usize]
    }

    /// Kept until a claim is answered or undone. Clean-up is bounded by refusing claims, never by forgetting one.
    pub(super) fn open_claim(&self) -> StoreResult<OwnedSemaphorePermit> {
        let too_many = |_| StoreError::not_applied("too many claims are waiting for the store");
        self.open_claims.clone().try_acquire_owned().map_err(too_many)
    }

    pub(super) fn retries(&self, kind: WriteKind) -> &Semaphore {
        &self.lane(kind).retries
    }

    /// The instance's only claim has nothing to share a batch with, so its caller's task makes its writes,
    /// which spares two changes of thread. A renewal must not depend on that task's runtime.
    fn joins_a_batch(&self, write: &Write) -> bool {
        let is_alone = || MAX_OPEN_CLAIMS - self.open_claims.available_permits() + self.running.load(Relaxed) <= 1;
        self.lane(write.kind()).takes_batches
            && write.payload().len() <= MAX_BATCHED_PAYLOAD
            && (matches!(write.kind(), WriteKind::Renew | WriteKind::Release) || !is_alone())
    }

    /// Sends a write, unless `unsent` is taken first. Returns `None` if the store was busy.
    async fn send_once(self: &Arc<Self>, write: &Write, unsent: Option<Unsent>) -> StoreResult<Option<Answer>> {
        if self.joins_a_batch(write) {
            let answer = self.enqueue(write.clone(), unsent.clone()).await?;
            if answer.is_some() || write.kind() == WriteKind::Renew {
                return Ok(answer);
            }
        }
        let _turn = self.lane(write.kind()).singles.acquire().await.map_err(StoreError::new)?;
        unsent.inspect(|unsent| _ = unsent.take());
        Answer::of(self.store.write(std::slice::from_ref(write)).await?.pop())
    }

    /// Sends a write again while the store is busy. It holds nothing in between, so only its own key waits.
    ///
    /// Returns `None` if the store is still busy after `patience`.
    pub(super) async fn send(
        self: &Arc<Self>,
        write: &Write,
        mut unsent: Option<Unsent>,
        patience: Duration,
    ) -> StoreResult<Option<Answer>> {
        let (mut pause, mut busy_since) = (FIRST_BUSY_PAUSE, None);
        loop {
            let answer = self.send_once(write, unsent.take()).await?;
            if answer.is_some() || busy_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                return Ok(answer);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_BUSY_PAUSE.min(pause * 2);
        }
    }

    pub(super) async fn read(&self, id: &RecordId) -> StoreResult<Option<Stored>> {
        let _turn = self.reads.acquire().await.map_err(StoreError::new)?;
        self.store.read(id).await
    }
}
