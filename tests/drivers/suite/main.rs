//! The stores for SeaORM, Diesel and tokio-postgres.

mod commits;
mod crashes;
mod dependencies;
mod migration;
mod mixed;
mod pools;
mod signatures;
mod steps;
mod stores;
