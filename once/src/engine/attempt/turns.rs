//! Lets steps that are awaited together end in the order in which the first attempt got them.
//!
//! A step cannot tell what else the work is waiting for. So each step joins a queue, and the future around the whole
//! work wakes the first in the queue after any poll in which no step joined or left. A step that is never called is not
//! in the queue. One that is no longer polled misses its turn, and so holds no other up either.

use std::collections::BTreeMap;
use std::task::Waker;

use crate::engine::run::ReplayOrder;

/// A call's place in the order of replays, and then its order of arrival.
pub(super) type QueuePosition = (ReplayOrder, u64);

#[derive(Default)]
pub(super) struct Turns {
    waiting: BTreeMap<QueuePosition, Waker>,
    granted: Option<QueuePosition>,
    /// Whether a call has joined or left since the work last returned `Pending`.
    has_changed: bool,
    arrivals: u64,
}

impl Turns {
    pub(super) fn arrive(&mut self, order: ReplayOrder) -> QueuePosition {
        self.arrivals += 1;
        (order, self.arrivals)
    }

    /// Returns whether it is this call's turn. If not, the call waits in the queue.
    pub(super) fn poll(&mut self, position: QueuePosition, waker: &Waker) -> bool {
        let is_granted = self.granted == Some(position);
        if !is_granted {
            self.has_changed |= self.waiting.insert(position, waker.clone()).is_none();
        }
        is_granted
    }

    pub(super) fn leave(&mut self, position: QueuePosition) {
        self.waiting.remove(&position);
        self.has_changed = true;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Call it when the work returns `Pending` and the queue is not empty. Returns the call whose turn has come.
    pub(super) fn grant(&mut self) -> Option<Waker> {
        // When its budget is spent, Tokio keeps parts of the work from being polled.
        if std::mem::take(&mut self.has_changed) || !tokio::task::coop::has_budget_remaining() {
            return None;
        }
        let (position, waker) = self.waiting.pop_first()?;
        self.granted = Some(position);
        Some(waker)
    }
}
