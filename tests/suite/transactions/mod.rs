//! `transaction`: the work's writes and its record stand or fall together.

mod bank;
pub(crate) mod crashes;
mod postgres;
mod rules;
