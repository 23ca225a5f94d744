//! The process that holds the other services. It is never killed, so its books are the truth.

use std::net::SocketAddr;
use std::process::Command;

use once::BoxError;
use once_tests::{Process, post};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The process runs for as long as it is kept.
pub fn start() -> anyhow::Result<(Process, SocketAddr)> {
    Ok(Process::serve(Command::new(std::env::current_exe()?).arg("--serve-provider")))
}

pub async fn call<T: DeserializeOwned>(
    provider: SocketAddr,
    path: &str,
    key: &str,
    body: impl Serialize,
) -> Result<T, BoxError> {
    let call = post(path).key(key).json(serde_json::to_string(&body)?);
    Ok(serde_json::from_slice(&call.try_to(provider).await?.body)?)
}
