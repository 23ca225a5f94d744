//! Calls that arrive while a batch is in flight go out together in the next.
//!
//! There is no timer, so a lone caller waits for nothing. Batches run on the background runtime,
//! where a caller that gives up cannot cancel one, and so closes no connection.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::Remote;
use super::claims::ReleaseOnDrop;
use crate::engine::monitor::within;
use crate::store::batch::{Answer, Batch, Call, CallKind};
use crate::store::{StoreError, StoreResult};

const MAX_BATCH: usize = 512;

/// A call's answer, if the batch gave one, and the guard of a claim.
type Reply = (StoreResult<Option<Answer>>, Option<ReleaseOnDrop>);

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    shortened: Notify,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(Call, Caller)>,
    has_worker: bool,
}

struct Caller {
    reply: oneshot::Sender<Reply>,
    guard: Option<ReleaseOnDrop>,
}

impl Queue {
    /// The next batch. A call whose caller has given up is dropped unsent. If there is none, the worker must end.
    fn take(&self) -> (Vec<Call>, Vec<Caller>) {
        let mut state = self.state.lock();
        let waiting = std::iter::from_fn(|| state.waiting.pop_front());
        let batch: (Vec<_>, Vec<_>) = waiting.filter(|(_, caller)| !caller.reply.is_closed()).take(MAX_BATCH).unzip();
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

impl Remote {
    pub(super) async fn enqueue(
        self: &Arc<Self>,
        kind: CallKind,
        queue: &Queue,
        call: Call,
        guard: Option<ReleaseOnDrop>,
    ) -> Reply {
        let (reply, replied) = oneshot::channel();
        let had_worker = {
            let mut state = queue.state.lock();
            state.waiting.push_back((call, Caller { reply, guard }));
            std::mem::replace(&mut state.has_worker, true)
        };
        if !had_worker {
            self.tasks.spawn_on(self.clone().work_through(kind), &self.runtime);
        }
        replied.await.unwrap_or_else(|error| (Err(StoreError::new(error)), None))
    }

    async fn work_through(self: Arc<Self>, kind: CallKind) {
        let Some(queue) = &self.lane(kind).queue else { return };
        loop {
            for more_urgent in self.lanes[..kind as usize].iter().filter_map(|lane| lane.queue.as_ref()) {
                more_urgent.has_no_backlog().await;
            }
            let _turn = if kind == CallKind::Renew { None } else { Some(self.batch_turn.lock().await) };
            let (calls, callers) = queue.take();
            if calls.is_empty() {
                return;
            }
            // An overdue batch goes on, but no longer holds up the next: its connection may be dead.
            let batch = self.tasks.spawn(self.clone().send(Batch { kind, calls }, callers));
            let _ = tokio::time::timeout(self.monitor.store_timeout, batch).await;
        }
    }

    async fn send(self: Arc<Self>, mut batch: Batch, mut callers: Vec<Caller>) {
        callers.iter_mut().filter_map(|caller| caller.guard.as_mut()).for_each(ReleaseOnDrop::note_batched);
        // The reply is awaited long after the callers have left, so that no release can overtake its claim.
        let deadline = batch.calls.iter().map(|call| call.claim.lease).fold(self.monitor.store_timeout, Ord::max);
        let result = within(deadline, self.store.batch(&mut batch)).await.map_err(Arc::new);
        for (call, Caller { reply, guard }) in batch.calls.into_iter().zip(callers) {
            let _ = reply.send((result.clone().map(|()| call.answer).map_err(StoreError::shared), guard));
        }
    }
}
