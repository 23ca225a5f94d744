//! [`Once`]: a store with its settings, and how a call finds one.

mod attempt;
mod builder;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod caller_settings;
mod context;
mod current;
pub(crate) mod detach;
mod runner;
mod sweeper;
pub(crate) mod unsettled;

use std::fmt;
use std::sync::Arc;

pub use self::attempt::{Attempt, attempt, derived_key, retry_after};
pub use self::builder::OnceBuilder;
#[cfg(feature = "axum")]
pub(crate) use self::context::InContext;
pub(crate) use self::context::{Context, Extent};
#[cfg(feature = "axum")]
pub(crate) use self::runner::Keep;
pub(crate) use self::runner::{NotRun, Runner};
pub use self::sweeper::Sweeper;
use crate::engine::Engine;
use crate::error::Error;
use crate::format::RecordId;
#[cfg(feature = "axum")]
use crate::http::settings::HttpSettings;
use crate::observe::Action;
#[cfg(feature = "recovery")]
use crate::recovery::registry::Registry;
use crate::store::Entry;

/// A store and the settings that go with it. Clones are cheap, and share both.
///
/// A call is served by the first of these that exists:
///
/// 1. the attribute's `once = expr`;
/// 2. the router's `Extension(once)` or `IdempotencyLayer`;
/// 3. the task's, from [`task_scope`](Self::task_scope) or from the guarded work that makes the call;
/// 4. the process's, from [`install`](Self::install);
/// 5. a default over [`MemoryStore`](crate::store::MemoryStore).
///
/// ```
/// use std::time::Duration;
///
/// let once = once::Once::builder().ttl(Duration::from_secs(6 * 3600)).build()?;
/// once.install()?;
/// # Ok::<_, once::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Once(Arc<Instance>);

struct Instance {
    engine: Arc<Engine>,
    #[cfg(any(feature = "axum", feature = "tonic"))]
    caller: Arc<crate::caller::CallerHeaders>,
    #[cfg(feature = "axum")]
    http: HttpSettings,
    #[cfg(feature = "recovery")]
    recovery: Registry,
}

impl Once {
    /// Starts from the defaults: a memory store, a TTL of 24 hours and a lease of 30 seconds.
    pub fn builder() -> OnceBuilder {
        OnceBuilder::default()
    }

    /// Reads a key's entry, if it has one. [`describe`](Self::describe) adds its journal.
    ///
    /// ```
    /// use once::{Namespace, Once, RecordId, store::State};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), once::Error> {
    /// let once = Once::builder().build()?;
    /// once.operation("bill").execute("order-1", &(), || async { Ok::<_, once::Error>(()) }).await?;
    ///
    /// let id = RecordId::new(Namespace::Function("bill"), None, "order-1");
    /// let state = once.inspect(id).await?.map(|entry| entry.state);
    /// assert!(matches!(state, Some(State::Completed(_))));
    /// assert!(once.forget(id).await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the store fails, or the entry is unreadable.
    pub async fn inspect(&self, id: RecordId) -> Result<Option<Entry>, Error> {
        Ok(self.engine().read(id).await?.and_then(|(key, _)| key.entry()))
    }

    /// Deletes a key's entry, so that **its next use runs the work again**. Returns whether it had one.
    ///
    /// # Errors
    /// [`Error::InProgress`] if its work is running, which [`cancel`](Self::cancel) stops. Also if the store fails.
    pub async fn forget(&self, id: RecordId) -> Result<bool, Error> {
        let engine = self.engine();
        let existed = engine.forget(id).await?;
        if existed {
            engine.monitor.intervention(Action::Forget, id, None);
        }
        Ok(existed)
    }

    /// Deletes expired records, and counts them. [`sweep_every`](Self::sweep_every) repeats it.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn sweep(&self) -> Result<u64, Error> {
        Ok(self.engine().sweep().await?)
    }

    /// Waits for all guarded work of this instance, in any task, and for writes that the store has not taken yet.
    ///
    /// Call it at shutdown, after the server has stopped, and never from guarded work. It waits for as long
    /// as the store is down, so give it a timeout.
    pub async fn drain(&self) {
        until_empty(&self.engine().tasks).await;
    }

    /// Stops this instance for a deploy, and then [drains](Self::drain) it. Call it as soon as the process is told to stop.
    ///
    /// Finished keys still replay, and other calls get an error to retry. Work with `recover` on a shared store finishes
    /// and saves its running steps, and leaves the rest to another instance. All other work runs to its end.
    ///
    /// On a store that ends with its process, recovery first makes one attempt at every key that is due. Those left are logged.
    pub async fn shutdown(&self) {
        let _ = self.engine().shutdown.set(());
        until_empty(&self.engine().recovery).await;
        self.drain().await;
        #[cfg(feature = "recovery")]
        if self.registry().is_in_use() && !self.engine().is_shared() {
            self.engine().log_lost_work().await;
        }
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }

    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(crate) fn caller_headers(&self) -> &Arc<crate::caller::CallerHeaders> {
        &self.0.caller
    }

    #[cfg(feature = "recovery")]
    pub(crate) fn registry(&self) -> &Registry {
        &self.0.recovery
    }

    #[cfg(feature = "axum")]
    pub(crate) fn http(&self) -> &HttpSettings {
        &self.0.http
    }
}

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Once").field("defaults", &self.engine().defaults).finish_non_exhaustive()
    }
}

/// A closed tracker still takes tasks, and lets `wait` return whenever it is empty. It is closed only now, because it
/// then takes a lock each time that it becomes empty.
async fn until_empty(tracker: &tokio_util::task::TaskTracker) {
    tracker.close();
    tracker.wait().await;
}
