//! What the engine needs of a store to run work in a transaction.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Semaphore;

use super::{Found, Owner, Row, StoreResult, Write};
use crate::format::RecordId;

/// The isolation level of a `transaction`. SQLite is always serializable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// `READ COMMITTED`
    ReadCommitted,
    /// `REPEATABLE READ`
    RepeatableRead,
    /// `SERIALIZABLE`
    Serializable,
}

#[derive(Debug, Clone, Copy)]
pub struct BeginOptions {
    pub isolation: Option<Isolation>,
    /// How soon the server should notice that this process is gone.
    pub lease: Duration,
    /// The deadline of each clean-up step, after which the connection is closed instead.
    pub timeout: Duration,
    /// Whether the record may have to commit without the work's writes.
    pub may_undo_work: bool,
}

/// What the store has for the key, and the transaction if it holds the key's lock.
pub(crate) type Begun<T> = (Option<Found>, Option<T>);

pub trait TransactionStore: Send + Sync + 'static {
    /// The database's name, for messages.
    const NAME: &'static str;
    type Open: OpenTransaction;

    /// It need not begin for a key that has a record.
    fn begin(
        &self,
        id: Option<RecordId>,
        options: BeginOptions,
    ) -> impl Future<Output = StoreResult<Begun<Self::Open>>> + Send;

    /// One permit for each connection of the application's pool that recovered and background work may hold at a time.
    /// There are half as many as the pool's maximum, and at least one. SQLite, which has one writer, has one.
    fn unattended_connections(&self) -> &Arc<Semaphore>;
}

/// The finished key that commits with the work's writes.
#[allow(missing_debug_implementations)]
pub struct Completion {
    pub row: Row,
    pub record: Bytes,
    /// The owner of the unfinished key that it replaces, which must be due.
    pub replaces: Option<Owner>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ended {
    /// All of the work's writes have committed, or none.
    Whole,
    /// The transaction ended early, and the work's later writes may have committed by themselves.
    Early,
}

/// Dropping it rolls it back.
pub trait OpenTransaction: Send + Sync + 'static {
    type Connection: Send + 'static;

    fn lend_connection(&self) -> impl Future<Output = Self::Connection> + Send;

    /// Keeps `guard` until the transaction has ended, which can be after this value is dropped.
    fn keep_until_ended(&mut self, guard: Box<dyn Send + Sync>);

    /// Commits the key, if there is one, with or without the work's writes.
    fn commit(&mut self, key: Option<Completion>, keep_writes: bool) -> impl Future<Output = StoreResult<()>> + Send;

    /// Commits the work's writes with `append`, unless its key is another's or its number is taken.
    /// If this process stops before the commit, the key must not stay locked for much longer than `lease`.
    fn commit_step(&mut self, append: &Write, lease: Duration) -> impl Future<Output = StoreResult<bool>> + Send;

    /// Rolls back unless committed, and frees the key and the connection.
    fn end(self) -> impl Future<Output = Ended> + Send;
}
