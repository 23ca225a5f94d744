//! One reader's way through the keys that are due, a page at a time. It does no I/O.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::store::{Listed, Listing, Page};

/// A time on the store's clock: `overdue_by` before `seen_at`.
#[derive(Debug, Clone, Copy)]
pub(super) struct DueTime {
    seen_at: Instant,
    overdue_by: Duration,
}

impl DueTime {
    pub(super) fn now() -> Self {
        Self { seen_at: Instant::now(), overdue_by: Duration::ZERO }
    }

    /// `None` if the key could not be read.
    pub(super) fn of(key: &Listed, seen_at: Instant) -> Option<Self> {
        key.found.as_ref().map(|found| Self { seen_at, overdue_by: found.elapsed.saturating_sub(found.row.due_in) })
    }

    pub(super) fn ago(self, now: Instant) -> Duration {
        self.overdue_by.saturating_add(now.saturating_duration_since(self.seen_at))
    }

    pub(super) fn is_before(self, other: Self) -> bool {
        let now = self.seen_at.max(other.seen_at);
        self.ago(now) > other.ago(now)
    }

    pub(super) fn earlier(self, other: Self) -> Self {
        if other.is_before(self) { other } else { self }
    }
}

/// It makes passes. Each starts where the one before began, so its cost does not grow with the keys that are left alone.
pub(super) struct Scan {
    /// Where the next pass starts. `None` is the beginning.
    start: Option<DueTime>,
    /// The same as a cursor, for a store that lists by that alone.
    start_cursor: Bytes,
    /// A write can be seen a little after its due time, so a pass starts this much earlier than it has to.
    overlap: Duration,
    pass: Option<Pass>,
    /// How many keys the latest pass has listed.
    pub(super) listed: usize,
}

struct Pass {
    began: DueTime,
    cursor: Bytes,
    /// Whether it has met a key that could not be read, which the next pass must then come to again.
    has_gap: bool,
}

impl Scan {
    pub(super) fn new(start: Option<DueTime>, overlap: Duration) -> Self {
        Self { start, start_cursor: Bytes::new(), overlap, pass: None, listed: 0 }
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.pass.is_some()
    }

    /// Does nothing if a pass is under way.
    pub(super) fn begin_pass(&mut self) {
        if self.pass.is_none() {
            self.pass = Some(Pass { began: DueTime::now(), cursor: self.start_cursor.clone(), has_gap: false });
            self.listed = 0;
        }
    }

    /// Leaves out what `other` has been through.
    pub(super) fn catch_up_with(&mut self, other: &Self) {
        if self.pass.is_none() && self.start.zip(other.start).is_some_and(|(own, other)| own.is_before(other)) {
            self.start = other.start;
            self.start_cursor = other.start_cursor.clone();
        }
    }

    /// What to ask the store for next, if a pass is under way.
    pub(super) fn listing(&self) -> Option<Listing> {
        let max_overdue = self.start.map(|start| start.ago(Instant::now()).saturating_add(self.overlap));
        self.pass.as_ref().map(|pass| Listing {
            cursor: pass.cursor.clone(),
            only_due: true,
            max_overdue,
            ..Listing::default()
        })
    }

    /// Moves past a page that was asked for at `seen_at`.
    pub(super) fn advance(&mut self, Page { keys, next }: &Page, seen_at: Instant) {
        let Some(pass) = &mut self.pass else { return };
        self.listed += keys.len();
        // A pass ends at the time when it began, even if keys become due faster than it lists them.
        let mut has_ended = next.is_none();
        for key in keys {
            let time = DueTime::of(key, seen_at);
            pass.has_gap |= time.is_none();
            has_ended |= time.is_some_and(|time| pass.began.is_before(time) && !time.overdue_by.is_zero());
            if !pass.has_gap && time.is_some_and(|time| time.overdue_by > self.overlap) {
                self.start_cursor = key.cursor.clone();
            }
        }
        pass.cursor = next.clone().unwrap_or_default();
        if has_ended {
            self.start = if pass.has_gap { self.start } else { Some(pass.began) };
            self.pass = None;
        }
    }
}
