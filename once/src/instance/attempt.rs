//! What running work can learn about its attempt, and ask of the next.

use std::time::Duration;

use tokio::time::Instant;

use super::Context;

/// One attempt at a key. Returned by [`attempt`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attempt {
    number: u32,
    is_last: bool,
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
    let read = |context: &Context| {
        let run = context.attempt_if_made()?.lock_run();
        run.claim().map(|claim| Attempt { number: claim.status.attempts, is_last: claim.is_last() })
    };
    Context::with_work(read).flatten().unwrap_or(Attempt { number: 1, is_last: false })
}

/// If this attempt fails, recovery waits at least this long before the next. Call it when a provider says when to come back.
///
/// The wait is shortened if the [last attempt](Attempt::is_last) would come too late. Guarded work that called this work
/// waits as long. A client's own retry does not. On a handler, `Retry-After` in its answer does the same.
///
/// ```
/// #[once::idempotent(key = order)]
/// async fn pay(order: u64) -> Result<(), once::BoxError> {
///     once::retry_after(std::time::Duration::from_secs(60));
///     Err("the bank answered 429".into())
/// }
/// ```
pub fn retry_after(wait: Duration) {
    Context::with_work(|context| context.attempt().lock_run().retry_after(wait, Instant::now().into_std()));
}

/// An idempotency key to hand to another service, for the call that `label` names.
///
/// It is the same on every attempt under one scope and key, and differs across scopes, keys and
/// labels. It is shaped as a UUID, which most APIs accept. `None` outside guarded work, and in
/// a request that sent no key.
///
/// ```
/// #[once::idempotent(key = order)]
/// async fn pay(order: u64) -> Result<Option<String>, once::Error> {
///     let key_for_the_bank = once::derived_key("capture");
///     Ok(key_for_the_bank)
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), once::Error> {
/// assert_ne!(pay(1).await?, pay(2).await?);
/// assert_eq!(once::derived_key("capture"), None);
/// # Ok(()) }
/// ```
pub fn derived_key(label: &str) -> Option<String> {
    Context::record_id().map(|id| id.derived_key(label))
}
