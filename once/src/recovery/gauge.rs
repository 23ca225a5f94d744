//! Reports the backlog to the observer, at a cost to the store that does not grow with it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::admin::backlog::Part;
use crate::error::Error;
use crate::instance::Once;
use crate::observe::{Backlog, Event};

const PERIOD: Duration = Duration::from_secs(15);
/// A count of more than one page stands for this long for each key that it listed: 100,000 keys for 10 minutes.
const VALIDITY_PER_KEY: Duration = Duration::from_millis(6);

pub(super) async fn report(once: &Once) {
    let mut parts = [Part::Due, Part::NotDue].map(LastCount::new);
    loop {
        // A failure has been logged and observed.
        if let Ok(backlog) = measure(once, &mut parts).await {
            once.engine().monitor.emit(|| Event::Backlog { backlog });
        }
        sleep(PERIOD).await;
    }
}

/// The parts are counted apart, so that many parked keys do not make the count of due ones stale.
async fn measure(once: &Once, parts: &mut [LastCount; 2]) -> Result<Backlog, Error> {
    if let Some(count) = once.count(Part::All, 1).await? {
        *parts = [Part::Due, Part::NotDue].map(LastCount::new);
        return Ok(count.backlog);
    }
    let mut sum = Backlog::default();
    for part in parts {
        let Backlog { due, parked, oldest_age } = part.refresh(once).await?;
        sum = Backlog { due: sum.due + due, parked: sum.parked + parked, oldest_age: sum.oldest_age.max(oldest_age) };
    }
    Ok(sum)
}

struct LastCount {
    part: Part,
    backlog: Backlog,
    made_at: Instant,
    valid_for: Duration,
}

impl LastCount {
    fn new(part: Part) -> Self {
        Self { part, backlog: Backlog::default(), made_at: Instant::now(), valid_for: Duration::ZERO }
    }

    /// One page is always read, so a backlog that has cleared shows at once.
    async fn refresh(&mut self, once: &Once) -> Result<Backlog, Error> {
        let max_pages = if self.made_at.elapsed() >= self.valid_for { usize::MAX } else { 1 };
        if let Some(count) = once.count(self.part, max_pages).await? {
            self.backlog = count.backlog;
            self.made_at = Instant::now();
            self.valid_for = VALIDITY_PER_KEY.saturating_mul(count.keys.try_into().unwrap_or(u32::MAX));
        }
        Ok(self.backlog)
    }
}
