//! The runtime that renews leases and finishes writes that no caller waits for.

use std::sync::OnceLock;

use tokio::runtime::Handle;

use crate::ConfigError;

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
