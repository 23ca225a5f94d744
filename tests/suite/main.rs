//! The black-box tests. They share one binary, to link once, so none uses the process's own `Once`.

mod admin;
mod clients;
mod codecs;
mod compare;
mod detach;
mod functions;
mod http;
mod imports;
mod manual;
mod memory_store;
mod openapi;
mod pair;
mod recovery;
mod shutdown;
mod steps;
mod stores;
mod telemetry;
mod transactions;

use std::time::Duration;

const HOUR: Duration = Duration::from_secs(3600);

const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
