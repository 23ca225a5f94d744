//! Sends writes to a store that can be slow, fail, or apply a write and lose the reply.
//!
//! A write joins a batch if the store takes batches of its kind. Otherwise, or if the batch leaves it
//! busy, it goes alone. Each kind has its own limit on single writes.
//!
//! A batch has no timer, so a lone caller waits for nothing. It runs on the background runtime, so a caller that gives
//! up cannot cancel it, which would close a connection.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::answer::Answer;
use super::batch_queue::{AnswerSender, BatchQueue, Unsent};
use super::renewals::Renewals;
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;
use crate::store::{Capabilities, ErasedStore, Stored, Write, WriteKind, within};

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
/// A batch's reply is awaited long after its callers have left, so that no release overtakes its claim.
const LATE_REPLY_WAIT: Duration = Duration::from_secs(30);

pub(super) struct Dispatcher {
    store: Arc<dyn ErasedStore>,
    store_timeout: Duration,
    pub(super) runtime: Handle,
    tasks: TaskTracker,
    renewals: Arc<Renewals>,
    open_claims: Arc<Semaphore>,
    /// One batch at a time is in flight, apart from renewals. Batches are then larger, which costs the store less for each write.
    batch_turn: tokio::sync::Mutex<()>,
    lanes: [Lane; WriteKind::COUNT],
    reads: Semaphore,
}

/// The limits of one kind of write.
struct Lane {
    queue: BatchQueue,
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
        renewals: Arc<Renewals>,
    ) -> Self {
        let limit = || Semaphore::new(capabilities.concurrency.unwrap_or(DEFAULT_CONCURRENCY));
        let lanes = std::array::from_fn(|lane| Lane {
            queue: BatchQueue::default(),
            takes_batches: capabilities.batched.iter().any(|kind| *kind as usize == lane),
            singles: limit(),
            retries: Semaphore::new(MAX_RETRYING),
        });
        Self {
            store,
            store_timeout,
            runtime,
            tasks,
            renewals,
            open_claims: Arc::new(Semaphore::new(MAX_OPEN_CLAIMS)),
            batch_turn: Default::default(),
            lanes,
            reads: limit(),
        }
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_on(task, &self.runtime);
    }

    fn lane(&self, kind: WriteKind) -> &Lane {
        &self.lanes[kind as usize]
    }

    /// A permit to hold until the claim is answered or undone. It bounds the undos that an outage can pile up.
    pub(super) fn open_claim(&self) -> StoreResult<OwnedSemaphorePermit> {
        let too_many = |_| StoreError::not_applied("too many claims are waiting for the store");
        self.open_claims.clone().try_acquire_owned().map_err(too_many)
    }

    pub(super) fn retry_limit(&self, kind: WriteKind) -> &Semaphore {
        &self.lane(kind).retries
    }

    /// If the instance has only one attempt, there is nothing to share a batch with. The caller's task then makes the write,
    /// which spares two changes of thread. Renewals and releases always join one, so that they do not depend on the caller's runtime.
    fn joins_a_batch(&self, write: &Write) -> bool {
        let is_alone = || MAX_OPEN_CLAIMS - self.open_claims.available_permits() + self.renewals.count() <= 1;
        self.lane(write.kind()).takes_batches
            && write.payload().len() <= MAX_BATCHED_PAYLOAD
            && (matches!(write.kind(), WriteKind::Renew | WriteKind::Release) || !is_alone())
    }

    /// Sends a write, unless `unsent` is taken first. Returns `None` if the store was busy.
    async fn send_once(self: &Arc<Self>, write: &Write, unsent: Option<Unsent>) -> StoreResult<Option<Answer>> {
        if self.joins_a_batch(write) {
            let answer = self.enqueue(write.clone(), unsent.clone()).await.map_err(StoreError::new)??;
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
        let mut pause = FIRST_BUSY_PAUSE;
        let mut busy_since = None;
        loop {
            match self.send_once(write, unsent.take()).await? {
                None if busy_since.get_or_insert_with(Instant::now).elapsed() < patience => {}
                answer => return Ok(answer),
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_BUSY_PAUSE.min(pause * 2);
        }
    }

    pub(super) async fn read(&self, id: &RecordId) -> StoreResult<Option<Stored>> {
        let _turn = self.reads.acquire().await.map_err(StoreError::new)?;
        self.store.read(id).await
    }

    fn enqueue(
        self: &Arc<Self>,
        write: Write,
        unsent: Option<Unsent>,
    ) -> oneshot::Receiver<StoreResult<Option<Answer>>> {
        let kind = write.kind();
        let (reply, replied) = oneshot::channel();
        if self.lane(kind).queue.push(write, reply, unsent) {
            self.spawn(self.clone().work_through(kind));
        }
        replied
    }

    async fn work_through(self: Arc<Self>, kind: WriteKind) {
        loop {
            for more_urgent in &self.lanes[..kind as usize] {
                more_urgent.queue.has_no_backlog().await;
            }
            let _turn = if kind == WriteKind::Renew { None } else { Some(self.batch_turn.lock().await) };
            let (writes, replies) = self.lane(kind).queue.take();
            if writes.is_empty() {
                return;
            }
            // An overdue batch goes on, but no longer holds up the next: its connection may be dead.
            let batch = self.tasks.spawn(self.clone().send_batch(writes, replies));
            let _ = tokio::time::timeout(self.store_timeout, batch).await;
        }
    }

    async fn send_batch(self: Arc<Self>, writes: Vec<Write>, replies: Vec<AnswerSender>) {
        let written = within(LATE_REPLY_WAIT.max(self.store_timeout), self.store.write(&writes)).await;
        let mut written = written.map(Vec::into_iter).map_err(Arc::new);
        for reply in replies {
            let _ = reply.send(match &mut written {
                Ok(written) => Answer::of(written.next()),
                Err(error) => Err(StoreError::shared(error.clone())),
            });
        }
    }
}
