//! `transaction`: the work's writes and its record stand or fall together.

pub(crate) mod bank;
mod cancellation;
pub(crate) mod crashes;
mod mixed_drivers;
mod pools;
mod postgres;
mod postgres_functions;
mod rules;
