//! The I/O of a running attempt. Its [`Run`](super::run::Run) makes every decision.

pub(crate) mod detached_limit;
mod driver;
mod last_writes;
mod turns;

pub(crate) use self::driver::ActiveAttempt;
