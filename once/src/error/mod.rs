//! Why a call did not run.

mod store;

pub use self::store::StoreError;
pub(crate) use self::store::StoreResult;
use crate::digests::RecordId;

/// Any error, boxed: what a [`Codec`](crate::codec::Codec) or a store's driver reports.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why `once` answered in place of the work.
///
/// After every variant but [`Commit`](Self::Commit), this call did not run the work, or ran it only up to a
/// [`step`](crate::step) that gave the error.
/// With the `axum` feature it is also a response, so a handler can return it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), once::Error> {
/// let once = once::Once::builder().build()?;
/// let bill = once.operation("bill");
/// bill.execute("order-1", &100, || async { Ok::<_, once::Error>(()) }).await?;
///
/// let other_amount = bill.execute("order-1", &999, || async { Ok(()) }).await;
/// assert!(matches!(other_amount, Err(once::Error::Mismatch)));
/// # Ok(()) }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Another call with this key is still running.
    #[error("a call with this idempotency key is still running; retry later")]
    InProgress,
    /// The key was first used with other input.
    #[error("this idempotency key was first used with other input")]
    Mismatch,
    /// An earlier call was interrupted, and `on_interrupt = "hold"` keeps its key. From
    /// [`step_at_most_once`](crate::step_at_most_once): the step was begun, and has no result.
    #[error("an earlier call with this idempotency key was interrupted; its outcome is unknown")]
    OutcomeUnknown,
    /// This step failed in an earlier attempt, and the work went on to another step, perhaps to undo its
    /// effects. So the step has not run again.
    #[error(
        "the step {:?} failed in an earlier attempt, and the work went on from that, so it fails again; \
         if a retry should redo it, call `step.always_retry()` in it, or settle this key with `once forget --step`",
        .0.name
    )]
    StepFailed(FailedStep),
    /// The key cannot be used. The text names the cause.
    #[error("the idempotency key {0}")]
    InvalidKey(&'static str),
    /// The scope is empty, so it would not tell callers apart.
    #[error("the idempotency scope is empty")]
    InvalidScope,
    /// The store is down, slow or full.
    #[error("the idempotency store is unavailable")]
    Store(#[source] StoreError),
    /// The work ran in a transaction whose commit failed or went unanswered.
    /// A retry with the same key replays if it did commit, and runs if it did not.
    #[error("the transaction's commit was not confirmed; retry with the same key")]
    Commit(#[source] StoreError),
    /// The work has run, but its result could not be encoded, or no longer decodes.
    /// The `source` of this cause is the codec's own error.
    #[error("the call has run, but its result cannot be replayed")]
    Codec(#[source] BoxError),
    /// The key has a record, but it is damaged, in a later format, or sealed with an unknown key.
    #[error("the record stored for this idempotency key is unreadable")]
    RecordUnreadable,
    /// The input's `Serialize` implementation failed.
    #[error("the input could not be fingerprinted")]
    Fingerprint(#[source] BoxError),
    /// With `recover`: an argument failed to serialize, or would come back as another value.
    #[error("the argument `{0}` cannot be saved for recovery: {1}")]
    InputNotSaved(&'static str, #[source] BoxError),
    /// With `recover`: a function's saved arguments are over 1 MiB, or the store cannot hold the input.
    #[error("the input is too large to save for recovery: over a function's 1 MiB, or over the store's own limit")]
    InputTooLarge,
    /// An operator tried to settle a key that has its result already.
    #[error("this idempotency key is already complete")]
    AlreadyComplete,
    /// An operator tried to settle a key or a step, or a caller waited for a job, that the store does not have.
    #[error("the store has no such {0}")]
    NotFound(&'static str),
    /// `once` is set up wrongly.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The key was [cancelled](crate::Once::cancel). From a step: that step did not start.
    #[error("the work with this idempotency key was cancelled")]
    Cancelled,
}

impl Error {
    /// Whether the same call may succeed if it is simply made again later.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::InProgress | Self::Store(_) | Self::Commit(_))
    }

    /// Whether the call's work may be running, or done. A key that this instance cannot read may be so for one that can.
    pub(crate) fn may_still_succeed(&self) -> bool {
        self.is_retryable() || matches!(self, Self::RecordUnreadable)
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            _ if error.is_corrupt() => Self::RecordUnreadable,
            _ if error.is_unsupported() => ConfigError::new("store", error.to_string()).into(),
            _ => Self::Store(error),
        }
    }
}

/// The step that an [`Error::StepFailed`] is about.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FailedStep {
    name: String,
    /// Boxed, to keep `Error` small.
    pub(crate) record: Option<Box<RecordId>>,
}

impl FailedStep {
    /// The step's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The record of the step's work. `None` in work without a key, and in an error that was stored and replayed.
    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(crate) fn record_id(&self) -> Option<RecordId> {
        self.record.as_deref().copied()
    }
}

impl From<&str> for FailedStep {
    fn from(name: &str) -> Self {
        Self { name: name.into(), record: None }
    }
}

/// The cause in an [`Error::Codec`] that a call was refused with.
#[derive(Debug, thiserror::Error)]
#[error("{cause} (record {record})")]
pub(crate) struct CodecFailure {
    pub(crate) record: RecordId,
    #[source]
    pub(crate) cause: BoxError,
}

/// A setting that cannot work, with its name and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{setting}`: {problem}")]
pub struct ConfigError {
    setting: &'static str,
    problem: String,
}

impl ConfigError {
    pub(crate) fn new(setting: &'static str, problem: impl Into<String>) -> Self {
        Self { setting, problem: problem.into() }
    }

    /// The builder method or attribute option at fault.
    pub fn setting(&self) -> &'static str {
        self.setting
    }
}
