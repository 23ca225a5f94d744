//! What running work can learn about its attempt.

use super::Context;

/// One attempt at a key. Returned by [`attempt`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attempt {
    number: u32,
}

impl Attempt {
    /// Which attempt this is, from 1. A failure that frees the key starts the count again.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether no attempt can follow this one. No setting limits the number of attempts, so this is false.
    pub fn is_last(&self) -> bool {
        false
    }
}

/// The attempt that the guarded work in this task is making. Outside such work, it is the first.
///
/// Use it to give up after a while. Do not let it choose between steps: each attempt would take another path.
///
/// ```
/// #[once::idempotent(key = order)]
/// async fn pay(order: u64) -> Result<u32, once::Error> {
///     Ok(once::attempt().number())
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), once::Error> {
/// assert_eq!(pay(1).await?, 1);
/// # Ok(()) }
/// ```
pub fn attempt() -> Attempt {
    Attempt { number: Context::attempt_number() }
}
