//! The slots for attempts that have no caller, shared by the search and by the calls that hand work in.

use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::queue::{DueKey, Queue};
use crate::format::status::NameTag;

pub(super) struct Slots {
    queue: Mutex<Queue>,
    /// The one that recovery was started on, which may outlast a caller's. `None` if this instance starts no attempts by itself.
    runtime: Option<Handle>,
    /// Notified when a key may be able to start.
    pub(super) changed: Notify,
    /// Notified when a name has room for more of its backlog.
    pub(super) needs_refill: Notify,
}

impl Slots {
    pub(super) fn new(count: usize, runtime: Option<Handle>) -> Arc<Self> {
        Arc::new(Self {
            queue: Mutex::new(Queue::new(count)),
            runtime,
            changed: Notify::new(),
            needs_refill: Notify::new(),
        })
    }

    /// Changes the queue in a way that may let a key start.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let output = change(&mut self.queue.lock());
        self.changed.notify_one();
        output
    }

    pub(super) fn runs_work(&self) -> bool {
        self.runtime.is_some()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queue.lock().is_idle()
    }

    /// A slot for work that is being handed in, if it need not wait for one.
    pub(super) fn for_new_work(self: &Arc<Self>, name: NameTag) -> Option<Slot> {
        let has_slot = self.queue.lock().start_new(name);
        has_slot.then(|| Slot { slots: self.clone(), name, key: None, is_postponed: false })
    }

    /// The next key that waits, if there is a slot for it.
    pub(super) fn for_next_key(self: &Arc<Self>) -> Option<(Slot, DueKey)> {
        let mut queue = self.queue.lock();
        let Some((name, key)) = queue.start_next() else {
            if queue.needs_refill() {
                self.needs_refill.notify_one();
            }
            return None;
        };
        Some((Slot { slots: self.clone(), name, key: Some(key), is_postponed: false }, key))
    }
}

/// The right to make one attempt. Dropping it frees the slot.
pub(crate) struct Slot {
    slots: Arc<Slots>,
    name: NameTag,
    key: Option<DueKey>,
    is_postponed: bool,
}

impl Slot {
    /// Runs an attempt in this slot.
    pub(super) fn spawn(self, tasks: &TaskTracker, attempt: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = self.slots.runtime.clone() {
            tasks.spawn_on(attempt.map(|()| drop(self)), &runtime);
        }
    }

    /// Frees the slot, and has its key tried again in about a second.
    pub(super) fn postpone(mut self) {
        self.is_postponed = true;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.update(|queue| match self.key {
            Some(key) if self.is_postponed => queue.postpone(self.name, key),
            key => queue.end(self.name, key),
        });
    }
}
