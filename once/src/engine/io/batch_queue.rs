//! Writes that arrive while a batch is in flight, and go out together in the next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::answer::Answer;
use crate::error::StoreResult;
use crate::store::Write;

const MAX_BATCH: usize = 512;

pub(super) type AnswerSender = oneshot::Sender<StoreResult<Option<Answer>>>;

/// Settles the race between sending a write and withdrawing it: the side that takes this first wins.
#[derive(Clone, Default)]
pub(super) struct Unsent(Arc<AtomicBool>);

impl Unsent {
    pub(super) fn take(&self) -> bool {
        !self.0.swap(true, SeqCst)
    }
}

#[derive(Default)]
pub(super) struct BatchQueue {
    contents: Mutex<Contents>,
    shortened: Notify,
}

#[derive(Default)]
struct Contents {
    waiting: VecDeque<(Write, AnswerSender, Option<Unsent>)>,
    has_worker: bool,
}

impl BatchQueue {
    /// Returns whether the caller must start a worker, because the queue has none.
    pub(super) fn push(&self, write: Write, answer: AnswerSender, unsent: Option<Unsent>) -> bool {
        let mut contents = self.contents.lock();
        contents.waiting.push_back((write, answer, unsent));
        !std::mem::replace(&mut contents.has_worker, true)
    }

    /// The next batch. A write whose caller has given up is dropped unsent. If the batch is empty, the worker must end.
    pub(super) fn take(&self) -> (Vec<Write>, Vec<AnswerSender>) {
        let mut contents = self.contents.lock();
        let batch: (Vec<_>, Vec<_>) = std::iter::from_fn(|| contents.waiting.pop_front())
            .filter(|(_, answer, unsent)| !answer.is_closed() && unsent.as_ref().is_none_or(Unsent::take))
            .map(|(write, answer, _)| (write, answer))
            .take(MAX_BATCH)
            .unzip();
        contents.has_worker = !batch.0.is_empty();
        self.shortened.notify_waiters();
        batch
    }

    /// Waits until all that is queued fits in one batch.
    pub(super) async fn has_no_backlog(&self) {
        loop {
            let shortened = self.shortened.notified();
            if self.contents.lock().waiting.len() <= MAX_BATCH {
                return;
            }
            shortened.await;
        }
    }
}
