//! How calls reach the store. Only this type knows whether the store is inline.
//!
//! An inline store is in this process and never waits, as the memory store. Its calls have no deadline and are ready at
//! their first poll. Its keys end with their owners' process, so a lease need not lapse, and is never renewed.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, Ready, ready};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::answer::Answer;
use super::auto_sweep::AutoSweep;
use super::batch_queue::Unsent;
use super::dispatcher::Dispatcher;
use super::monitor::Monitor;
use super::renewals::Renewals;
use super::retries::RetryPacer;
use crate::background;
use crate::error::{ConfigError, Error, StoreError, StoreResult};
use crate::format::{Fingerprint, RecordId};
use crate::store::{Capabilities, ErasedStore, Owner, Stored, Write, WriteKind, Written, within};

/// See [`Transport::run_between_suspensions`]. It is for the process, since instances can share an inline store.
static INLINE_SUSPENSIONS: Mutex<()> = Mutex::new(());

pub(crate) struct Transport {
    store: Arc<dyn ErasedStore>,
    monitor: Monitor,
    /// `None` for an inline store.
    remote: Option<Remote>,
}

/// What a store needs that can be slow, fail, or outlive this process.
struct Remote {
    dispatcher: Arc<Dispatcher>,
    renewals: Arc<Renewals>,
    auto_sweep: Arc<AutoSweep>,
    shortest_lease: Duration,
}

impl Transport {
    pub(crate) fn new(
        store: Arc<dyn ErasedStore>,
        capabilities: &Capabilities,
        monitor: Monitor,
        tasks: &TaskTracker,
        runtime: Option<Handle>,
        sweep_delay: Duration,
    ) -> Result<Self, ConfigError> {
        if capabilities.is_inline {
            return Ok(Self { store, monitor, remote: None });
        }
        let runtime = runtime.map_or_else(background::runtime, Ok)?;
        let renewals = Arc::new(Renewals::new(runtime.clone()));
        let timeout = monitor.store_timeout;
        let dispatcher =
            Dispatcher::new(store.clone(), capabilities, timeout, runtime, tasks.clone(), renewals.clone());
        let remote = Remote {
            dispatcher: Arc::new(dispatcher),
            renewals,
            auto_sweep: Arc::new(AutoSweep::new(store.clone(), monitor.clone(), sweep_delay)),
            shortest_lease: capabilities.shortest_lease,
        };
        Ok(Self { store, monitor, remote: Some(remote) })
    }

    /// The runtime of renewals, timers and writes that no caller waits for.
    pub(crate) fn runtime(&self) -> Result<Handle, ConfigError> {
        self.remote.as_ref().map_or_else(background::runtime, |remote| Ok(remote.dispatcher.runtime.clone()))
    }

    /// Runs a future that waits for nothing but this store. Such futures are large, so it is run at once or boxed.
    /// Either way it takes no room in its caller's future, whose size decides the speed of the memory store.
    #[inline]
    pub(crate) fn run<T, F: Future<Output = Result<T, Error>>>(
        &self,
        calls: impl FnOnce() -> F,
    ) -> Either<Ready<F::Output>, Pin<Box<F>>> {
        match self.remote {
            Some(_) => Either::Right(Box::pin(calls())),
            None => Either::Left(ready(pin!(calls()).now_or_never().unwrap_or_else(|| Err(waited().into())))),
        }
    }

    /// Like [`run`](Self::run), for calls that read a running key and write it as running again. If its owner left the
    /// key in between, it would stay running until its lease lapses, which on an inline store is never.
    pub(crate) fn run_between_suspensions<T, F: Future<Output = Result<T, Error>>>(
        &self,
        calls: impl FnOnce() -> F,
    ) -> impl Future<Output = F::Output> {
        let _turn = self.remote.is_none().then(|| INLINE_SUSPENSIONS.lock());
        self.run(calls)
    }

