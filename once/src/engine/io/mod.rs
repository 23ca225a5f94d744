//! The engine's calls to its store, and its timers. Nothing here decides what becomes of a key.

pub(super) mod answer;
mod auto_sweep;
mod batch_queue;
mod dispatcher;
pub(super) mod monitor;
mod renewals;
pub(super) mod retries;
pub(super) mod transport;
pub(super) mod waiters;
