//! The runtime that renews leases and finishes writes that no caller waits for.

use std::sync::OnceLock;

use tokio::runtime::Handle;

use crate::error::ConfigError;

/// One thread for the process, so that renewals go on while the application's threads are blocked.
pub(crate) fn runtime() -> Result<Handle, ConfigError> {
    static RUNTIME: OnceLock<std::io::Result<Handle>> = OnceLock::new();
    let started = RUNTIME.get_or_init(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .name("once-leases".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(handle)
    });
    match started {
        Ok(handle) => Ok(handle.clone()),
        Err(error) => Err(ConfigError::new("store", format!("the thread that renews leases did not start: {error}"))),
    }
}

/// Polls `call` in place. If this is dropped first, `call` runs to its end in the background, for
/// at most `limit`, and `abandoned` gets its output. Cancelling a connect or a statement midway
/// would cost a connection, and under load each caller in the queue would cost one.
#[cfg(any(
    feature = "postgres",
    feature = "sqlite",
    feature = "mysql",
    feature = "diesel-async",
    feature = "tokio-postgres"
))]
pub(crate) async fn finish_anyway<T: Send + 'static, C: Future<Output = ()> + Send + 'static>(
    limit: std::time::Duration,
    call: impl Future<Output = T> + Send + 'static,
    abandoned: impl FnOnce(T) -> C + Copy + Send + 'static,
) -> T {
    use futures_util::future::BoxFuture;

    struct SpawnOnDrop<T, F: FnMut(BoxFuture<'static, T>)>(Option<BoxFuture<'static, T>>, F);
    impl<T, F: FnMut(BoxFuture<'static, T>)> Drop for SpawnOnDrop<T, F> {
        fn drop(&mut self) {
            // A call that is unwinding cannot be polled again.
            self.0.take().filter(|_| !std::thread::panicking()).map(&mut self.1);
        }
    }
    let mut guard = SpawnOnDrop(None, move |call: BoxFuture<'static, T>| {
        let finish = async move { tokio::time::timeout(limit, async move { abandoned(call.await).await }).await };
        // Its timers are those of the caller's runtime, and would panic on another once that has shut down.
        drop(Handle::try_current().or_else(|_| runtime()).map(|runtime| runtime.spawn(finish)));
    });
    let output = guard.0.insert(Box::pin(call)).await;
    guard.0 = None;
    output
}
