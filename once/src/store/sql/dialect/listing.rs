//! The statements that list unfinished keys. Each reads one page of the index on their due times, and no more.

use std::time::Duration;

use super::Dialect;
use super::params::Param::{DueIn, Id, MaxOverdue, Number};
use super::statements::found_columns;

pub(crate) const PAGE_ROWS: usize = 500;
/// How long ago a job is due that a transaction saves: about 40 years. The outbox is all that is due over half of that ago.
pub(crate) const OUTBOX_AGE: Duration = Duration::from_secs(40 * 365 * 86_400);

/// The due time after which a page starts: the cursor's, or the last one that is more than `MaxOverdue` ago, whichever
/// is later. Given two separate bounds, the server may seek to the earlier one and scan from there.
pub(super) fn start<D: Dialect>() -> String {
    format!("{}({Number}, {} - {MaxOverdue} - 1)", D::GREATEST, D::NOW)
}

/// Selects from `source` the keys that meet `after_start`, and are due within `DueIn`. Expired keys are included,
/// because a condition on `expires_at` might make the server choose the index on that column.
pub(super) fn select<D: Dialect>(source: &str, after_start: &str, order: &str) -> String {
    format!(
        "SELECT {}, lease_until FROM {source} WHERE record IS NULL AND {after_start} AND lease_until <= {} + {DueIn} \
         ORDER BY {order} {}",
        found_columns(D::NOW),
        D::NOW,
        D::limit(PAGE_ROWS)
    )
}

/// Selects a page in standard SQL, which gives the right rows whatever indexes exist.
pub(super) fn page<D: Dialect>(table: &str) -> String {
    select::<D>(table, &format!("(lease_until, id) > ({}, {Id})", start::<D>()), "lease_until, id")
}
