//! Duplicates that wait in this process for a key's work to end.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use crate::format::RecordId;

/// Work in another process wakes nobody here, so a waiter also polls, at pauses that double between these two.
pub(crate) const FIRST_POLL: Duration = Duration::from_millis(10);
pub(crate) const SLOWEST_POLL: Duration = Duration::from_millis(250);

pub(crate) struct Waiters {
    max: usize,
    /// Lets work that nobody waits for end without taking the lock.
    total: AtomicUsize,
    by_id: Mutex<HashMap<RecordId, (Arc<Notify>, usize)>>,
}

impl Waiters {
    pub(crate) fn new(max: usize) -> Self {
        Self { max, total: AtomicUsize::new(0), by_id: Mutex::default() }
    }

    /// Adds a waiter, unless there are `max` already.
    pub(crate) fn register(&self, id: RecordId) -> Option<Waiter<'_>> {
        let mut by_id = self.by_id.lock();
        if self.total.load(SeqCst) >= self.max {
            return None;
        }
        self.total.fetch_add(1, SeqCst);
        let (ended, registered) = by_id.entry(id).or_default();
        *registered += 1;
        Some(Waiter { waiters: self, id, ended: ended.clone() })
    }

    pub(crate) fn wake(&self, id: &RecordId) {
        if self.total.load(SeqCst) > 0
            && let Some((ended, _)) = self.by_id.lock().get(id)
        {
            ended.notify_waiters();
        }
    }
}

pub(crate) struct Waiter<'a> {
    waiters: &'a Waiters,
    id: RecordId,
    ended: Arc<Notify>,
}

impl Waiter<'_> {
    /// Resolves at any wake after this call, even one before its first poll.
    pub(crate) fn ended(&self) -> Notified<'_> {
        self.ended.notified()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut by_id = self.waiters.by_id.lock();
        self.waiters.total.fetch_sub(1, SeqCst);
        if let Entry::Occupied(mut entry) = by_id.entry(self.id) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                entry.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_wake_reaches_only_its_key_and_leaves_nothing_behind() {
        let waiters = Waiters::new(2);
        let [one, other] = [1, 2].map(|byte| RecordId::from_bytes([byte; 32]));
        let registered = [one, other].map(|id| waiters.register(id).unwrap());
        assert!(waiters.register(one).is_none());

        let ended = registered.each_ref().map(Waiter::ended);
        waiters.wake(&one);
        assert_eq!(ended.map(|ended| ended.now_or_never().is_some()), [true, false]);

        drop(registered);
        assert!(waiters.by_id.lock().is_empty());
        assert!(waiters.register(one).is_some());
    }
}