    /// Runs store calls that no caller waits for, and that `drain` does.
    pub(crate) fn run_in_background(&self, calls: impl Future<Output = ()> + Send + 'static) {
        match &self.remote {
            Some(remote) => remote.dispatcher.spawn(calls),
            None => _ = calls.now_or_never(),
        }
    }

    pub(crate) async fn write(&self, write: &Write) -> StoreResult<Answer> {
        self.write_within(self.monitor.store_timeout, write).await
    }

    pub(crate) async fn write_within(&self, deadline: Duration, write: &Write) -> StoreResult<Answer> {
        let Some(remote) = &self.remote else { return self.write_inline(write) };
        let call = async { remote.dispatcher.send(write, None, deadline).await?.ok_or_else(stayed_busy) };
        Box::pin(self.monitor.timed(write.name(), within(deadline, call))).await
    }

    /// Makes one try at a write. `None` if its row is locked.
    #[cfg(feature = "recovery")]
    pub(crate) async fn write_unless_busy(&self, write: &Write) -> StoreResult<Option<Answer>> {
        let Some(remote) = &self.remote else { return self.write_inline(write).map(Some) };
        self.monitor.call(write.name(), remote.dispatcher.send(write, None, Duration::ZERO)).await
    }

    #[inline]
    fn write_inline(&self, write: &Write) -> StoreResult<Answer> {
        let started = self.monitor.start();
        let written = {
            let _turn = (write.kind() == WriteKind::Suspend).then(|| INLINE_SUSPENSIONS.lock());
            self.store.write_now(write)
        };
        self.monitor.stop(
            write.name(),
            started,
            if let Written::Failed(error) = &written { Some(error) } else { None },
        );
        match written {
            Written::Applied => Ok(Answer::Applied),
            Written::Refused(found) => Ok(Answer::Refused(found)),
            Written::Busy => Err(waited()),
            Written::Failed(error) => Err(error),
        }
    }

    /// Looks for a record without a claim, where that costs no round trip. A hit is reported as the claim that it replaces.
    #[inline]
    pub(crate) fn finished(&self, id: &RecordId) -> Option<(Fingerprint, Bytes)> {
        let started = self.monitor.start();
        self.store.finished_now(id).inspect(|_| self.monitor.stop("claim", started, None))
    }

    /// Sends a claim. `None` if its row stayed locked.
    ///
    /// If the claim was sent and its answer is not known, the store may still apply it. The task that `undo` makes then
    /// runs in the background, once the reply has come or `lease` has passed.
    pub(crate) async fn write_claim(
        &self,
        write: Write,
        lease: Duration,
        undo: impl FnOnce() -> BoxFuture<'static, ()>,
    ) -> StoreResult<Option<Answer>> {
        match &self.remote {
            Some(remote) => Box::pin(self.send_claim(remote, write, lease, undo)).await,
            None => self.write_inline(&write).map(Some),
        }
    }

    /// If this is cancelled while the write waits for its turn, the write is never sent.
    async fn send_claim(
        &self,
        remote: &Remote,
        write: Write,
        lease: Duration,
        undo: impl FnOnce() -> BoxFuture<'static, ()>,
    ) -> StoreResult<Option<Answer>> {
        let name = write.name();
        let unsent = Unsent::default();
        let dispatcher = remote.dispatcher.clone();
        // A resend can find the row locked by its own first copy. Giving up at once would leave the key with no live owner.
        let patience = self.monitor.store_timeout / 8;
        let undo = Some((undo, dispatcher.open_claim()?));
        let mut guard = UndoOnDrop { dispatcher: &remote.dispatcher, undo, lease, unsent: unsent.clone(), call: None };
        let call = async {
            let send = Box::pin(async move { dispatcher.send(&write, Some(unsent), patience).await });
            let answer = guard.call.insert(send).await;
            guard.call = None;
            guard.undo.take_if(|_| answer.as_ref().map_or_else(|error| !error.may_have_applied(), Option::is_some));
            answer
        };
        self.monitor.call(name, call).await
    }

