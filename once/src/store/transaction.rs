//! What the engine needs of a store to run work in a transaction.

use std::time::Duration;

use super::{Claim, ClaimOutcome, StoreResult};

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
}

/// The answer to a claim, and the transaction unless the claim was refused.
pub(crate) type Begun<T> = (ClaimOutcome, Option<T>);

pub trait TransactionStore: Send + Sync + 'static {
    /// The database's name, for messages.
    const NAME: &'static str;
    type Open: OpenTransaction;

    fn begin(
        &self,
        claim: Option<Claim>,
        options: BeginOptions,
    ) -> impl Future<Output = StoreResult<Begun<Self::Open>>> + Send;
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

    /// Commits the claim's record, with or without the work's writes.
    fn commit(&mut self, record: Vec<u8>, keep_writes: bool) -> impl Future<Output = StoreResult<()>> + Send;

    /// Commits the work's writes with an entry of `claim`'s journal, unless the key is another's or `number` is taken.
    fn commit_step(
        &mut self,
        claim: &Claim,
        number: u32,
        entry: &[u8],
    ) -> impl Future<Output = StoreResult<bool>> + Send;

    /// Rolls back unless committed, and frees the key and the connection.
    fn end(self) -> impl Future<Output = Ended> + Send;
}
