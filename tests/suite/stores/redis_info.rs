//! A Redis whose `INFO` leaves fields out, as some hosted ones do.

use std::time::Duration;

use once::store::{RedisStore, Store};
use once::{Fingerprint, RecordId};
use once_tests::{Logs, Planted};
use redis::aio::ConnectionLike;
use redis::{Cmd, Pipeline, RedisFuture, Value};

use super::redis_index::{Connection, Redis, cases};

cases! {
    a_hidden_eviction_policy_is_logged,
    check_names_each_setting_that_info_hides,
}

/// Drops one field from the first node's part of each reply.
#[derive(Clone)]
struct Hiding<C> {
    connection: C,
    field: &'static str,
}

fn hide(field: &str, reply: &mut Value) {
    match reply {
        Value::Map(nodes) => hide(field, &mut nodes[0].1),
        Value::BulkString(text) if text.starts_with(b"# ") => {
            let lines = str::from_utf8(text).unwrap().split_inclusive('\n');
            *text = lines.filter(|line| !line.starts_with(&format!("{field}:"))).collect::<String>().into();
        }
        _ => {}
    }
}

impl<C: Connection> ConnectionLike for Hiding<C> {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async {
            let mut reply = self.connection.req_packed_command(command).await?;
            hide(self.field, &mut reply);
            Ok(reply)
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        all: &'a Pipeline,
        skip: usize,
        take: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.connection.req_packed_commands(all, skip, take)
    }

    fn get_db(&self) -> i64 {
        self.connection.get_db()
    }
}

async fn a_hidden_eviction_policy_is_logged(redis: Redis<impl Connection>) {
    for (field, warnings) in [("maxmemory_policy", 1), ("used_memory", 0)] {
        let store = RedisStore::new(Hiding { connection: redis.connection.clone(), field });
        let key = Planted::new(RecordId::from_bytes([1; 32]), Fingerprint::from_bytes([0; 32]));
        let logs = Logs::default();
        logs.capture(key.running(&store, Duration::ZERO)).await;
        assert_eq!(logs.count("cannot see whether Redis evicts"), warnings, "{}", logs.text());
    }
}

async fn check_names_each_setting_that_info_hides(redis: Redis<impl Connection>) {
    redis.server.tell_redis("CONFIG SET appendonly yes appendfsync always").await;
    assert_eq!(redis.store.check().await.unwrap(), []);
    for field in ["maxmemory_policy", "aof_enabled", "role"] {
        let found = RedisStore::new(Hiding { connection: redis.connection.clone(), field }).check().await.unwrap();
        assert!(matches!(&found[..], [only] if only.code == "unchecked" && only.message.contains(field)), "{found:?}");
    }
}
