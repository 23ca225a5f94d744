//! A connection that is replaced when it would otherwise fail for good.
//!
//! `ConnectionManager` reconnects only after an I/O error, and fails the command that met it. It
//! keeps a handshake that the server refused, and a socket to a primary that has become a replica.

use std::any::TypeId;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use redis::aio::{ConnectionLike, ConnectionManager, MultiplexedConnection};
use redis::{Cmd, FromRedisValue, Pipeline, RedisError, RedisResult, Value};

use super::pipeliner::Pipeliner;
use crate::error::StoreError;

const REDIAL_PAUSE: Duration = Duration::from_millis(250);

type Dial<C> = Box<dyn Fn() -> RedisResult<C> + Send + Sync>;

pub(super) struct Reconnecting<C> {
    /// The connection, and when it last replaced another.
    current: RwLock<(C, Option<Instant>)>,
    /// `None` for a connection that the user made.
    dial: Option<Dial<C>>,
    is_one_server: AtomicBool,
    pipeliner: Pipeliner,
}

impl<C: ConnectionLike + Clone + Send + 'static> Reconnecting<C> {
    pub(super) fn new(connection: C, dial: Option<Dial<C>>) -> Self {
        let of_one_server = [TypeId::of::<ConnectionManager>(), TypeId::of::<MultiplexedConnection>()];
        Self {
            current: RwLock::new((connection, None)),
            dial,
            is_one_server: of_one_server.contains(&TypeId::of::<C>()).into(),
            pipeliner: Pipeliner::default(),
        }
    }

    /// If not, it may lead to a Cluster, where a script must keep to one slot, and a slot may be migrating.
    pub(super) fn is_one_server(&self) -> bool {
        self.is_one_server.load(Relaxed)
    }

    /// A plain connection can lead to a Cluster too: one that has a single primary, or that is behind a proxy.
    pub(super) fn note_cluster(&self) {
        self.is_one_server.store(false, Relaxed);
    }

    /// Sends a command that is safe to repeat, and repeats it once if the connection was stale:
    /// closed while idle, or to a server that is no longer the primary.
    pub(super) async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let first = match self.is_one_server() {
            true => self.decode(self.pipeliner.send(command, || self.connection()).await),
            false => Box::pin(self.send_once(command)).await,
        };
        match first {
            Err(error) if error.is_connection_dropped() || is_from_a_replica(&error) => {
                Box::pin(self.send_once(command)).await
            }
            result => result,
        }
    }

    pub(super) async fn send_once<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        self.decode(self.connection().req_packed_command(command).await)
    }

    fn connection(&self) -> C {
        self.current.read().0.clone()
    }

    fn decode<T: FromRedisValue>(&self, reply: RedisResult<Value>) -> RedisResult<T> {
        reply.and_then(|value| Ok(redis::from_redis_value(value.extract_error()?)?)).inspect_err(|error| {
            if !error.is_io_error() && !matches!(error.code(), Some("OOM" | "NOSCRIPT" | "WRONGTYPE" | "CROSSSLOT")) {
                self.redial();
            }
        })
    }

    /// Sends a command that has no key of its own.
    pub(super) async fn send_to_server_of(&self, key: &str, command: &Cmd) -> RedisResult<Value> {
        let mut pipeline = Pipeline::new();
        pipeline.pttl(key).add_command(command.clone());
        self.connection().req_packed_commands(&pipeline, 0, 2).await?.pop().unwrap_or(Value::Nil).extract_error()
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

/// Whether the server has no such command, or does not let this user run it.
pub(super) fn is_refusal(error: &RedisError) -> bool {
    matches!(error.code(), Some("NOPERM" | "ERR"))
}

pub(super) fn failure(error: RedisError) -> StoreError {
    if error.code() == Some("WRONGTYPE") { StoreError::corrupt(error) } else { StoreError::new(error) }
}