    pub(crate) async fn read(&self, id: RecordId) -> StoreResult<Option<Stored>> {
        match &self.remote {
            Some(remote) => self.monitor.call("read", remote.dispatcher.read(&id)).await,
            None => self.monitor.timed("read", self.store.read(&id)).now_or_never().ok_or_else(waited)?,
        }
    }

    pub(crate) fn retries(&self, kind: WriteKind) -> RetryPacer<'_> {
        RetryPacer::new(self.remote.as_ref().map(|remote| remote.dispatcher.retry_limit(kind)))
    }

    /// The memory store frees old records as it writes new ones, and needs no sweep.
    #[inline]
    pub(crate) fn sweep_soon(&self) {
        self.remote.iter().for_each(|remote| remote.auto_sweep.schedule(&remote.dispatcher.runtime));
    }

    /// The owner and the length of a new lease, and the time from which it counts. That is `None` if it cannot lapse.
    #[inline]
    pub(crate) fn new_lease(&self, length: Duration) -> (Owner, Duration, Option<Instant>) {
        // A counter is unique within this process, and cheaper than a random token.
        static NEXT_OWNER: AtomicU64 = AtomicU64::new(0);
        match &self.remote {
            Some(remote) => (Owner::random(), length.max(remote.shortest_lease), Some(Instant::now())),
            None => {
                (Owner::from_bytes(u128::from(NEXT_OWNER.fetch_add(1, Relaxed)).to_be_bytes()), Duration::MAX, None)
            }
        }
    }

    /// Has `renew` called at each third of the lease, which began at `since`.
    pub(crate) fn start_renewals(
        &self,
        (id, owner): (RecordId, Owner),
        lease: Duration,
        since: Instant,
        renew: impl Fn() -> Option<BoxFuture<'static, ()>> + Send + 'static,
    ) {
        if let Some(remote) = &self.remote {
            remote.renewals.start(id, owner, lease, since, Box::new(renew));
        }
    }

    /// `answered_since` is when the last renewal was sent, unless it failed. Returns false if renewals have been stopped.
    pub(crate) fn schedule_next_renewal(
        &self,
        (id, owner): (RecordId, Owner),
        answered_since: Option<Instant>,
    ) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.renewals.reschedule(id, owner, answered_since))
    }

    pub(crate) fn stop_renewals(&self, (id, owner): (RecordId, Owner)) {
        self.remote.iter().for_each(|remote| remote.renewals.stop(id, owner));
    }

    /// Whether this instance is at work on the key. That work is alive, even if its renewals are not getting through.
    pub(crate) fn is_renewing(&self, id: RecordId) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.renewals.contain(id))
    }
}

fn waited() -> StoreError {
    StoreError::new("a wrapper that waits must not pass on a memory store's `capabilities`")
}

fn stayed_busy() -> StoreError {
    StoreError::new("the key stayed locked")
}

/// Undoes a claim that timed out, failed, stayed busy or was cancelled, so that a retry finds the key as it was.
struct UndoOnDrop<'a, U: FnOnce() -> BoxFuture<'static, ()>> {
    dispatcher: &'a Dispatcher,
    /// `None` once the answer is known.
    undo: Option<(U, OwnedSemaphorePermit)>,
    lease: Duration,
    unsent: Unsent,
    /// The call, while it has no reply.
    call: Option<BoxFuture<'static, StoreResult<Option<Answer>>>>,
}

impl<U: FnOnce() -> BoxFuture<'static, ()>> Drop for UndoOnDrop<'_, U> {
    fn drop(&mut self) {
        let Some((undo, permit)) = self.undo.take().filter(|_| !self.unsent.take()) else { return };
        // A call that is unwinding cannot be polled again.
        let call = self.call.take().filter(|_| !std::thread::panicking());
        let lease = self.lease;
        let undo = undo();
        self.dispatcher.spawn(async move {
            // Without waiting for the reply, the undo could reach the store first and do nothing.
            if let Some(call) = call {
                let _ = tokio::time::timeout(lease, call).await;
            }
            undo.await;
            drop(permit);
        });
    }
}
