//! Starting an attempt for each key that gets a slot.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::queue::DueKey;
use super::relevance::{Declined, Need, Relevance};
use super::slots::{Slot, Slots};
use super::takeover::{self, Skip};
use crate::engine::detached_limit;
use crate::instance::Once;
use crate::store::{Listing, Stored};

pub(super) struct Starter {
    pub(super) once: Once,
    pub(super) slots: Arc<Slots>,
    pub(super) declined: Arc<Mutex<Declined>>,
    suspects: Arc<Semaphore>,
}

impl Starter {
    pub(super) fn new(once: Once, slots: Arc<Slots>) -> Arc<Self> {
        Arc::new(Self { once, slots, declined: Arc::default(), suspects: Arc::new(Semaphore::new(1)) })
    }

    pub(super) async fn repeat(self: &Arc<Self>) {
        loop {
            self.start_all().await;
            self.slots.changed.notified().await;
        }
    }

    /// Slots that become free during the read wait for the next call, so a backlog is read in large batches.
    async fn start_all(self: &Arc<Self>) {
        let keys: Vec<_> = std::iter::from_fn(|| self.slots.for_next_key()).collect();
        let ids: Vec<_> = keys.iter().map(|(_, key)| key.id).collect();
        let _drain_token = self.once.engine().tasks.token();
        let read_at = Instant::now();
        let mut read = self.once.engine().read_many(&ids).await;
        for (slot, key) in keys {
            let read = read.remove(&key.id).map(|stored| (stored, read_at));
            self.once.engine().tasks.spawn(self.clone().attempt(slot, key, read));
        }
    }

    async fn attempt(self: Arc<Self>, slot: Slot, DueKey { id, owner }: DueKey, read: Option<(Stored, Instant)>) {
        match takeover::take(&self.once, id, read, Duration::ZERO, &self.suspects).await {
            Ok((attempt, limit)) => detached_limit::enforce(limit, attempt).await,
            Err(Skip::Changed) => {}
            Err(Skip::Declined) => self.declined.lock().add(id, owner),
            Err(Skip::Later) => slot.postpone(),
        }
    }

    /// Runs the keys that are due, since no other process can. Each gets one attempt, so that this ends.
    pub(super) async fn finish_queue(self: &Arc<Self>) {
        let mut relevance = Relevance::new(self.declined.clone());
        let mut attempted = HashSet::new();
        loop {
            self.once.drain().await;
            let due = self.once.engine().list(Listing { only_due: true, ..Listing::default() });
            let Ok(due) = due.try_collect::<Vec<_>>().await else { return };
            let count = attempted.len();
            self.slots.update(|queue| queue.clear());
            for key in due {
                if let Need::Attempt(name, key) = relevance.need_of(&self.once, &key)
                    && attempted.insert(key.id)
                {
                    self.slots.update(|queue| queue.add(name, &[key]));
                }
            }
            if attempted.len() == count {
                return;
            }
            while !self.slots.is_idle() {
                self.slots.changed.notified().await;
                self.start_all().await;
            }
        }
    }
}
