//! A connection that is replaced when it would otherwise fail for good.
//!
//! `ConnectionManager` reconnects only after an I/O error, and fails the command that met it. It
//! keeps a handshake that the server refused, and a socket to a primary that has become a replica.

use std::time::{Duration, Instant};

use parking_lot::RwLock;
use redis::aio::ConnectionLike;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult};

use crate::store::StoreError;

const REDIAL_PAUSE: Duration = Duration::from_millis(250);

type Dial<C> = Box<dyn Fn() -> RedisResult<C> + Send + Sync>;

pub(super) struct Reconnecting<C> {
    /// The connection, and when it last replaced another.
    current: RwLock<(C, Option<Instant>)>,
    /// `None` for a connection that the user made.
    dial: Option<Dial<C>>,
}

impl<C: ConnectionLike + Clone> Reconnecting<C> {
    pub(super) fn new(connection: C, dial: Option<Dial<C>>) -> Self {
        Self { current: RwLock::new((connection, None)), dial }
    }

    /// Sends a command that is safe to repeat, and repeats it once if the connection was stale:
    /// closed while idle, or to a server that is no longer the primary.
    pub(super) async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.send_once(command).await {
            Err(error) if error.is_connection_dropped() || is_from_a_replica(&error) => self.send_once(command).await,
            result => result,
        }
    }

    pub(super) async fn send_once<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let mut connection = self.current.read().0.clone();
        command.query_async(&mut connection).await.inspect_err(|error| {
            if !error.is_io_error() && !matches!(error.code(), Some("OOM" | "NOSCRIPT" | "WRONGTYPE")) {
                self.redial();
            }
        })
    }

    fn redial(&self) {
        let Some(dial) = &self.dial else { return };
        let mut current = self.current.write();
        if current.1.is_none_or(|redialled| redialled.elapsed() > REDIAL_PAUSE)
            && let Ok(connection) = dial()
        {
            *current = (connection, Some(Instant::now()));
        }
    }
}

fn is_from_a_replica(error: &RedisError) -> bool {
    matches!(error.code(), Some("READONLY" | "MASTERDOWN" | "LOADING"))
}

pub(super) fn failure(error: RedisError) -> StoreError {
    if error.code() == Some("WRONGTYPE") { StoreError::corrupt(error) } else { StoreError::new(error) }
}
