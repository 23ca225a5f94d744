//! Calls to the store.

pub(super) mod erased;
pub(super) mod remote;
mod renewals;
