//! The work's writes and its record in one database transaction.

mod begin;
mod lock;
mod open;
