//! Reading a key again and again, for a caller who waits for its work.

use std::time::Duration;

use tokio::time::timeout;

use super::core::Engine;
use super::io::waiters::{FIRST_POLL, SLOWEST_POLL, Waiter};
use crate::error::Error;
use crate::format::RecordId;
use crate::store::{Entry, State};

pub(crate) struct Watch<'a> {
    engine: &'a Engine,
    id: RecordId,
    /// `None` past `max_waiters`. The key is then only polled.
    waiter: Option<Waiter<'a>>,
    pause: Duration,
}

impl Engine {
    pub(crate) fn watch(&self, id: RecordId) -> Watch<'_> {
        Watch { engine: self, id, waiter: self.waiters.register(id), pause: FIRST_POLL }
    }
}

impl Watch<'_> {
    /// The key as it is. If its work may go on, this first waits for an attempt in this process to end, or for a pause
    /// that grows.
    pub(crate) async fn next(&mut self) -> Result<Option<Entry>, Error> {
        // Listen before reading, so that work which ends in between still wakes this waiter.
        let ended = self.waiter.as_ref().map(Waiter::ended);
        let entry = self.engine.read(self.id).await?.and_then(|(key, _)| key.entry());
        if let Some(Entry { state: State::Running(_) | State::Interrupted(_) | State::Suspended(_), .. }) = entry {
            match ended {
                Some(ended) => _ = timeout(self.pause, ended).await,
                None => tokio::time::sleep(self.pause).await,
            }
            self.pause = SLOWEST_POLL.min(self.pause * 2);
        }
        Ok(entry)
    }
}
