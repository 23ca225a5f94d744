//! Connections of the store's own that go straight from one call to the next.
//!
//! A trip through a pool costs more than a short statement: sqlx pings each connection that it gets back, and the store
//! checks each one that it takes. So a connection stays out for a second, and then returns to its pool, whose hooks and
//! limits apply as before.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::background;

const KEPT_FOR: Duration = Duration::from_secs(1);

/// When a connection must return to its pool.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ReturnTime(Instant);

impl ReturnTime {
    pub(crate) fn of_new_connection() -> Self {
        Self(Instant::now() + KEPT_FOR)
    }
}

#[derive(Debug)]
pub struct Spares<C>(Arc<Mutex<SpareList<C>>>);

#[derive(Debug)]
struct SpareList<C> {
    idle: Vec<(C, ReturnTime)>,
    /// The calls that are asking the pool. They would not see a spare, so none is kept while there are any.
    pool_callers: usize,
    has_timer: bool,
}

impl<C> Default for Spares<C> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(SpareList { idle: Vec::new(), pool_callers: 0, has_timer: false })))
    }
}

impl<C: Send + 'static> Spares<C> {
    pub(crate) fn take(&self) -> Option<(C, ReturnTime)> {
        self.0.lock().idle.pop()
    }

    /// Hold what this gives while asking the pool. The spares return to the pool, and no more are kept.
    pub(crate) fn pause(&self) -> ResumeOnDrop<'_, C> {
        let mut list = self.0.lock();
        list.pool_callers += 1;
        list.idle.clear();
        ResumeOnDrop(self)
    }

    /// Keeps a connection for the next call, or else drops it, which returns it to its pool.
    pub(crate) fn keep(&self, connection: C, return_time: ReturnTime) {
        let mut list = self.0.lock();
        if list.pool_callers > 0 || return_time.0 <= Instant::now() {
            return;
        }
        if !list.has_timer {
            let Ok(runtime) = background::runtime() else { return };
            runtime.spawn(return_when_due(self.0.clone()));
            list.has_timer = true;
        }
        list.idle.push((connection, return_time));
    }
}

/// It shares the list so that the last spare is dropped here, even after its store: sqlx needs a runtime for that.
async fn return_when_due<C>(list: Arc<Mutex<SpareList<C>>>) {
    loop {
        tokio::time::sleep(KEPT_FOR / 4).await;
        let now = Instant::now();
        let mut list = list.lock();
        list.idle.retain(|(_, return_time)| return_time.0 > now);
        if list.idle.is_empty() {
            list.has_timer = false;
            return;
        }
    }
}

pub(crate) struct ResumeOnDrop<'a, C>(&'a Spares<C>);

impl<C> Drop for ResumeOnDrop<'_, C> {
    fn drop(&mut self) {
        self.0.0.lock().pool_callers -= 1;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::{self, error::TryRecvError};

    use super::*;

    fn in_an_hour() -> ReturnTime {
        ReturnTime(Instant::now() + Duration::from_secs(3600))
    }

    /// Dropping the sender stands for returning a connection to its pool.
    fn keep(spares: &Spares<oneshot::Sender<()>>, return_time: ReturnTime) -> oneshot::Receiver<()> {
        let (connection, returned) = oneshot::channel();
        spares.keep(connection, return_time);
        returned
    }

    #[test]
    fn a_call_that_asks_the_pool_gets_every_spare() {
        let spares = Spares::default();
        let mut before = keep(&spares, in_an_hour());
        assert_eq!(before.try_recv(), Err(TryRecvError::Empty));
        let paused = spares.pause();
        let mut during = keep(&spares, in_an_hour());
        assert_eq!([before.try_recv(), during.try_recv()], [Err(TryRecvError::Closed), Err(TryRecvError::Closed)]);
        drop(paused);
        let _after = keep(&spares, in_an_hour());
        assert!(spares.take().is_some() && spares.take().is_none());
    }

    #[tokio::test]
    async fn a_spare_returns_to_its_pool_whether_it_is_busy_or_idle() {
        let spares = Spares::default();
        assert_eq!(keep(&spares, ReturnTime(Instant::now())).try_recv(), Err(TryRecvError::Closed));
        let idle = keep(&spares, ReturnTime::of_new_connection());
        drop(spares);
        assert!(tokio::time::timeout(Duration::from_secs(30), idle).await.is_ok());
    }
}
