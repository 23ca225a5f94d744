//! Which [`Once`] serves a call: the task's, or the process's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::{Context, Extent, Once};
use crate::error::ConfigError;

enum ProcessWide {
    Installed(Once),
    Default(Result<Once, ConfigError>),
}

static PROCESS: OnceLock<ProcessWide> = OnceLock::new();
static DEFAULT_FORBIDDEN: AtomicBool = AtomicBool::new(false);

pub(super) fn forbid_default() {
    DEFAULT_FORBIDDEN.store(true, Ordering::Relaxed);
}

impl Once {
    /// Makes this the instance for the whole process. Call it at start-up.
    ///
    /// # Errors
    /// If another is installed, or the default has already served a call: either way, records
    /// would be split between two stores.
    pub fn install(&self) -> Result<(), ConfigError> {
        let problem = match PROCESS.get_or_init(|| ProcessWide::Installed(self.clone())) {
            ProcessWide::Installed(once) if Arc::ptr_eq(&once.0, &self.0) => return Ok(()),
            ProcessWide::Installed(_) => "another `Once` is already installed",
            ProcessWide::Default(_) => "the default `Once` has already served a call; install before the first one",
        };
        Err(ConfigError::new("install", problem))
    }

    /// Runs `future` with this as the task's instance. Tasks that it spawns do not inherit it.
    ///
    /// ```
    /// #[once::idempotent(key = id)]
    /// async fn number(id: u32) -> Result<String, once::Error> {
    ///     Ok(uuid::Uuid::new_v4().to_string())
    /// }
    ///
    /// # #[tokio::main] async fn main() -> Result<(), once::Error> {
    /// let (one, other) = (once::Once::builder().build()?, once::Once::builder().build()?);
    /// assert_ne!(one.task_scope(number(1)).await?, other.task_scope(number(1)).await?);
    /// # Ok(()) }
    /// ```
    pub fn task_scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let once = self.clone();
        async move { Context::within_task(once, Extent::Outside).over(future).await }
    }

    /// The instance that serves calls made here: the task's, the installed one, or the default.
    ///
    /// # Errors
    /// If that would be the default, in a process that has built a `Once` over a shared store.
    pub fn current() -> Result<Self, ConfigError> {
        if let Some(once) = Context::once() {
            return Ok(once);
        }
        let forbidden = DEFAULT_FORBIDDEN.load(Ordering::Relaxed);
        let default = || ProcessWide::Default(Self::builder().build());
        match if forbidden { PROCESS.get() } else { Some(PROCESS.get_or_init(default)) } {
            Some(ProcessWide::Installed(once)) => Ok(once.clone()),
            Some(ProcessWide::Default(once)) if !forbidden => once.clone(),
            _ => Err(ConfigError::new(
                "install",
                "this process has a `Once` over a shared store, but this call would use the default memory \
                 store; call `install()` at start-up, or pass the instance with `Extension`, `task_scope` or `once = ...`",
            )),
        }
    }

    /// The task's or the process's instance, without creating the default.
    #[cfg(feature = "axum")]
    pub(crate) fn configured() -> Option<Self> {
        Context::once().or_else(|| match PROCESS.get()? {
            ProcessWide::Installed(once) => Some(once.clone()),
            ProcessWide::Default(_) => None,
        })
    }
}
