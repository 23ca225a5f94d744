//! What running work can learn about its attempt.

use super::Context;

/// One attempt at a key. Returned by [`attempt`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attempt {
    pub(super) number: u32,
    pub(super) is_last: bool,
}

impl Attempt {
    /// Which attempt this is, from 1. A failure that frees the key starts the count again.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether the key is parked if this attempt fails, so that this is the time to undo and give a final answer.
    ///
    /// It is so when [`max_attempts`](crate::OnceBuilder::max_attempts) is reached and, with `recover`, in the last
    /// 10 minutes of [`resume_within`](crate::OnceBuilder::resume_within), or its last half if that is shorter.
    pub fn is_last(&self) -> bool {
        self.is_last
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
    Context::attempt().unwrap_or(Attempt { number: 1, is_last: false })
}
