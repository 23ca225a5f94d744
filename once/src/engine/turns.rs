//! Lets steps that are awaited together end in the order in which the first attempt got them.
//!
//! A step cannot tell what else the work is waiting for. So each joins a queue, and the future around the
//! whole work lets the first one go on whenever a poll has brought no news. A step that is never called
//! is not in the queue. One that is no longer polled misses its turn, and so holds none up either.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use super::path::Place;

/// A call's place, and then its order of arrival.
type Position = (Place, u64);

#[derive(Default)]
pub(super) struct Turns(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    waiting: BTreeMap<Position, Waker>,
    granted: Option<Position>,
    /// Whether a call has joined or left since the work last returned `Pending`.
    has_news: bool,
    arrivals: u64,
}

impl Turns {
    /// A call that `is_first` of all only lets the others join, and needs no grant.
    pub(super) async fn wait(&self, place: Place, is_first: bool) {
        let position = {
            let mut queue = self.0.lock();
            queue.arrivals += 1;
            (place, queue.arrivals)
        };
        let (_leave, mut has_yielded) = (LeaveOnDrop(self, position), false);
        poll_fn(|cx| {
            let mut queue = self.0.lock();
            if has_yielded || queue.granted == Some(position) {
                return Poll::Ready(());
            }
            queue.has_news |= queue.waiting.insert(position, cx.waker().clone()).is_none();
            if is_first {
                has_yielded = true;
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await;
    }

    /// Call it when the work returns `Pending`. Returns whether the work must be polled again at once.
    pub(super) fn advance(&self) -> bool {
        let mut queue = self.0.lock();
        if queue.waiting.is_empty() {
            return false;
        }
        // When its budget is spent, Tokio keeps parts of the work from being polled.
        if !std::mem::take(&mut queue.has_news) && tokio::task::coop::has_budget_remaining() {
            let next = queue.waiting.pop_first();
            queue.granted = next.as_ref().map(|(position, _)| *position);
            drop(queue);
            next.into_iter().for_each(|(_, waker)| waker.wake());
        }
        true
    }
}

struct LeaveOnDrop<'a>(&'a Turns, Position);

impl Drop for LeaveOnDrop<'_> {
    fn drop(&mut self) {
        let mut queue = self.0.0.lock();
        queue.waiting.remove(&self.1);
        queue.has_news = true;
    }
}
