//! Sweeping Redis's index of the entries whose keys have expired.

use std::ops::Range;

use once::store::{RedisStore, Store};
use redis::Cmd;

use super::redis::calls;
use super::redis_index::{Connection, INDEX, Redis, cases, id};
use crate::HOUR;

cases! {
    a_sweep_costs_no_more_with_more_unfinished_keys,
    successive_sweeps_reach_every_entry_even_from_new_processes,
    a_sweep_goes_on_while_it_finds_stale_entries,
}

const BEFORE_ALL: i64 = 5;
const AFTER_ALL: i64 = 1 << 50;

async fn plant_stale(redis: &Redis<impl Connection>, keys: Range<usize>, score: i64) {
    let entries: Vec<_> = keys.map(|key| (score, format!("{}:1", id(key)))).collect();
    redis.send::<()>(&Cmd::zadd_multiple(INDEX, &entries)).await;
}

async fn entries(redis: &Redis<impl Connection>) -> usize {
    redis.send(&Cmd::zcount(INDEX, 0, "+inf")).await
}

async fn a_sweep_costs_no_more_with_more_unfinished_keys(redis: Redis<impl Connection>) {
    let mut costs = Vec::new();
    for keys in [0..600, 600..3000] {
        redis.insert_all(keys, HOUR).await;
        redis.server.tell_redis("CONFIG RESETSTAT").await;
        redis.store.sweep().await.unwrap();
        costs.push(calls(&redis.server, "").await);
    }
    println!("commands: {costs:?}");
    assert!(costs.iter().all(|commands| *commands < 600), "{costs:?}");
}

async fn successive_sweeps_reach_every_entry_even_from_new_processes(redis: Redis<impl Connection>) {
    redis.insert_all(0..1000, HOUR).await;
    // A full server needs its sweeps most.
    for (score, max_memory) in [(AFTER_ALL, 0), (BEFORE_ALL, 0), (AFTER_ALL, 1)] {
        plant_stale(&redis, 5000..5001, score).await;
        redis.server.tell_redis(&format!("CONFIG SET maxmemory {max_memory}")).await;
        for _ in 0..5 {
            RedisStore::new(redis.connection.clone()).sweep().await.unwrap();
        }
        assert_eq!(entries(&redis).await, 1000);
    }
}

async fn a_sweep_goes_on_while_it_finds_stale_entries(redis: Redis<impl Connection>) {
    redis.insert_all(0..300, HOUR).await;
    // This one stops among the live keys, so the next has to pass the end of the index.
    redis.store.sweep().await.unwrap();
    plant_stale(&redis, 5000..6000, AFTER_ALL).await;
    plant_stale(&redis, 6000..7000, BEFORE_ALL).await;
    redis.store.sweep().await.unwrap();
    assert_eq!(entries(&redis).await, 300);
}
