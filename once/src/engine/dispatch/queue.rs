//! Writes that arrive while a batch is in flight go out together in the next.
//!
//! There is no timer, so a lone caller waits for nothing. Batches run on the background runtime,
//! where a caller that gives up cannot cancel one, and so closes no connection.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::{Answer, Dispatcher, Unsent};
use crate::engine::monitor::within;
use crate::error::{StoreError, StoreResult};
use crate::store::{Write, WriteKind};

const MAX_BATCH: usize = 512;
/// A reply is awaited long after the callers have left, so that no release overtakes its claim.
const LATE_REPLY_WAIT: Duration = Duration::from_secs(30);

type Reply = oneshot::Sender<StoreResult<Option<Answer>>>;

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    shortened: Notify,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(Write, Reply, Option<Unsent>)>,
    has_worker: bool,
}

impl Queue {
    /// The next batch. A write whose caller has given up is dropped unsent. If there is none, the worker must end.
    fn take(&self) -> (Vec<Write>, Vec<Reply>) {
        let mut state = self.state.lock();
        let batch: (Vec<_>, Vec<_>) = std::iter::from_fn(|| state.waiting.pop_front())
            .filter(|(_, reply, unsent)| !reply.is_closed() && unsent.as_ref().is_none_or(Unsent::take))
            .map(|(write, reply, _)| (write, reply))
            .take(MAX_BATCH)
            .unzip();
        state.has_worker = !batch.0.is_empty();
        self.shortened.notify_waiters();
        batch
    }

    async fn has_no_backlog(&self) {
        loop {
            let shortened = self.shortened.notified();
            if self.state.lock().waiting.len() <= MAX_BATCH {
                return;
            }
            shortened.await;
        }
    }
}

impl Dispatcher {
    pub(super) async fn enqueue(self: &Arc<Self>, write: Write, unsent: Option<Unsent>) -> StoreResult<Option<Answer>> {
        let (kind, (reply, replied)) = (write.kind(), oneshot::channel());
        let had_worker = {
            let mut state = self.lane(kind).queue.state.lock();
            state.waiting.push_back((write, reply, unsent));
            std::mem::replace(&mut state.has_worker, true)
        };
        if !had_worker {
            self.tasks.spawn_on(self.clone().work_through(kind), &self.runtime);
        }
        replied.await.map_err(StoreError::new)?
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

    async fn send_batch(self: Arc<Self>, writes: Vec<Write>, replies: Vec<Reply>) {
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
