//! The pace at which a write that must get through is sent again.

use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct RetryPacer<'a> {
    /// Limits how many writes are being retried. `None` if there is to be one try only.
    limit: Option<&'a Semaphore>,
    /// Held through the pause after a try too, which slows a backlog while the store is down.
    permit: Option<SemaphorePermit<'a>>,
    /// `None` before the first try.
    pause: Option<Duration>,
}

impl<'a> RetryPacer<'a> {
    pub(super) fn new(limit: Option<&'a Semaphore>) -> Self {
        Self { limit, permit: None, pause: None }
    }

    /// Waits until it is time for the next try. Returns false if there is none.
    pub(crate) async fn next(&mut self) -> bool {
        let pause = self.pause.replace(self.pause.map_or(FIRST_PAUSE, |pause| LONGEST_PAUSE.min(pause * 2)));
        let Some(limit) = self.limit else { return pause.is_none() };
        if let Some(pause) = pause {
            tokio::time::sleep(if limit.available_permits() == 0 { LONGEST_PAUSE } else { pause }).await;
        }
        self.permit = None;
        self.permit = limit.acquire().await.ok();
        true
    }
}
