//! A connection that is replaced when it would otherwise fail for good.
//!
//! `ConnectionManager` reconnects only after an I/O error. It keeps a handshake that the server
//! refused, and a socket to a primary that has become a replica.

use std::time::{Duration, Instant};

use parking_lot::RwLock;
use redis::{RedisError, RedisResult};

use crate::store::StoreError;

const REDIAL_PAUSE: Duration = Duration::from_millis(250);

type Dial<C> = Box<dyn Fn() -> RedisResult<C> + Send + Sync>;

pub(super) struct Link<C> {
    current: RwLock<(C, Instant)>,
    /// `None` for a connection that the user made.
    dial: Option<Dial<C>>,
}

impl<C: Clone> Link<C> {
    pub(super) fn new(connection: C, dial: Option<Dial<C>>) -> Self {
        Self { current: RwLock::new((connection, Instant::now())), dial }
    }

    pub(super) fn connection(&self) -> C {
        self.current.read().0.clone()
    }

    /// Takes note of a call that failed on this link.
    pub(super) fn failed(&self, error: RedisError) -> StoreError {
        if error.code() == Some("WRONGTYPE") {
            return StoreError::corrupt(error);
        }
        if let Some(dial) = self.dial.as_ref().filter(|_| !error.is_io_error() && error.code() != Some("OOM")) {
            let mut current = self.current.write();
            if current.1.elapsed() > REDIAL_PAUSE
                && let Ok(connection) = dial()
            {
                *current = (connection, Instant::now());
            }
        }
        StoreError::new(error)
    }
}
