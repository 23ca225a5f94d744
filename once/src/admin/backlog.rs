//! Counting the keys that wait.

use std::time::Duration;

use crate::error::Error;
use crate::instance::Once;
use crate::observe::Backlog;
use crate::store::{Listed, Listing, Page, State};

impl Once {
    /// Counts the keys that are due for recovery, and those that are parked. It lists every unfinished key, and leaves
    /// out any that it cannot read.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn backlog(&self) -> Result<Backlog, Error> {
        Ok(self.count(Part::All, usize::MAX).await?.map(|count| count.backlog).unwrap_or_default())
    }

    /// `None` if `part` has more than `max_pages`.
    pub(crate) async fn count(&self, part: Part, max_pages: usize) -> Result<Option<Count>, Error> {
        let mut listing = part.listing();
        let mut count = Count::default();
        for _ in 0..max_pages {
            let Page { keys, next } = self.engine().page(&listing).await?;
            count.keys += keys.len();
            for key in keys.into_iter().filter(|key| part.has(key)) {
                self.add(key, &mut count.backlog).await?;
            }
            let Some(next) = next else { return Ok(Some(count)) };
            listing.cursor = next;
        }
        Ok(None)
    }

    async fn add(&self, listed: Listed, backlog: &mut Backlog) -> Result<(), Error> {
        let engine = self.engine();
        let mut key = listed.found.and_then(|found| engine.key(found, None).ok());
        if key.as_ref().is_some_and(|key| key.may_be_parked_by_its_journal()) {
            key = engine.read(listed.id).await?.map(|(key, _)| key);
        }
        let Some(key) = key else { return Ok(()) };
        match key.state() {
            Some(State::Parked(_)) => backlog.parked += 1,
            _ if key.recovered_in() == Some(Duration::ZERO) => backlog.due += 1,
            _ => return Ok(()),
        }
        backlog.oldest_age = backlog.oldest_age.max(key.found.age);
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Count {
    pub(crate) backlog: Backlog,
    /// How many keys were listed for it.
    pub(crate) keys: usize,
}

/// Which unfinished keys to count.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "recovery"), allow(dead_code))]
pub(crate) enum Part {
    All,
    Due,
    /// Most parked keys are among these.
    NotDue,
}

impl Part {
    fn listing(self) -> Listing {
        let max_overdue = (self == Self::NotDue).then_some(Duration::ZERO);
        Listing { only_due: self == Self::Due, max_overdue, ..Listing::default() }
    }

    /// A store may list more than it was asked for.
    fn has(self, key: &Listed) -> bool {
        self == Self::All || key.found.as_ref().is_some_and(|found| found.is_due() == (self == Self::Due))
    }
}
