//! What a store says to a write.

use crate::error::{StoreError, StoreResult};
use crate::store::{Found, Written};

/// Whether a write's condition held.
#[derive(Debug)]
pub(crate) enum Answer {
    Applied,
    /// With the key as the store has it, if it has one.
    Refused(Option<Found>),
}

impl Answer {
    /// `None` if the store was busy.
    pub(super) fn of(written: Option<Written>) -> StoreResult<Option<Self>> {
        match written.ok_or_else(|| StoreError::new("the store gave fewer answers than it was sent writes"))? {
            Written::Applied => Ok(Some(Self::Applied)),
            Written::Refused(found) => Ok(Some(Self::Refused(found))),
            Written::Busy => Ok(None),
            Written::Failed(error) => Err(error),
        }
    }

    pub(crate) fn is_applied(&self) -> bool {
        matches!(self, Self::Applied)
    }
}
